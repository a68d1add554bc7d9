"""The stored types of the current file format. A released format changes only together with a migration.

After an intended change, run this file to write the snapshot again.
"""

import json
import pkgutil
from dataclasses import fields
from importlib import import_module
from pathlib import Path

import cuvee
from cuvee.storage.container import VERSION
from cuvee.stored import BUILT_IN_PREFIX, STORED_TYPES

SNAPSHOT = Path(__file__).with_name(f"format_{VERSION}_types.json")


def collect_stored_types():
    """Return the field names of each built-in stored type, by tag."""
    for module in pkgutil.walk_packages(cuvee.__path__, "cuvee."):
        if module.name != "cuvee.__main__":
            import_module(module.name)
    return {
        tag: " ".join(sorted(field.name for field in fields(cls) if field.init))
        for tag, cls in sorted(STORED_TYPES.items())
        if tag.startswith(BUILT_IN_PREFIX)
    }


def test_the_stored_types_equal_the_snapshot():
    assert collect_stored_types() == json.loads(SNAPSHOT.read_text("utf-8"))


if __name__ == "__main__":
    SNAPSHOT.write_text(json.dumps(collect_stored_types(), indent=1) + "\n", "utf-8")
