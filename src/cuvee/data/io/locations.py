"""Resolution of a path, a directory, a glob pattern, a list of paths or a URL into a table."""

import os
import re
import sys
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import polars as pl

from cuvee.data.io import netflix
from cuvee.data.io.files import read_file, read_stream
from cuvee.data.io.parts import read_parts
from cuvee.data.io.table import Table, translate_read_errors
from cuvee.errors import DataError
from cuvee.utils import progress
from cuvee.utils.formatting import format_names
from cuvee.utils.optional_dependencies import require_extra

_URL = re.compile(r"[a-z][a-z0-9]+://")
_HTTP_TIMEOUT_SECONDS = 60
_GLOB_CHARACTER = re.compile(r"[*?\[]")
_PART_NUMBER = re.compile(r"[0-9a-f-]{8,}|\d+")
_METADATA_FILE = re.compile(r"(?i)manifest|^(readme|metadata|schema)\b|\.(crc|metadata)$|_\$folder\$$")


def read_location(location: str | os.PathLike[str], as_features: bool) -> Table:
    """Return the table at a path, a glob pattern or a URL, or on standard input if `location` is "-"."""
    if isinstance(location, str) and _URL.match(location):
        return _read_url(location, as_features)
    with translate_read_errors(str(location)):
        path = Path(location).expanduser()
        if str(path) == "-":
            return read_stream(sys.stdin.buffer, "standard input", as_features)
        if path.is_dir():
            return _read_directory(path, as_features)
        if _GLOB_CHARACTER.search(str(path)) and not path.exists():
            return _read_glob(path, as_features)
        if path.name == netflix.PROBE_FILE_NAME and (paths := netflix.find_training_files(path.parent)):
            ratings = read_parts(paths, str(path.parent), as_features).frame
            probe = read_file(path, as_features).frame
            return Table(probe.join(ratings, on=["user", "item"], how="left", maintain_order="left"), str(path))
        return read_file(path, as_features)


def is_path_list(source: Any) -> bool:
    """Return whether `source` is a list of paths. Strings are IDs unless the first names an existing file."""
    if not (isinstance(source, list | tuple) and source):
        return False
    first = source[0]
    # Unlike Path.is_file, os.path.isfile accepts any string, including one that is too long for a path.
    starts_with_path = isinstance(first, os.PathLike) or (isinstance(first, str) and os.path.isfile(first))  # noqa: PTH113
    return starts_with_path and all(isinstance(entry, str | os.PathLike) for entry in source)


def read_path_list(locations: Sequence[str | os.PathLike[str]], as_features: bool) -> Table:
    """Return the files at `locations` as the parts of one table, in the given order."""
    if len(locations) == 1:
        return read_location(locations[0], as_features)
    paths = [Path(location).expanduser().absolute() for location in locations]
    root = Path(os.path.commonpath([path.parent for path in paths]))
    return read_parts(paths, f"the {len(paths):,} files", as_features, root)


def _read_url(url: str, as_features: bool) -> Table:
    """Download an HTTP URL in any format, or scan Parquet, CSV or JSON Lines in an object store with Polars."""
    components = urlsplit(url)
    # The name is logged and stored in the model, and the user information and the query may hold credentials.
    name = f"{components.scheme}://{components.netloc.rpartition('@')[2]}{components.path}"
    with translate_read_errors(name):
        if components.scheme in ("http", "https"):
            from urllib.request import urlopen

            with urlopen(url, timeout=_HTTP_TIMEOUT_SECONDS) as response:
                table = read_stream(response, name, as_features)
                if response.length:
                    raise DataError(f"Cannot read {name}: the download ended {response.length:,} bytes early.")
                return table
        if components.scheme == "file":
            return read_location(Path.from_uri(url), as_features)
        suffixes = Path(components.path).suffixes
        if ".csv" in suffixes or ".tsv" in suffixes:
            return Table(pl.scan_csv(url, separator="\t" if ".tsv" in suffixes else ",", infer_schema=False), name)
        is_json_lines = ".jsonl" in suffixes or ".ndjson" in suffixes
        return Table(pl.scan_ndjson(url) if is_json_lines else pl.scan_parquet(url), name)


def _read_glob(pattern: Path, as_features: bool) -> Table:
    root = Path(*takewhile(lambda component: not _GLOB_CHARACTER.search(component), pattern.parts))
    paths = _select_data_files(sorted(root.glob(str(pattern.relative_to(root)))), root)
    if not paths:
        raise DataError(f"No file matches {pattern}.")
    return read_parts(paths, str(pattern), as_features, root)


def _read_directory(directory: Path, as_features: bool) -> Table:
    if (directory / "_delta_log").is_dir():
        require_extra("delta", "deltalake")
        return Table(pl.scan_delta(str(directory.absolute())), str(directory))
    if paths := netflix.find_training_files(directory):
        return _exclude_netflix_probe(read_parts(paths, str(directory), as_features), directory)
    paths = _select_data_files(sorted(directory.rglob("*")), directory)
    if not paths:
        raise DataError(f"The directory {directory} holds no data files.")
    if len({_PART_NUMBER.sub("", path.name) for path in paths}) > 1:
        raise DataError(
            f"The files in {directory} are not numbered parts of one table. Name one of "
            f"{format_names(path.name for path in paths)}, or give a glob pattern."
        )
    return read_parts(paths, str(directory), as_features, directory)


def _select_data_files(paths: list[Path], root: Path) -> list[Path]:
    """Return the files among `paths`, without hidden files, markers such as `_SUCCESS`, and manifests."""

    def is_data_file(path: Path) -> bool:
        is_hidden = any(name[0] in "._" and "=" not in name for name in path.relative_to(root).parts)
        return path.is_file() and not is_hidden and not _METADATA_FILE.search(path.name)

    data_files = list(filter(is_data_file, paths))
    for directory in {parent for path in data_files for parent in path.absolute().parents}:
        _check_not_versioned(directory)
    return data_files


def _check_not_versioned(directory: Path) -> None:
    """Raise DataError if `directory` is a table with a transaction log, whose files include overwritten rows."""
    if (directory / "_delta_log").is_dir():
        raise DataError(f"The files belong to a Delta Lake table and may hold deleted rows. Name {directory} itself.")
    if (directory / ".hoodie").is_dir() or any(directory.glob("metadata/*.metadata.json")):
        raise DataError(
            f"{directory} is an Iceberg or Hudi table, whose files may hold deleted rows. "
            "Pass its current rows as a Polars or Arrow table, or export them to Parquet."
        )


def _exclude_netflix_probe(table: Table, directory: Path) -> Table:
    """Return the Netflix Prize ratings `table` without the pairs of the probe file, if `directory` has one."""
    directories = [directory, directory.parent] if directory.name == "training_set" else [directory]
    probe_path = next(filter(Path.is_file, (parent / netflix.PROBE_FILE_NAME for parent in directories)), None)
    if probe_path is None:
        return table
    probe = read_file(probe_path, as_features=False).frame.lazy()
    query = table.frame.lazy().join(probe, on=["user", "item"], how="anti", maintain_order="left")
    rows = query.collect(engine="streaming")
    progress.log_info(f"Left out the {table.row_count - len(rows):,} rows that {probe_path} lists.")
    return Table(rows, table.name)
