"""Reading of one file or stream. The content determines the format, because names are often wrong or absent."""

import io
import re
from dataclasses import replace
from importlib import import_module
from mmap import ACCESS_READ, mmap
from pathlib import Path
from typing import IO
from zipfile import ZipFile

from cuvee.data.io import netflix, sparse_formats
from cuvee.data.io.arrow import read_ipc, read_parquet
from cuvee.data.io.csv import LARGE_FILE_BYTES, read_delimited
from cuvee.data.io.decoding import Buffer, convert_to_utf8
from cuvee.data.io.excel import read_workbook
from cuvee.data.io.json import read_json
from cuvee.data.io.table import EmptyInputError, Table, translate_read_errors
from cuvee.data.limits import check_file_size
from cuvee.errors import DataError
from cuvee.utils.formatting import format_names

_PARQUET_MAGIC = b"PAR1"
_ARROW_MAGICS = (b"ARROW1", b"\xff\xff\xff\xff")
_ZIP_MAGIC = b"PK\x03\x04"
_XLS_MAGIC = b"\xd0\xcf\x11\xe0"
_CODEC_BY_MAGIC = {
    rb"\x1f\x8b": "gzip",
    rb"BZh\d(1AY&SY|\x17rE8P)": "bz2",
    rb"\xfd7zXZ\x00|\x5d\x00\x00": "lzma",
    rb"\x28\xb5\x2f\xfd": "compression.zstd",
}
_WORKBOOK_MEMBERS = {"[Content_Types].xml", "mimetype"}
_JSON_START = re.compile(rb'\s*(\[\s*)?\{\s*"')
_BLOCK_BYTES = 2**25


def read_file(path: Path, as_features: bool) -> Table:
    """Return the table in the file or pipe at `path`."""
    name = str(path)
    with translate_read_errors(name), path.open("rb") as file:
        if not path.is_file():
            return read_stream(file, name, as_features)
        if file.peek(len(_PARQUET_MAGIC)).startswith(_PARQUET_MAGIC):
            return read_parquet(path.absolute(), name)
        byte_count = path.stat().st_size
        check_file_size(byte_count, name)
        content = mmap(file.fileno(), 0, access=ACCESS_READ) if byte_count > LARGE_FILE_BYTES else file.read()
        return _parse_content(content, name, as_features, path.absolute())


def read_stream(stream: IO[bytes] | IO[str], name: str, as_features: bool) -> Table:
    """Return the table in the rest of a binary or text `stream`."""
    if isinstance(stream, io.TextIOBase):  # The caller has decoded it, so the encoding option does not apply.
        return _parse_text(_read_to_end(stream, name).removeprefix(b"\xef\xbb\xbf"), name, as_features)
    return _parse_content(_read_to_end(stream, name), name, as_features)


def _read_to_end(stream: IO[bytes] | IO[str], name: str) -> bytes:
    """Read `stream` in blocks, and stop with an error before its content exhausts the memory."""
    blocks, byte_count = [], 0
    while block := stream.read(_BLOCK_BYTES):
        blocks.append(block.encode() if isinstance(block, str) else block)
        byte_count += len(block)
        check_file_size(byte_count, name)
    return b"".join(blocks)


def _decompress(content: Buffer, name: str) -> Buffer:
    """Return the content of a compressed file or of a ZIP archive of one file, or else `content` itself."""
    for magic, module_name in _CODEC_BY_MAGIC.items():
        if re.match(magic, content):
            with import_module(module_name).open(io.BytesIO(content)) as stream:
                return _read_to_end(stream, name)
    if content[:4] != _ZIP_MAGIC:
        return content
    archive = ZipFile(io.BytesIO(content))
    members = [member for member in archive.namelist() if not member.startswith("__MACOSX") and member[-1] != "/"]
    if "format.npy" in members or _WORKBOOK_MEMBERS.intersection(members):
        return content
    if len(members) != 1:
        raise DataError(f"{name} holds {format_names(members) or 'nothing'}. Unpack it and name one file.")
    return _read_to_end(archive.open(members[0]), name)


def _parse_content(raw_content: Buffer, name: str, as_features: bool, path: Path | None = None) -> Table:
    """Parse `raw_content` in any format. `path` is the file that holds exactly these bytes, if there is one."""
    content = _decompress(raw_content, name)
    magic = content[:8]
    if magic.startswith(_PARQUET_MAGIC):
        return read_parquet(content[:], name)
    if magic.startswith(_ARROW_MAGICS):
        return read_ipc(content[:], name)
    if magic.startswith(_ZIP_MAGIC):
        members = ZipFile(io.BytesIO(content)).infolist()
        check_file_size(sum(member.file_size for member in members), name)
        if any(member.filename == "format.npy" for member in members):
            return sparse_formats.read_npz(content[:], name, as_features)
    if magic.startswith((_ZIP_MAGIC, _XLS_MAGIC)):
        return read_workbook(content[:], name)
    text, encoding = convert_to_utf8(content, name)
    return replace(_parse_text(text, name, as_features, path if text is raw_content else None), encoding=encoding)


def _parse_text(text: Buffer, name: str, as_features: bool, path: Path | None = None) -> Table:
    if not re.search(rb"\S", text):
        raise EmptyInputError(name)
    if _JSON_START.match(text) or name.lower().endswith((".json", ".jsonl", ".ndjson")):
        return read_json(text[:], name)
    if sparse_formats.MATRIX_MARKET_START.match(text):
        return sparse_formats.read_matrix_market(text[:], name, as_features)
    if netflix.RATINGS_START.match(text):
        return netflix.read_ratings(text[:], name)
    if Path(name).name.startswith("movie_titles") and netflix.TITLES_START.match(text):
        return netflix.read_titles(text[:], name)
    if sparse_formats.SVMLIGHT_START.match(text):
        return sparse_formats.read_svmlight(text[:], name)
    return read_delimited(text, name, path)
