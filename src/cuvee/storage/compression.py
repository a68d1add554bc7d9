"""Lossless compression of the arrays of a model file."""

import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuvee.arrays import allocate_aligned_bytes
from cuvee.stored import require
from cuvee.utils.parallel import parallel_map

_MIN_ARRAY_BYTES, _MAX_ARRAY_BYTES = 2**18, 2**24
"""A smaller array is not worth compressing. A larger one stays uncompressed, so that processes can share it."""
MAX_TOTAL_BYTES = 2**28
"""The limit on the decompressed arrays of one file, which bounds the time and the private memory of loading it."""
_MAX_COMPRESSED_FRACTION = 0.8


def compress_arrays(arrays: list[NDArray[Any]]) -> dict[int, bytes]:
    """Return, by index, the compressed form of each of `arrays` that is to be stored compressed."""
    indices = [index for index, array in enumerate(arrays) if _MIN_ARRAY_BYTES <= array.nbytes <= _MAX_ARRAY_BYTES]
    totals = np.cumsum([arrays[index].nbytes for index in indices])
    indices = indices[: np.count_nonzero(totals <= MAX_TOTAL_BYTES)]
    streams = zip(indices, parallel_map(_compress_array, [arrays[index] for index in indices]), strict=True)
    return {index: data for index, data in streams if len(data) <= _MAX_COMPRESSED_FRACTION * arrays[index].nbytes}


def _compress_array(array: NDArray[Any]) -> bytes:
    """Return a zlib stream of the first byte of every element, then the second, and so on, which gives long runs."""
    byte_planes = np.ascontiguousarray(array.ravel().view(np.uint8).reshape(-1, array.itemsize).T)
    compressor = zlib.compressobj(1, strategy=zlib.Z_RLE)
    return compressor.compress(byte_planes.data) + compressor.flush()


def decompress_array(stream: NDArray[np.uint8], element_count: int, element_size: int) -> NDArray[np.uint8]:
    """Return the aligned bytes of the array that `compress_arrays` turned into `stream`."""
    byte_count = element_count * element_size
    data = zlib.decompressobj().decompress(stream.data, byte_count + 1)
    require(len(data) == byte_count, "a compressed array must have the size of its dtype and shape")
    result = allocate_aligned_bytes(byte_count)
    for index, plane in enumerate(np.frombuffer(data, np.uint8).reshape(element_size, element_count)):
        result[index::element_size] = plane
    return result
