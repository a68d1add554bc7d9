"""Upgrades of the objects in model files of earlier format versions, so that stored classes carry no old names."""

from cuvee.storage.migrations import format_1
from cuvee.storage.migrations.upgrade import Fields, ObjectBuilder, Upgrade

UPGRADES: dict[int, dict[str, Upgrade]] = {1: format_1.UPGRADES}
"""For each earlier format version, the upgrade of each of its built-in tags to the current format."""


def migrate_object(version: int, tag: str, values: Fields, build_object: ObjectBuilder) -> tuple[str, Fields]:
    """Return the current tag and fields of an object from a file of format `version`. Users' types are unchanged."""
    upgrade = UPGRADES.get(version, {}).get(tag)
    return (tag, values) if upgrade is None else (upgrade.tag, upgrade.apply(values, build_object))
