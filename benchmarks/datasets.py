"""The directories of real data sets, and the cache of generated ones."""

import hashlib
import inspect
import tempfile
from pathlib import Path

import cuvee
from benchmarks import documents, impressions, pages, shapes
from benchmarks.definitions import GeneratedData

GENERATORS = documents.SETS | impressions.SETS | pages.SETS | shapes.SETS


def locate_data(data: str | GeneratedData, data_directory: Path) -> Path | None:
    """Return the directory of `data`, or None if a real data set is missing. Generated data is written on first use."""
    if isinstance(data, str):
        directory = data_directory / data
        return directory if all((directory / f"{name}.parquet").exists() for name in ("train", "test")) else None
    directory = data_directory / f"{data}-{_hash_generator_source(data.kind)}"
    if not directory.exists():
        data_directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=data_directory) as parent:
            (temporary_directory := Path(parent, "data")).mkdir()
            GENERATORS[data.kind](data.row_count, data.user_count, data.item_count).write(temporary_directory)
            temporary_directory.rename(directory)
    return directory


def _hash_generator_source(kind: str) -> str:
    """Return a hash of the code that generates `kind`, so that changing the code invalidates the cache."""
    package = Path(cuvee.__file__).parent
    paths = [Path(inspect.getfile(GENERATORS[kind]))]
    paths += sorted([*package.glob("datasets/*.py"), *package.glob("kernels/synthetic*.py")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:8]
