"""Scoring with a Tucker core."""

import numpy as np

from cuvee.arrays import Codes, Floats
from cuvee.utils.parallel import parallel_map, split_range

_FLOATS_PER_CHUNK = 2**20


def contract_core(core: Floats, operands: list[tuple[Floats, Codes]], free_mode: int) -> Floats:
    """Return, for each query, `core` contracted along every axis except that of `free_mode`.

    `operands` holds each mode's vectors and the queries' codes in them.
    """
    matrix = np.moveaxis(core, free_mode, -1).reshape(-1, core.shape[free_mode])
    contracted = np.empty((len(operands[free_mode][1]), core.shape[free_mode]), np.float32)

    def contract_chunk(chunk: slice) -> None:
        outer = np.ones((chunk.stop - chunk.start, 1), np.float32)
        for mode, (vectors, codes) in enumerate(operands):
            if mode != free_mode:
                outer = (outer[:, :, None] * vectors[codes[chunk], None, : core.shape[mode]]).reshape(len(outer), -1)
        contracted[chunk] = outer @ matrix

    parallel_map(contract_chunk, split_range(len(contracted), _FLOATS_PER_CHUNK // len(matrix) + 1))
    return contracted
