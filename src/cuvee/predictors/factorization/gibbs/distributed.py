"""Sampling of a mode whose entities have rows in every partition. Draws use the sums over all partitions."""

from dataclasses import replace

import numpy as np

from cuvee.arrays import LANES, Codes, Doubles, Floats, Longs, allocate_aligned, as_floats, as_longs
from cuvee.data.dataset import Dataset
from cuvee.data.sparse import build_indptr, expand_indptr
from cuvee.kernels.gibbs import StepParameters, draw_effects, sum_squares
from cuvee.kernels.gibbs_distributed import apply_run_steps, apply_steps, draw_from_sums, sum_equations, sum_runs
from cuvee.predictors.factorization.gibbs.field_sampler import EffectStatistics, FieldSampler
from cuvee.predictors.factorization.gibbs.prior import draw_seed
from cuvee.predictors.factorization.gibbs.time_effects import EffectSampler
from cuvee.utils.collectives import Communicator
from cuvee.utils.parallel import parallel_map, split_range

_SOLVES_PER_CHUNK = 1024


class DistributedEffectSampler(EffectSampler):
    """Draws a time effect over the runs of all partitions, each of which is reduced to one equivalent observation."""

    def __init__(self, local: EffectSampler, communicator: Communicator) -> None:
        self.communicator, self.local_run_indptr, self.precision = communicator, local.run_indptr, local.precision
        codes, local_buckets = expand_indptr(local.layout.indptr), local.layout.buckets
        buckets = np.unique(communicator.all_concatenate("time buckets", np.unique(local_buckets)))
        local_keys = as_longs(codes) * len(buckets) + np.searchsorted(buckets, local_buckets)
        keys = np.unique(communicator.all_concatenate("time effect keys", local_keys))
        self.global_runs: Longs = np.searchsorted(keys, local_keys)
        local_lengths = np.bincount(self.global_runs, np.diff(local.run_indptr), len(keys))
        self.run_indptr = build_indptr(as_longs(communicator.all_reduce_sum("time effect row counts", local_lengths)))
        self.values, self.mean_sums = np.zeros((2, len(keys)), np.float32)
        indptr = np.searchsorted(keys, np.arange(len(local.layout.indptr)) * len(buckets))
        self.layout = replace(local.layout, indptr=indptr, buckets=buckets[keys % len(buckets)], values=self.mean_sums)

    def draw_all(self, observations: Floats, seed: int, step_parameters: StepParameters) -> tuple[float, float]:
        """Draw every value, and return the statistics for `update_precision`."""
        sums, previous_values = np.zeros((len(self.values), 2), np.float32), self.values.copy()
        sum_runs(self.local_run_indptr, self.global_runs, observations, sums)
        weighted_residuals, weights = self.communicator.all_reduce_sum("time effect sums", sums).T
        reduced = as_floats(np.column_stack([weighted_residuals / np.maximum(weights, 1e-30), weights]))
        indptr = np.arange(len(sums) + 1)
        statistics = draw_effects(indptr, reduced, self.values, self.mean_sums, self.precision, seed, step_parameters)
        apply_run_steps(self.local_run_indptr, self.global_runs, self.values - previous_values, observations)
        return statistics


class DistributedFieldSampler(FieldSampler):
    """A `FieldSampler` in which each partition solves the normal equations of one shard of the entities."""

    def __init__(self, data: Dataset, mode: int, partner_rows: list[Codes], table: Floats, vectors: Floats) -> None:
        super().__init__(data, mode, partner_rows, table, vectors)
        padded_dim = table.shape[1]
        self.distributed_effects = [DistributedEffectSampler(local, self.communicator) for local in self.effects]
        self.effects = [*self.distributed_effects]
        self.equations = allocate_aligned(len(vectors), padded_dim * (padded_dim + LANES) // 2 + padded_dim)

    def draw_chunk(self, chunk: slice, seed: int, step_parameters: StepParameters) -> EffectStatistics:
        """Compute the local normal equations only. `finish_draw` adds those of the other partitions and draws."""
        sum_equations(*self._get_inputs(chunk), self.equations[chunk], *self._allocate_scratch())
        return []

    def finish_draw(
        self, statistics: list[EffectStatistics], step_parameters: StepParameters, rng: np.random.Generator
    ) -> Doubles:
        communicator = self.communicator
        shards = communicator.all_gather("drawn vectors", self._draw_shard(draw_seed(rng), step_parameters))
        vectors, self.score_variances = map(np.concatenate, zip(*shards, strict=True))
        steps, registers = vectors - self.vectors, self._allocate_scratch()[1]
        self.vectors[:] = vectors
        parallel_map(lambda chunk: apply_steps(*self._get_inputs(chunk), steps[chunk], registers), self.chunks)
        totals = [
            effect.draw_all(self.observations, draw_seed(rng), step_parameters) for effect in self.distributed_effects
        ]
        sum_squares(self.indptr, self.observations, self.squared_residuals)
        self.squared_residuals = communicator.all_reduce_sum("squared residuals", self.squared_residuals)
        return np.array(totals)

    def _draw_shard(self, seed: int, step_parameters: StepParameters) -> tuple[Floats, Floats]:
        """Return the new vectors and the score variances of this partition's shard of the entities."""
        shard = self.communicator.get_shard_slice(len(self.vectors))
        equations = self.communicator.reduce_scatter_sum("normal equations", self.equations)
        vectors, variances = self.vectors[shard].copy(), self.score_variances[shard]

        def solve_chunk(chunk: slice) -> None:
            entities = int(shard.start + chunk.start), self.counts[shard][chunk], equations[chunk], vectors[chunk]
            prior = self.prior_means[shard][chunk], self.prior_precision, self.second_moments, self.active_dim
            draw_from_sums(*entities, *prior, seed, step_parameters, variances[chunk], *self._allocate_scratch())

        parallel_map(solve_chunk, split_range(len(vectors), _SOLVES_PER_CHUNK))
        return vectors, variances
