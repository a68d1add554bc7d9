"""A Tucker core during an SGD fit."""

import math

import numpy as np

from cuvee.arrays import Floats, allocate_aligned, as_codes, as_floats, round_up_to_lanes
from cuvee.data.dataset import ITEM, Dataset
from cuvee.errors import SettingError
from cuvee.kernels.tucker import CoreSlices
from cuvee.predictors.factorization.sgd.adagrad import SharedParameters

_TARGET_ENTRIES, _MAX_ENTRIES = 2**12, 2**18
"""The cost of each row is proportional to the number of entries of the core."""
_LEARNING_RATE = 0.05


def initialize_core(data: Dataset, rank: int, rng: np.random.Generator) -> Floats:
    """Return a random core whose slice at the first coordinate of every context is the identity."""
    context_dims, padded_dim = [min(rank, size) for size in data.sizes[ITEM + 1 :]], round_up_to_lanes(rank)
    while (entry_count := rank * padded_dim * math.prod(context_dims)) > _TARGET_ENTRIES and max(
        context_dims, default=0
    ) > 2:
        context_dims[context_dims.index(max(context_dims))] -= 1
    if entry_count > _MAX_ENTRIES:
        raise SettingError(
            f"A Tucker core must have at most {_MAX_ENTRIES:,} entries, got {entry_count:,} for rank {rank} and "
            f"{len(data.modes)} modes. Use a lower rank, fewer contexts or pairwise interactions."
        )
    core = np.zeros((rank, padded_dim, *context_dims), np.float32)
    core[:, :rank] = rng.normal(0, 1 / math.sqrt(rank), (rank, rank, *context_dims))
    core.reshape(rank, padded_dim, -1)[:, :, 0] = np.eye(rank, padded_dim)
    return core


class LearnedCore:
    """The core, arranged as the slices that the kernel reads."""

    def __init__(self, core: Floats, is_trainable: bool) -> None:
        self.shape = rank, padded_dim, *context_dims = core.shape
        self.slices = allocate_aligned(math.prod(context_dims), rank, padded_dim)
        self.slices[:] = np.moveaxis(core.reshape(rank, padded_dim, -1), -1, 0)
        self.coordinates = as_codes(np.array(list(np.ndindex(*context_dims))))
        rows = self.slices.reshape(len(self.slices), -1)
        self.shared = (
            SharedParameters(rows, rank * padded_dim, np.ones(len(rows), np.float32), _LEARNING_RATE)
            if is_trainable
            else None
        )

    def create_block_slices(self) -> CoreSlices:
        return CoreSlices(self.slices, allocate_aligned(*self.slices.shape), self.coordinates)

    def to_array(self) -> Floats:
        return as_floats(np.moveaxis(self.slices, 0, -1).reshape(self.shape))
