"""The division of the rows into a user × item grid of blocks, and the order in which threads process them."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from cuvee.arrays import Codes, Floats, Longs
from cuvee.data.dataset import ITEM, USER, Dataset
from cuvee.data.sparse import group_rows
from cuvee.kernels.sgd import BlockRows
from cuvee.utils.parallel import parallel_map, split_range

_ROWS_PER_BLOCK = 150_000
_MIN_MAP_STEPS, _MAX_MAP_STEPS = 8, 32
"""The bounds on the strata of one epoch if there are shared parameters, which are updated once per stratum."""


class Block(NamedTuple):
    rows: BlockRows
    entities: tuple[Codes, ...]
    """For each mode, the codes that occur in the rows."""
    table_slices: tuple[slice, ...]
    """For each mode, the rows of the block's table that hold those entities."""

    def renumber(self, sizes: tuple[int, ...]) -> None:
        """Make `rows.codes` index a table of all entities of every mode, in place."""
        offsets = np.cumsum([0, *sizes[:-1]])
        table_rows = np.concatenate([codes + offset for codes, offset in zip(self.entities, offsets, strict=True)])
        self.rows.codes[:] = table_rows.take(self.rows.codes)


class GridShape(NamedTuple):
    """The numbers of user groups and item groups, and the number of blocks in a stratum, which divides both."""

    user_groups: int
    item_groups: int
    blocks_per_stratum: int

    @classmethod
    def from_dataset(cls, data: Dataset, has_shared_parameters: bool) -> Self:
        """Return the shape that minimizes the loads of entities, which is one for each group of the other mode."""
        row_count = len(data)
        blocks_per_stratum = 2 if row_count < 2_000_000 else 4 if row_count < 64_000_000 else 8
        stratum_count = max(row_count / _ROWS_PER_BLOCK / blocks_per_stratum, 4)
        if has_shared_parameters:
            stratum_count = max(stratum_count, min(max(_MIN_MAP_STEPS, math.sqrt(row_count) / 64), _MAX_MAP_STEPS))
        costs = [4 * mode.size + (len(mode.features.matrix.values) if mode.features else 0) for mode in data.modes]
        tiles = stratum_count / blocks_per_stratum
        item_tiles = round(min(max(math.sqrt(tiles * costs[ITEM] / costs[USER]), 1), tiles))
        return cls(
            blocks_per_stratum * math.ceil(tiles / item_tiles), blocks_per_stratum * item_tiles, blocks_per_stratum
        )


@dataclass(frozen=True)
class BlockGrid:
    shape: GridShape
    blocks: list[Block]

    @classmethod
    def from_dataset(
        cls, data: Dataset, weight: Floats, shape: GridShape, keeps_scores: bool, rng: np.random.Generator
    ) -> Self:
        """Return the grid. With `keeps_scores`, each block stores the indices of its rows in `data`."""
        user_offsets = _assign_groups(data.counts[USER], shape.user_groups) * np.int32(shape.item_groups)
        item_offsets = _assign_groups(data.counts[ITEM], shape.item_groups)
        block_indices = np.empty(len(data), np.int32)

        def find_blocks(chunk: slice) -> None:
            users, items = data.codes[USER][chunk], data.codes[ITEM][chunk]
            np.add(user_offsets.take(users), item_offsets.take(items), out=block_indices[chunk])

        parallel_map(find_blocks, split_range(len(data), _ROWS_PER_BLOCK))
        indptr, rows = group_rows(block_indices, shape.user_groups * shape.item_groups)
        generators = rng.spawn(len(indptr) - 1)

        def build_shuffled_block(index: int) -> Block:
            block_rows = rows[indptr[index] : indptr[index + 1]]
            return build_block(
                data, weight, block_rows.take(generators[index].permutation(len(block_rows))), keeps_scores
            )

        return cls(shape, parallel_map(build_shuffled_block, range(len(generators))))

    def draw_strata(self, rng: np.random.Generator) -> list[list[Block]]:
        """Return every block once, in random strata. The blocks of a stratum have no user or item in common."""
        user_groups, item_groups, blocks_per_stratum = self.shape
        user_sets, item_sets = (
            rng.permutation(group_count).reshape(-1, blocks_per_stratum) for group_count in (user_groups, item_groups)
        )
        strata = [
            [self.blocks[index] for index in user_set * item_groups + np.roll(item_set, shift)]
            for user_set in user_sets
            for item_set in item_sets
            for shift in range(blocks_per_stratum)
        ]
        return [strata[index] for index in rng.permutation(len(strata))]


def _assign_groups(counts: Longs, group_count: int) -> Codes:
    """Return a group for each entity. Serpentine assignment by decreasing count balances the row counts."""
    cycle_indices = np.arange(len(counts), dtype=np.int32) % (2 * group_count)
    groups = np.empty(len(counts), np.int32)
    groups[np.argsort(-counts, kind="stable")] = np.minimum(cycle_indices, 2 * group_count - 1 - cycle_indices)
    return groups


def build_block(data: Dataset, weight: Floats, row_indices: Codes, keeps_scores: bool) -> Block:
    """Return the block of the rows at `row_indices`, in that order."""
    rows = row_indices.astype(np.intp)
    codes = np.empty((len(rows), len(data.modes)), np.int32)
    entities, table_slices, table_size = [], [], 0
    for mode, size in enumerate(data.sizes):
        mode_codes, is_present, table_rows = data.codes[mode].take(rows), np.zeros(size, bool), np.empty(size, np.int32)
        is_present[mode_codes] = True
        entities.append(np.flatnonzero(is_present).astype(np.int32))
        table_slices.append(slice(table_size, table_size + len(entities[mode])))
        table_size = table_slices[mode].stop
        table_rows[entities[mode]] = np.arange(table_slices[mode].start, table_size)
        codes[:, mode] = table_rows.take(mode_codes)
    source_rows = row_indices if keeps_scores else row_indices[:0].copy()
    block_rows = BlockRows(codes.view(np.uint32), data.target.take(rows), weight.take(rows), source_rows)
    return Block(block_rows, tuple(entities), tuple(table_slices))
