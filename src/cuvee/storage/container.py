"""The bytes of a model file: a preamble, a JSON header and aligned arrays."""

import json
import math
import mmap
import os
import re
import struct
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64

from cuvee.arrays import allocate_aligned_bytes
from cuvee.errors import ModelFileError
from cuvee.storage.compression import MAX_TOTAL_BYTES, compress_arrays, decompress_array
from cuvee.stored import require
from cuvee.utils.atomic_write import PathLike
from cuvee.utils.parallel import limit_threads, parallel_map

MAGIC, VERSION = b"\x89CUVEE\r\n", 2
PREAMBLE = struct.Struct("<8s4Q")
"""The magic number, the version, the file size, the header size, and the checksum of all following bytes."""
ALIGNMENT = 64
PLAIN_DTYPE = re.compile(r"\|(b1|[iu]1|S[1-9]\d*)|<([iuf][248]|U[1-9]\d*|[mM]8(\[\w+\])?)")
"""The `dtype.str` of every element type that holds no pointers."""
_RECOVERY_ADVICE = "Copy it again, or fit the model again"

type _Bytes = NDArray[np.uint8]


def write(
    destination: PathLike | BinaryIO,
    description: object,
    arrays: list[NDArray[Any]],
    version: int = VERSION,
    *,
    is_compressed: bool = True,
) -> None:
    """Write `description` as JSON, followed by `arrays`. A file object need not be seekable."""
    layouts: list[dict[str, Any]] = [{"dtype": array.dtype.str, "shape": array.shape} for array in arrays]
    arrays = list(arrays)
    for index, stream in compress_arrays(arrays).items() if is_compressed else ():
        layouts[index]["compressed_size"], arrays[index] = len(stream), np.frombuffer(stream, np.uint8)
    header = json.dumps({"arrays": layouts, "contents": description}, allow_nan=False, separators=(",", ":")).encode()
    chunks: list[bytes | memoryview] = [header]
    file_size = PREAMBLE.size + len(header)
    for array in arrays:
        padding = bytes(-file_size % ALIGNMENT)
        chunks += [padding, array.ravel().view(np.uint8).data]
        file_size += len(padding) + array.nbytes
    checksum = xxh3_64()
    for chunk in chunks:
        checksum.update(chunk)
    with _open_file(destination, "wb") as file:
        file.write(PREAMBLE.pack(MAGIC, version, file_size, len(header), checksum.intdigest()))
        for chunk in chunks:
            file.write(chunk)


def read(source: PathLike | BinaryIO, *, use_mmap: bool = False) -> tuple[Any, list[NDArray[Any]], int]:
    """Return the description, the arrays and the format version in `source`. The arrays are aligned and writable."""
    with _open_file(source, "rb") as file:
        preamble = file.read(PREAMBLE.size)
        if not preamble.startswith(MAGIC):
            raise ModelFileError("it is not a cuvee model file")
        if len(preamble) < PREAMBLE.size:
            raise ModelFileError(f"it is truncated. {_RECOVERY_ADVICE}")
        _, version, file_size, header_size, checksum = PREAMBLE.unpack(preamble)
        if version > VERSION:
            raise ModelFileError(
                f"its format version is {version}, and this cuvee reads up to {VERSION}. Upgrade cuvee"
            )
        contents = _map_contents(file) if use_mmap else _read_contents(file, is_opened_here=file is not source)
    if len(contents) < file_size:
        raise ModelFileError(f"it is truncated at {len(contents):,} of {file_size:,} bytes. {_RECOVERY_ADVICE}")
    body = contents[PREAMBLE.size :]
    if version < 1 or (file_size, checksum) != (len(contents), xxh3_64(body.data).intdigest()):
        raise ModelFileError(f"it is corrupt or was modified after it was saved. {_RECOVERY_ADVICE}")

    header = json.loads(body[:header_size].tobytes())
    return header["contents"], _read_arrays(contents, PREAMBLE.size + header_size, header["arrays"]), version


def _open_file(source: PathLike | BinaryIO, mode: str) -> AbstractContextManager[Any]:
    return Path(source).expanduser().open(mode) if isinstance(source, str | os.PathLike) else nullcontext(source)


def _map_contents(file: BinaryIO) -> _Bytes:
    if not file.seekable():
        raise ModelFileError("it is a pipe, which cannot be mapped. Omit mmap=True")
    return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), np.uint8)


def _read_contents(file: Any, is_opened_here: bool) -> _Bytes:
    """Return an aligned buffer that holds the rest of `file` after `PREAMBLE.size` unused bytes."""
    if is_opened_here and file.seekable():  # The size is known, so no intermediate copy is needed.
        contents = allocate_aligned_bytes(max(os.fstat(file.fileno()).st_size, PREAMBLE.size))
        return contents[: PREAMBLE.size + file.readinto(contents[PREAMBLE.size :])]
    body = np.frombuffer(file.read(), np.uint8)
    contents = allocate_aligned_bytes(PREAMBLE.size + len(body))
    contents[PREAMBLE.size :] = body
    return contents


def _read_arrays(contents: _Bytes, offset: int, layouts: list[dict[str, Any]]) -> list[NDArray[Any]]:
    """Return the arrays from `offset` on. Their offsets follow from their order, so no two can overlap."""
    buffers, decompressed_size = [], 0
    for layout in layouts:
        is_valid = all(type(size) is int and size >= 0 for size in (*layout["shape"], layout.get("compressed_size", 0)))
        require(
            PLAIN_DTYPE.fullmatch(layout["dtype"]) and is_valid, "an array must have a plain dtype and a valid shape"
        )
        byte_count = math.prod(layout["shape"]) * np.dtype(layout["dtype"]).itemsize
        decompressed_size += byte_count * ("compressed_size" in layout)
        start = offset + -offset % ALIGNMENT
        offset = start + layout.get("compressed_size", byte_count)
        buffers.append(contents[start:offset])
    require(offset == len(contents), "the arrays must end at the end of the file")
    require(decompressed_size <= MAX_TOTAL_BYTES, f"the compressed arrays must hold at most {MAX_TOTAL_BYTES:,} bytes")

    def decompress_buffer(index: int) -> None:
        layout = layouts[index]
        buffers[index] = decompress_array(
            buffers[index], math.prod(layout["shape"]), np.dtype(layout["dtype"]).itemsize
        )

    with limit_threads(solving=False):
        parallel_map(decompress_buffer, [index for index, layout in enumerate(layouts) if "compressed_size" in layout])
    return [
        _view_array(buffer, layout["dtype"], layout["shape"]) for buffer, layout in zip(buffers, layouts, strict=True)
    ]


def _view_array(buffer: _Bytes, dtype: str, shape: list[int]) -> NDArray[Any]:
    array = np.frombuffer(buffer.data, dtype).reshape(shape)
    # Compiled code may count or index with the byte of a boolean.
    require(dtype != "|b1" or array.view(np.uint8).max(initial=0) <= 1, "a boolean array must hold only 0 and 1")
    return array
