"""A factorization with the decayed history as the user's features, trained under a sampled softmax."""

from dataclasses import replace
from typing import ClassVar, Self

import numpy as np

from cuvee.arrays import LANES, Codes, Floats, allocate_aligned, as_codes, as_floats, pad_columns
from cuvee.data.dataset import ITEM, USER, Dataset, Queries
from cuvee.data.feedback import IMPLICIT_FEEDBACK
from cuvee.kernels.indexing import add_pair_dots
from cuvee.kernels.sequence_factorization import apply_gradients, compute_softmax_gradients, encode_histories
from cuvee.options import MAX_RANK
from cuvee.predictors.item_item.transitions import require_sequences
from cuvee.predictors.sequences import Sequences
from cuvee.protocols import Estimates, check_feedback
from cuvee.stored import require, stored
from cuvee.utils.validation import check_integer

_BATCH_SIZE, _NEGATIVE_COUNT = 128, 128
_LEARNING_RATE = 0.7
_QUERY_NORM = 10.0
"""The inverse temperature, since the items' vectors have unit length."""
_TRAINING_LAG_WEIGHTS = as_floats(0.8 ** np.arange(8))
_LAG_WEIGHTS = {
    "sequence factorization": _TRAINING_LAG_WEIGHTS,
    "sequence factorization, last": as_floats([1]),
    "sequence factorization, decayed": as_floats(0.97 ** np.arange(64)),
}
_SAMPLING_POWER = 0.5
_REFIT_FRACTION = 0.1


@stored("cuvee.sequence_factorization")
class SequenceFactorization:
    """Predicts each event's item from the normalized, decayed sum of the previous items' vectors. It needs times.

    Parameters
    ----------
    rank
        The length of the vectors.
    epochs
        The number of passes over the events.
    max_examples
        The maximum number of training examples in all passes together.
    """

    supported_feedback: ClassVar = IMPLICIT_FEEDBACK
    rank: int = 64
    epochs: int = 3
    max_examples: int = 1_500_000

    def __post_init__(self) -> None:
        check_integer("rank", self.rank, 1, MAX_RANK)
        check_integer("epochs", self.epochs)
        check_integer("max_examples", self.max_examples)

    def fit(self, data: Dataset, seed: int) -> SequenceFactors:
        check_feedback(self, data)
        sequences, empty = require_sequences(self, data), allocate_aligned(0, self.rank + -self.rank % LANES)
        return SequenceFactors(settings=self, vectors=empty, accumulators=as_floats([]), sequences=sequences).train(
            sequences, 1, seed
        )


@stored("cuvee.sequence_factors")
class SequenceFactors:
    settings: SequenceFactorization
    vectors: Floats
    accumulators: Floats
    """AdaGrad's, from which an update continues."""
    sequences: Sequences

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.sequences.sizes

    def train(self, sequences: Sequences, fraction: float, seed: int) -> Self:
        """Return the factors after `fraction` of the settings' examples from `sequences`, which may have new items."""
        random, new_count = np.random.default_rng(seed), sequences.item_count - len(self.vectors)
        new_vectors = random.standard_normal((new_count, self.settings.rank), np.float32)
        vectors = pad_columns(
            np.vstack([self.vectors, pad_columns(new_vectors / np.linalg.norm(new_vectors, axis=1, keepdims=True))])
        )
        accumulators = np.append(self.accumulators, np.ones(new_count, np.float32))

        starts = sequences.indptr[sequences.list_users()]
        events = np.flatnonzero((np.arange(len(starts)) > starts) & (sequences.weights > 0))
        example_count = int(fraction * min(self.settings.epochs * len(events), self.settings.max_examples))
        # An update revisits the latest events, which include the new ones, and a sample of the others.
        latest = (
            events[np.argsort(sequences.clock[events], kind="stable")[len(events) - example_count // 4 :]]
            if fraction < 1
            else events[:0]
        )
        passes = [random.permutation(events) for _ in range(-(-example_count // max(len(events), 1)))]
        examples = random.permutation(np.concatenate([latest, latest, *passes])[:example_count])
        cumulative = np.cumsum(np.bincount(sequences.items, minlength=sequences.item_count) ** _SAMPLING_POWER)
        # The softmax has no correction for this sampling, so the vectors learn what popularity leaves unexplained.
        queries, (factors, target_gradients) = (
            allocate_aligned(_BATCH_SIZE, vectors.shape[1]),
            np.zeros((2, _BATCH_SIZE), np.float32),
        )
        all_negatives = as_codes(
            np.searchsorted(cumulative, random.random(len(examples) + _NEGATIVE_COUNT) * cumulative[-1])
        )
        for first in range(0, len(examples) - _BATCH_SIZE + 1, _BATCH_SIZE):
            stops, negatives = examples[first : first + _BATCH_SIZE], all_negatives[first : first + _NEGATIVE_COUNT]
            history = starts[stops], stops, sequences.items, _TRAINING_LAG_WEIGHTS
            encode_histories(*history, vectors, _QUERY_NORM, queries, factors)
            negative_vectors = vectors[negatives]
            logits = queries @ negative_vectors.T
            compute_softmax_gradients(queries, sequences.items[stops], negatives, vectors, logits, target_gradients)
            gradients = as_floats(logits @ negative_vectors), target_gradients, negatives, as_floats(logits.T @ queries)
            apply_gradients(*history, queries, factors, *gradients, _LEARNING_RATE, vectors, accumulators)
        return replace(self, vectors=vectors, accumulators=accumulators, sequences=sequences)

    def estimate(self, queries: Queries) -> Estimates:
        runs, scores = queries.user_runs, np.zeros((len(_LAG_WEIGHTS), len(queries)), np.float32)
        items = queries.codes[ITEM][runs.order]
        for encoded, row in zip(self._encode_users(runs.users), scores, strict=True):
            add_pair_dots(encoded, runs.rows, self.vectors, items, row)
        return Estimates(dict(zip(_LAG_WEIGHTS, runs.unsort(scores), strict=True)))

    @property
    def item_vectors(self) -> Floats:
        return self.vectors

    def compute_query_vectors(self, queries: Queries, weights: Floats) -> Floats:
        return self._encode_users(queries.codes[USER]).transpose(1, 2, 0) @ weights

    def _encode_users(self, users: Codes) -> Floats:
        """Return, for each estimate, the vector of each of `users`."""
        sequences = self.sequences
        encoded = np.zeros((len(_LAG_WEIGHTS), len(users), self.vectors.shape[1]), np.float32)
        starts, stops, factors = sequences.indptr[users], sequences.indptr[users + 1], np.empty(len(users), np.float32)
        for out, lag_weights in zip(encoded, _LAG_WEIGHTS.values(), strict=True):
            encode_histories(starts, stops, sequences.items, lag_weights, self.vectors, _QUERY_NORM, out, factors)
        return encoded

    def fold_in_users(self, history: Dataset) -> Self:
        return replace(self, sequences=Sequences.from_dataset(history, self.sequences))

    def select_users(self, user_codes: Codes) -> Self:
        """No parameter belongs to a user, and `refit` replaces the sequences."""
        return self

    def refit(self, data: Dataset, seed: int) -> Self:
        return self.train(Sequences.from_dataset(data), _REFIT_FRACTION, seed)

    def check(self) -> None:
        item_count, padded_dim = self.sequences.item_count, self.settings.rank + -self.settings.rank % LANES
        require(
            (self.vectors.shape, self.accumulators.shape) == ((item_count, padded_dim), (item_count,)),
            "SequenceFactors and the items",
        )
