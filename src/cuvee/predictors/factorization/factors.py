"""The fitted factorization, which is the same for every solver, and the interface of a solver."""

from dataclasses import field, replace
from functools import cached_property
from typing import Protocol, Self

import numpy as np

from cuvee.arrays import LANES, Codes, Doubles, Floats, as_codes, as_floats, pad_columns
from cuvee.data.dataset import ITEM, UNKNOWN, USER, Dataset, Features, Mode, Queries
from cuvee.kernels.indexing import add_pair_dots
from cuvee.predictors.factorization.importance import compute_variance_fractions, sample_row_codes
from cuvee.predictors.factorization.tucker import contract_core
from cuvee.protocols import Eligibility, Estimates, FeatureImportance
from cuvee.retrieval.inner_product_index import InnerProductIndex
from cuvee.storage.invariants import are_parallel_vectors
from cuvee.stored import require, stored


@stored("cuvee.structure")
class Structure:
    """The form of the score function, independent of the solver."""

    rank: int | None = None
    """The dimension of the vectors. If None, the solver chooses it from the shape of the data."""
    pairs: tuple[tuple[int, int], ...] = ((USER, ITEM),)
    """The pairs of modes whose vectors are multiplied."""
    tucker: bool = False
    """Whether a dense core over all modes replaces `pairs`."""

    def get_paired_modes(self, mode: int) -> list[int]:
        """Return the modes whose vectors multiply those of `mode`."""
        return [sum(pair) - mode for pair in self.pairs if mode in pair]


@stored("cuvee.feature_map")
class FeatureMap:
    """The affine map `features @ matrix + offset` from features to a bias (column 0) and a vector."""

    matrix: Floats
    offset: Floats

    def __call__(self, features: Features) -> Floats:
        return as_floats(features.matrix.scipy @ self.matrix + self.offset)

    def check(self) -> None:
        is_valid = are_parallel_vectors(self.offset) and self.matrix.shape[1:] == self.offset.shape
        require(is_valid, "FeatureMap.matrix and FeatureMap.offset")


@stored("cuvee.embedding")
class Embedding:
    """The parameters of each entity of one mode, including the contribution of its features."""

    vectors: Floats
    """Padded with zeros to a multiple of `LANES` columns."""
    bias: Floats
    feature_map: FeatureMap | None = None
    signals: dict[str, Floats] = field(default_factory=dict)
    """Named statistics, each with one value for each entity."""

    @cached_property
    def index(self) -> InnerProductIndex:
        return InnerProductIndex.build(self.vectors, self.bias)

    @cached_property
    def active_dim(self) -> int:
        """The number of columns of the vectors, without the trailing ones that are zero."""
        return int(np.flatnonzero(self.vectors.any(axis=0)).max(initial=0)) + 1

    @cached_property
    def unit_vectors(self) -> Floats:
        """The vectors, scaled to unit length."""
        return self.vectors / (np.linalg.norm(self.vectors, axis=1, keepdims=True) + np.float32(1e-20))

    def take(self, codes: Codes) -> Self:
        """Return the embedding in which entity `i` has the parameters of entity `codes[i]`."""
        signals = {name: signal[codes] for name, signal in self.signals.items()}
        return replace(self, vectors=pad_columns(self.vectors[codes]), bias=self.bias[codes], signals=signals)

    def resolve_queries(self, queries: Queries, mode: int) -> tuple[Embedding, Codes]:
        """Return an embedding that includes the entities with query features, and each query's code in it."""
        codes = queries.codes[mode]
        if mode not in queries.query_features or self.feature_map is None:
            return self, codes
        features, feature_rows = queries.query_features[mode]
        has_features = feature_rows > 0
        mapped = self.feature_map(features)[feature_rows[has_features]]
        resolved = self.take(codes)
        resolved.bias[has_features], resolved.vectors[has_features] = mapped[:, 0], mapped[:, 1:]
        return resolved, as_codes(np.arange(len(codes)))

    def check(self) -> None:
        size, padded_dim = self.vectors.shape
        has_valid_columns = all(column.shape == (size,) for column in (self.bias, *self.signals.values()))
        require(padded_dim % LANES == 0 and has_valid_columns, "the shapes of the arrays of Embedding")
        has_valid_map = not self.feature_map or self.feature_map.matrix.shape[1] == padded_dim + 1
        require(has_valid_map, "Embedding.feature_map and Embedding.vectors")


class Solver(Protocol):
    """The settings of one algorithm that fits the factorization."""

    def solve(self, data: Dataset, structure: Structure, seed: int) -> Factors: ...


class SolverState(Protocol):
    """What a solver stores beside the embeddings, for prediction, fold-in and warm starts."""

    def compute_estimates(self, factors: Factors, queries: Queries, scores: Floats) -> Estimates:
        """Return the estimates of the target that correspond to `scores`."""

    def fold_in_users(self, factors: Factors, history: Dataset) -> Factors: ...

    def refit(self, factors: Factors, data: Dataset, seed: int) -> Factors: ...

    def select_entities(self, factors: Factors, mode: int, codes: Codes) -> Self:
        """Return the state in which entity `i` of `mode` has the parameters of entity `codes[i]`."""

    def check_factors(self, factors: Factors) -> None:
        """Raise ModelFileError unless this state is consistent with `factors`."""


@stored("cuvee.factors")
class Factors:
    """score = mean + Σ bias_a + Σ ⟨e_a, e_b⟩ over the structure's pairs of modes.

    With a Tucker core, Σ core[i, j, k, …] · e_user[i] · e_item[j] · e_context[k] · … replaces the sum over pairs.
    """

    structure: Structure
    mean: float
    embeddings: tuple[Embedding, ...]
    state: SolverState
    core: Floats | None = None
    """One axis for each mode, over the first coordinates of its vectors. The item axis includes the padding."""

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(len(embedding.bias) for embedding in self.embeddings)

    @property
    def active_dim(self) -> int:
        """The number of columns of the vectors, without the trailing ones that are zero in every mode."""
        return max(embedding.active_dim for embedding in self.embeddings)

    def compute_scores(self, queries: Queries) -> Floats:
        """Return the score of each query, before the solver's link function."""
        resolved = [embedding.resolve_queries(queries, mode) for mode, embedding in enumerate(self.embeddings)]
        scores = as_floats(self.mean + sum(embedding.bias.take(codes) for embedding, codes in resolved))
        if self.core is not None:
            items, item_codes = resolved[ITEM]
            return scores + np.einsum(
                "qk,qk->q", self.compute_score_gradients(queries, ITEM), items.vectors[item_codes]
            )
        for pair in self.structure.pairs:
            (left, left_codes), (right, right_codes) = (resolved[mode] for mode in pair)
            add_pair_dots(left.vectors, left_codes, right.vectors, right_codes, scores)
        return scores

    def estimate(self, queries: Queries) -> Estimates:
        return self.state.compute_estimates(self, queries, self.compute_scores(queries))

    def compute_score_gradients(self, queries: Queries, mode: int) -> Floats:
        """Return, for each query, the gradient of its score with respect to its vector in `mode`."""
        if self.core is not None:
            resolved = [embedding.resolve_queries(queries, other) for other, embedding in enumerate(self.embeddings)]
            return contract_core(self.core, [(embedding.vectors, codes) for embedding, codes in resolved], mode)
        gradients = np.zeros((len(queries), self.embeddings[mode].vectors.shape[1]), np.float32)
        for other in self.structure.get_paired_modes(mode):
            gradients += self.compute_vectors(queries, other)
        return gradients

    def score_items(self, queries: Queries) -> Floats:
        items = self.embeddings[ITEM]
        scores = self.compute_score_gradients(queries, ITEM) @ items.vectors.T
        scores += items.bias
        # The terms that do not depend on the item follow from the full score of any one item.
        codes = list(queries.codes)
        codes[ITEM] = np.full_like(codes[ITEM], UNKNOWN)
        scores += (self.compute_scores(replace(queries, codes=tuple(codes))) - scores[:, UNKNOWN])[:, None]
        return scores

    def find_top_items(self, queries: Queries, count: int, eligible: Eligibility) -> Codes:
        index = self.embeddings[ITEM].index
        return index.search(self.compute_score_gradients(queries, ITEM), queries.codes[USER], count, eligible).items

    @property
    def item_vectors(self) -> Floats:
        return self.embeddings[ITEM].vectors

    def compute_query_vectors(self, queries: Queries, weights: Floats) -> Floats:
        return weights[0] * self.compute_score_gradients(queries, ITEM)

    def get_vectors(self, mode: int) -> tuple[Floats, Floats]:
        embedding = self.embeddings[mode]
        return embedding.vectors[:, : self.active_dim], embedding.bias

    def get_unit_vectors(self, mode: int) -> Floats:
        return self.embeddings[mode].unit_vectors

    def compute_vectors(self, queries: Queries, mode: int) -> Floats:
        embedding, codes = self.embeddings[mode].resolve_queries(queries, mode)
        return embedding.vectors[codes]

    def get_kernel_factors(self) -> tuple[Floats, Doubles, Floats] | None:
        # In a multitask table the tasks are the users and the examples are the items.
        feature_map = self.embeddings[ITEM].feature_map
        if feature_map is None:
            return None
        task_vectors = np.pad(self.embeddings[USER].vectors[1:], ((0, 0), (1, 0)), constant_values=1)
        second_moments = (task_vectors.T @ task_vectors).astype(np.float64) / len(task_vectors)
        return feature_map.matrix, second_moments, task_vectors

    def compute_importance(self, data: Dataset, seed: int) -> list[FeatureImportance]:
        """Return the importance of each feature column and each context, on a sample of the rows of `data`."""
        row_codes = sample_row_codes(data, seed)
        queries = Queries(codes=(as_codes(np.arange(len(row_codes[USER]))),) * len(row_codes))

        def score_rows(parameters: list[Floats]) -> Floats:
            embeddings = tuple(Embedding(vectors=pad_columns(rows[:, 1:]), bias=rows[:, 0]) for rows in parameters)
            return replace(self, embeddings=embeddings).compute_scores(queries)

        parameters = [
            np.column_stack([embedding.bias[codes], embedding.vectors[codes]])
            for embedding, codes in zip(self.embeddings, row_codes, strict=True)
        ]
        matrices = [embedding.feature_map.matrix if embedding.feature_map else None for embedding in self.embeddings]
        return compute_variance_fractions(data, row_codes, parameters, matrices, score_rows)

    def fold_in_users(self, history: Dataset) -> Factors:
        return self.state.fold_in_users(self, history)

    def refit(self, data: Dataset, seed: int) -> Factors:
        return self.state.refit(self, data, seed)

    def replace_embedding(self, mode: int, embedding: Embedding) -> Self:
        """Return a copy with `embedding` for `mode`."""
        return replace(self, embeddings=(*self.embeddings[:mode], embedding, *self.embeddings[mode + 1 :]))

    def select_entities(self, mode: int, codes: Codes) -> Self:
        """Return the factors in which entity `i` of `mode` has the parameters of entity `codes[i]`."""
        selected = self.replace_embedding(mode, self.embeddings[mode].take(codes))
        return replace(selected, state=self.state.select_entities(self, mode, codes))

    def select_users(self, user_codes: Codes) -> Self:
        return self.select_entities(USER, user_codes)

    def compact(self, modes: tuple[Mode, ...]) -> Self:
        compacted = self
        for index, mode in enumerate(modes):
            if not mode.has_ids:
                compacted = compacted.select_entities(index, as_codes([UNKNOWN]))
        return compacted

    def check(self) -> None:
        modes = range(len(self.embeddings))
        padded_dims = {embedding.vectors.shape[1] for embedding in self.embeddings}
        require(len(padded_dims) == 1, "the dimensions of Factors.embeddings")
        self.state.check_factors(self)
        require(all(mode in modes for pair in self.structure.pairs for mode in pair), "Structure.pairs and the modes")
        if self.core is not None:
            shape = self.core.shape
            require(len(shape) == len(modes) and {shape[ITEM], max(shape)} == padded_dims, "Factors.core and the modes")
