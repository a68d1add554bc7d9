"""The parameters of one mode during an SGD fit."""

import math
from dataclasses import dataclass

import numpy as np

from cuvee.arrays import LANES, Codes, Floats, Longs, allocate_aligned, as_codes, as_floats, pad_columns
from cuvee.data.dataset import UNKNOWN, Mode
from cuvee.kernels import feature_maps
from cuvee.kernels.random import fill_normal
from cuvee.kernels.sgd import ACCUMULATOR, BIAS, INVERSE_ROOT_COUNT, STEP_REDUCTION
from cuvee.predictors.factorization.factors import Embedding, FeatureMap
from cuvee.predictors.factorization.sgd.adagrad import SharedParameters
from cuvee.predictors.factorization.sgd.design_matrix import DesignMatrix
from cuvee.utils.parallel import parallel_map, split_range

_MAP_LEARNING_RATE = 0.1
_ENTITIES_PER_CHUNK = 50_000


@dataclass
class ModeParameters:
    """An entity's row in a block's table is `ids[entity] + design[entity] @ matrix`. Either term may be absent."""

    mode: Mode
    counts: Longs
    padded_dim: int
    ids: Floats | None
    design: DesignMatrix | None
    matrix: Floats | None
    learns_ids: bool
    shared: SharedParameters | None = None
    """The optimizer of `matrix`, or None if it is frozen."""

    @classmethod
    def create_zero(
        cls, mode: Mode, counts: Longs, padded_dim: int, is_exclusive: bool, has_offset: bool
    ) -> ModeParameters:
        """Return zero parameters. IDs are features unless concurrent blocks have disjoint ones (`is_exclusive`)."""
        ids = design = matrix = None
        if is_exclusive and mode.has_ids:
            ids = _create_id_table(counts, padded_dim)
        if has_offset or mode.features or ids is None:
            design = DesignMatrix.from_mode(mode, counts, with_ids=mode.has_ids and not is_exclusive)
            matrix = allocate_aligned(len(design.groups), padded_dim + LANES)
        return cls(mode, counts, padded_dim, ids, design, matrix, learns_ids=ids is not None)

    @classmethod
    def create_frozen(cls, mode: Mode, embedding: Embedding) -> ModeParameters:
        counts, padded_dim = np.zeros(mode.size, np.int64), embedding.vectors.shape[1]
        return cls(mode, counts, padded_dim, _build_table(embedding, slice(None)), None, None, learns_ids=False)

    def randomize(self, rank: int, norm: float, rng: np.random.Generator) -> None:
        """Draw the first `rank` coordinates. The others stay zero, because their gradients are zero."""
        scale = norm / math.sqrt(rank)
        if self.ids is not None:
            _draw_normal(as_floats(scale * (self.counts > 0)), rng, self.ids[:, :rank])
        if self.design and self.matrix is not None:
            design = self.design
            scales = scale / math.sqrt(design.mean_nonzeros) * (design.nonzero_counts > 0) / design.input_scales
            _draw_normal(as_floats(scales), rng, self.matrix[:, :rank])

    def restore_feature_map(self, embedding: Embedding) -> None:
        """Copy the feature map of `embedding`. If it does not match, map every entity to the cold-start parameters."""
        if self.matrix is None:
            return
        fitted, features = embedding.feature_map, self.mode.features
        if fitted and features and features.matrix.column_count == len(fitted.matrix):
            self.matrix[: len(fitted.matrix), : self.padded_dim + 1] = np.roll(fitted.matrix, -1, axis=1)
            self.matrix[-1, : self.padded_dim + 1] = np.roll(fitted.offset, -1)
        else:
            self.matrix[-1] = _build_table(embedding, slice(UNKNOWN + 1))[UNKNOWN]

    def restore(self, embedding: Embedding, accumulator_per_row: float) -> None:
        """Start from `embedding`, whose entities are the first ones of this mode."""
        previous_count, values = len(embedding.bias), slice(self.padded_dim + 1)
        self.restore_feature_map(embedding)
        id_parameters = self._get_id_parameters()
        if id_parameters is not None:
            id_terms = _build_table(embedding, slice(None)) - self._map_all_features()[:previous_count]
            id_parameters[:previous_count, values] = id_terms[:, values]
            id_parameters[self.counts == 0, values] = 0
        if self.ids is not None:
            accumulators = self.ids[:previous_count, self.padded_dim + ACCUMULATOR]
            accumulators += accumulator_per_row * self.counts[:previous_count]

    def unfreeze_feature_map(self, learns_offset: bool) -> None:
        if self.design and self.matrix is not None:
            rate = _MAP_LEARNING_RATE / math.sqrt(self.design.mean_nonzeros)
            self.shared = SharedParameters(self.matrix, self.padded_dim, self.design.input_scales, rate)
            self.shared.rates[-1] *= learns_offset

    def scale_id_steps(self, multipliers: Floats) -> None:
        """Multiply the step sizes of each entity's ID parameters by its element of `multipliers`, from 0 to 1."""
        if self.ids is not None:
            self.ids[:, self.padded_dim + STEP_REDUCTION] = 1 - multipliers
        elif self.shared and self.mode.has_ids:
            self.shared.rates[-1 - self.mode.size : -1, 0] *= multipliers

    def scale_feature_steps(self, multiplier: float) -> None:
        """Multiply the step sizes of the feature map and of its offset by `multiplier`."""
        if self.shared:
            self.shared.rates[: self.mode.features.matrix.column_count if self.mode.features else 0] *= multiplier
            self.shared.rates[-1] *= multiplier

    def load(self, entities: Codes, feature_embeddings: Floats | None, table: Floats) -> None:
        """Write the parameters of `entities` to `table`, and the contribution of their features to its own buffer."""
        if feature_embeddings is not None:
            self._map_features(entities, feature_embeddings)
        if self.ids is None:
            table[:] = feature_embeddings
        else:
            feature_maps.gather_parameters(self.ids, entities, feature_embeddings, table)

    def store(self, entities: Codes, feature_embeddings: Floats | None, table: Floats) -> None:
        """Write the ID parameters of `entities` back from `table`."""
        if self.learns_ids and self.ids is not None:
            feature_maps.scatter_parameters(self.ids, entities, feature_embeddings, table)

    def compute_map_gradient(self, entities: Codes, gradients: Floats) -> Floats:
        assert self.design and self.matrix is not None
        gradient = allocate_aligned(*self.matrix.shape)
        feature_maps.add_map_gradient(*self.design.matrix.arrays, entities, gradients, gradient)
        return gradient

    def build_embedding(self, is_centered: bool = True) -> Embedding:
        """Return the embedding. If `is_centered`, an entity without rows gets the mean ID parameters of the others."""
        id_parameters, has_rows = self._get_id_parameters(), self.counts > 0
        weights = as_floats(has_rows / max(1, int(has_rows.sum())))
        mean_id_parameters = np.zeros(self.padded_dim + LANES, np.float32)
        if id_parameters is not None and is_centered:
            mean_id_parameters = weights @ id_parameters
        vectors, bias = allocate_aligned(self.mode.size, self.padded_dim), np.empty(self.mode.size, np.float32)

        def build_chunk(chunk: slice) -> None:
            table = allocate_aligned(chunk.stop - chunk.start, self.padded_dim + LANES)
            self._map_features(np.arange(chunk.start, chunk.stop, dtype=np.int32), table)
            if self.ids is not None:
                np.add(table, self.ids[chunk], out=table, where=has_rows[chunk, None])
            table[~has_rows[chunk]] += mean_id_parameters
            vectors[chunk], bias[chunk] = table[:, : self.padded_dim], table[:, self.padded_dim + BIAS]

        parallel_map(build_chunk, split_range(self.mode.size, _ENTITIES_PER_CHUNK))
        if is_centered and not has_rows[UNKNOWN] and has_rows.any():
            vectors[UNKNOWN], bias[UNKNOWN] = weights @ vectors, weights @ bias
        feature_map = None
        if self.mode.features and self.matrix is not None:
            columns = np.roll(np.arange(self.padded_dim + 1), 1)
            matrix = as_floats(self.matrix[: self.mode.features.matrix.column_count, columns])
            feature_map = FeatureMap(matrix=matrix, offset=(self.matrix[-1] + mean_id_parameters)[columns])
        return Embedding(vectors=vectors, bias=bias, feature_map=feature_map)

    def _get_id_parameters(self) -> Floats | None:
        """Return a view of the parameters of each ID, or None if the mode has no IDs."""
        if self.ids is None and self.matrix is not None and self.mode.has_ids:
            return self.matrix[-1 - self.mode.size : -1]
        return self.ids

    def _map_features(self, entities: Codes, out: Floats) -> None:
        if self.design and self.matrix is not None:
            feature_maps.map_features(*self.design.matrix.arrays, entities, self.matrix, out)
        else:
            out[:] = 0

    def _map_all_features(self) -> Floats:
        table, codes = allocate_aligned(self.mode.size, self.padded_dim + LANES), as_codes(np.arange(self.mode.size))
        chunks = split_range(self.mode.size, _ENTITIES_PER_CHUNK)
        parallel_map(lambda chunk: self._map_features(codes[chunk], table[chunk]), chunks)
        return table


def _build_table(embedding: Embedding, entities: slice) -> Floats:
    return pad_columns(np.column_stack([embedding.vectors[entities], embedding.bias[entities]]))


def _create_id_table(counts: Longs, padded_dim: int) -> Floats:
    table = allocate_aligned(len(counts), padded_dim + LANES)

    def initialize_chunk(chunk: slice) -> None:
        table[chunk, padded_dim + INVERSE_ROOT_COUNT] = np.maximum(counts[chunk], 1) ** -0.5
        # A step size lasts for a whole block, so entities with many rows start with smaller ones.
        table[chunk, padded_dim + ACCUMULATOR] = counts[chunk] / 16

    parallel_map(initialize_chunk, split_range(len(counts), _ENTITIES_PER_CHUNK))
    return table


def _draw_normal(scales: Floats, rng: np.random.Generator, out: Floats) -> None:
    """Fill each row of `out` with normal samples whose standard deviation is its element of `scales`."""

    def draw_chunk(chunk: slice, seed: int) -> None:
        samples = np.empty(out[chunk].shape, np.float32)
        fill_normal(seed, samples.reshape(-1))
        np.multiply(samples, scales[chunk, None], out=out[chunk])

    tasks = [(chunk, int(rng.integers(2**62))) for chunk in split_range(len(scales), _ENTITIES_PER_CHUNK)]
    parallel_map(lambda task: draw_chunk(*task), tasks)
