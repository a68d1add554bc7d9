"""The regularized loss as a function of the parameters, and one epoch of SGD on it."""

from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from cuvee.arrays import LANES, Codes, Floats, allocate_aligned, as_floats
from cuvee.data.dataset import USER, Dataset
from cuvee.data.sparse import group_rows
from cuvee.kernels.losses import Loss
from cuvee.kernels.sgd import JointBuffers, UserGroups, run_sgd_steps, set_step_sizes
from cuvee.predictors.factorization.sgd.block_schedule import Block, BlockGrid, GridShape
from cuvee.predictors.factorization.sgd.parameters import ModeParameters
from cuvee.predictors.factorization.sgd.regularization import Penalty
from cuvee.predictors.factorization.sgd.tucker_core import LearnedCore
from cuvee.utils.parallel import parallel_map

LEARNING_RATE = 0.13
_CORE_PENALTY = 2.0
_ROWS_PER_COPY, _MIN_COPIES_FOR_SHARING = 4, 100_000
"""Copying an entity to a block's table and back pays if it serves this many rows, or if there are few copies."""
_TYPICAL_COORDINATE = 0.25
"""The typical magnitude of one coordinate of a vector."""


class BlockedRows(NamedTuple):
    """Observations that are divided into blocks."""

    grid: BlockGrid
    target: Floats
    weight: Floats
    scores: Floats
    """The score of each row at its last step, or empty."""
    user_groups: UserGroups | None
    table: Floats | None = None
    """If not None, the ID parameters of both modes, which the blocks index and update without copying."""

    @classmethod
    def from_dataset(
        cls, data: Dataset, weight: Floats, loss: Loss, shape: GridShape, rng: np.random.Generator, keeps_scores: bool
    ) -> Self:
        user_groups = None
        if loss.task == "order":
            users = data.codes[USER]
            row_indices = np.arange(len(data), dtype=np.int32)
            by_user = group_rows(users, data.sizes[USER], rng.permutation(row_indices))
            user_groups, keeps_scores = UserGroups(users, *by_user, data.target, weight, row_indices), True
        grid = BlockGrid.from_dataset(data, weight, shape, keeps_scores, rng)
        return cls(grid, data.target, weight, np.zeros(len(data) * keeps_scores, np.float32), user_groups)


class BlockGradient(NamedTuple):
    """The gradient of one block's loss."""

    gradients: Floats | None
    """With respect to each row of the block's table. It is valid until the workspace is used again."""
    maps: dict[int, Floats]
    core: Floats | None


@dataclass
class Objective:
    loss: Loss
    mean: float
    mode_parameters: list[ModeParameters]
    pairs: Codes
    core: LearnedCore | None
    penalties: list[Penalty]
    l1: float | None = None
    gradient_scale: float = 1.0
    """The root mean square of the loss's gradient on validation rows."""
    _workspaces: dict[int, Floats] = field(default_factory=dict)

    @property
    def has_ids_only(self) -> bool:
        """Whether there are two modes, neither of which has features."""
        has_feature_maps = any(parameters.design for parameters in self.mode_parameters)
        return len(self.mode_parameters) == 2 and self.pairs.tolist() == [[0, 1]] and not has_feature_maps

    @property
    def arrays(self) -> list[Floats]:
        """Every array that an epoch modifies."""
        id_arrays = [parameters.ids for parameters in self.mode_parameters if parameters.ids is not None]
        optimizers = [owner.shared for owner in (*self.mode_parameters, self.core) if owner and owner.shared]
        return id_arrays + [array for optimizer in optimizers for array in optimizer.arrays]

    def share_id_table(self, rows: BlockedRows) -> BlockedRows:
        """Return `rows` with blocks that update the parameters in place, if copying them would dominate the cost."""
        blocks = rows.grid.blocks
        copied_count = sum(block.table_slices[-1].stop for block in blocks)
        if not self.has_ids_only or copied_count < max(_MIN_COPIES_FOR_SHARING, len(rows.target) / _ROWS_PER_COPY):
            return rows
        users, items = self.mode_parameters
        sizes = users.mode.size, items.mode.size
        table = allocate_aligned(sum(sizes), users.padded_dim + LANES)
        table[: sizes[USER]], table[sizes[USER] :] = users.ids, items.ids
        users.ids, items.ids = table[: sizes[USER]], table[sizes[USER] :]
        parallel_map(lambda block: block.renumber(sizes), blocks)
        return rows._replace(table=table)

    def run_epoch(self, rows: BlockedRows, step_scale: float, rng: np.random.Generator) -> None:
        """Take one step for each row, with `step_scale` times the default step sizes."""
        strata, seed = rows.grid.draw_strata(rng), int(rng.integers(2**62))
        strengths = self._compute_map_penalties(1 / len(strata))
        for stratum in strata:
            gradients = self.process_blocks(rows, stratum, step_scale, seed)
            for mode, (l2, l1) in strengths.items():
                if shared := self.mode_parameters[mode].shared:
                    total = np.sum([gradient.maps[mode] for gradient in gradients], axis=0)
                    shared.apply_gradient(total, step_scale, l2, l1)
            if self.core and (shared := self.core.shared):
                l2 = np.full((1, 2), _CORE_PENALTY * self.gradient_scale / len(strata), np.float32)
                total = np.sum([gradient.core for gradient in gradients if gradient.core is not None], axis=0)
                shared.apply_gradient(total.reshape(shared.values.shape), step_scale, l2)

    def compute_gradients(self, rows: BlockedRows) -> list[BlockGradient]:
        """Compute `rows.scores` and each block's gradient, without updating any parameter."""
        return self.process_blocks(rows, rows.grid.blocks, step_scale=0.0, seed=0)

    def process_blocks(
        self, rows: BlockedRows, blocks: list[Block], step_scale: float, seed: int
    ) -> list[BlockGradient]:
        """Process `blocks` in parallel, each in its own workspace. They must not update the same entity."""
        indices = range(len(blocks))
        return parallel_map(lambda index: self._process_block(rows, blocks[index], step_scale, seed, index), indices)

    def _process_block(
        self, rows: BlockedRows, block: Block, step_scale: float, seed: int, workspace: int
    ) -> BlockGradient:
        """Copy the block's entities to a table, take a step for each row, and copy any changes back."""
        registers = (0,) * (self.mode_parameters[USER].padded_dim // LANES)
        if rows.table is not None:
            for mode, (parameters, entities) in enumerate(zip(self.mode_parameters, block.entities, strict=True)):
                assert parameters.ids is not None
                self._set_step_sizes(mode, parameters.ids, entities, step_scale)
            optional = None, None, rows.user_groups
            run_sgd_steps(self.loss, block.rows, rows.table, registers, self.mean, rows.scores, *optional, seed)
            return BlockGradient(None, {}, None)
        table, joint = self._get_workspace(workspace, block.table_slices[-1].stop)
        core = self.core.create_block_slices() if self.core else None
        views = [
            (entities, joint.feature_embeddings[table_slice] if joint else None, table[table_slice])
            for entities, table_slice in zip(block.entities, block.table_slices, strict=True)
        ]
        for mode, (parameters, view) in enumerate(zip(self.mode_parameters, views, strict=True)):
            parameters.load(*view)
            self._set_step_sizes(mode, view[-1], None, step_scale)
        optional_terms = joint, core, rows.user_groups
        run_sgd_steps(self.loss, block.rows, table, registers, self.mean, rows.scores, *optional_terms, seed)
        maps = {}
        for mode, (parameters, view) in enumerate(zip(self.mode_parameters, views, strict=True)):
            if step_scale:
                parameters.store(*view)
            if joint and parameters.shared:
                gradients = joint.gradients[block.table_slices[mode]]
                maps[mode] = parameters.compute_map_gradient(block.entities[mode], gradients)
        return BlockGradient(joint.gradients if joint else None, maps, core.gradient if core else None)

    def _set_step_sizes(self, mode: int, table: Floats, entities: Codes | None, step_scale: float) -> None:
        learning_rate = step_scale * LEARNING_RATE * self.mode_parameters[mode].learns_ids
        set_step_sizes(table, entities, learning_rate, *(self.gradient_scale * self.penalties[mode].ids))

    def _get_workspace(self, index: int, size: int) -> tuple[Floats, JointBuffers | None]:
        """Return buffers of `size` rows. They are reused, since new memory causes frequent page faults."""
        padded_dim, has_ids_only = self.mode_parameters[USER].padded_dim, self.has_ids_only
        if index not in self._workspaces or self._workspaces[index].shape[1] < size:
            self._workspaces[index] = allocate_aligned(1 if has_ids_only else 3, size + size // 8, padded_dim + LANES)
        tables = [table[:size] for table in self._workspaces[index]]
        if has_ids_only:
            return tables[0], None
        tables[2][:] = 0
        score_gradients = allocate_aligned(len(self.mode_parameters), padded_dim)
        return tables[0], JointBuffers(tables[1], tables[2], score_gradients, self.pairs)

    def _compute_map_penalties(self, fraction: float) -> dict[int, tuple[Floats, Floats | None]]:
        """Return, for each mode with a feature map, `fraction` of the L2 and L1 penalties of its rows."""
        strengths = {}
        for mode, (parameters, penalty) in enumerate(zip(self.mode_parameters, self.penalties, strict=True)):
            if parameters.shared and (design := parameters.design):
                roots, input_scales = np.sqrt(design.nonzero_counts), design.input_scales[:, None]
                l2 = fraction * self.gradient_scale * input_scales**2 * penalty.groups[design.groups]
                l2[:, 0] *= roots
                is_feature = design.groups < design.group_count - 2
                l1_scales = fraction * self.gradient_scale * input_scales * (roots * is_feature)[:, None]
                l1 = None if self.l1 is None else as_floats(self.l1 * _TYPICAL_COORDINATE * l1_scales)
                strengths[mode] = as_floats(l2), l1
        return strengths
