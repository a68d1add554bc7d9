"""A factorization with two crossed modes: the user-item pair, and the combination of all contexts."""

from dataclasses import replace
from typing import Self

import numpy as np

from cuvee.arrays import Codes, Doubles, Floats, Longs, as_codes, as_floats, sort_unique
from cuvee.data.dataset import ITEM, UNKNOWN, USER, Dataset, Mode, Queries
from cuvee.data.feedback import FeedbackName
from cuvee.predictors.factorization.factors import Factors
from cuvee.predictors.factorization.predictor import Factorization
from cuvee.protocols import Estimates, FeatureImportance, check_feedback
from cuvee.storage.invariants import are_parallel_vectors
from cuvee.stored import require, stored

_KEY_BASE = 2**31 - 1
_CROSSED_MODE_NAMES = ("pair", "all contexts")


@stored("cuvee.crossed")
class Crossed:
    """A factorization with a bias for each user-item pair and a vector for each combination of contexts.

    The bias captures what the repeated rows of a pair have in common beyond the low-rank score. The vector captures
    interactions between the contexts.

    Parameters
    ----------
    factorization
        The settings of the underlying factorization.
    """

    factorization: Factorization = Factorization()

    @property
    def supported_feedback(self) -> tuple[FeedbackName, ...]:
        return self.factorization.supported_feedback

    def fit(self, data: Dataset, seed: int) -> CrossedFactors:
        check_feedback(self, data)
        structure = self.factorization.build_structure(data)
        if len(data.modes) > ITEM + 2:
            combination_mode = len(data.modes) + 1
            structure = replace(structure, pairs=(*structure.pairs, (USER, combination_mode), (ITEM, combination_mode)))
        keys = _find_unique_keys(data)
        factors = self.factorization.get_solver(data).solve(_add_crossed_modes(data, keys), structure, seed)
        return CrossedFactors(factors=factors, keys=keys)


@stored("cuvee.crossed_factors")
class CrossedFactors:
    """A fitted `Crossed`. The last two modes of `factors` are the crossed ones."""

    factors: Factors
    keys: tuple[Longs, ...]
    """The sorted keys of the pairs and of the context combinations. The key at index `i` has the code `i + 1`."""

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.factors.sizes[:-2]

    def estimate(self, queries: Queries) -> Estimates:
        codes = _append_crossed_codes(queries.codes, self.keys)
        name, values = self.factors.estimate(replace(queries, codes=codes)).get_main()
        return Estimates({f"crossed {name}": values}, {"pair known": as_floats(codes[-2] != UNKNOWN)})

    def get_vectors(self, mode: int) -> tuple[Floats, Floats]:
        return self.factors.get_vectors(mode)

    def get_unit_vectors(self, mode: int) -> Floats:
        return self.factors.get_unit_vectors(mode)

    def compute_vectors(self, queries: Queries, mode: int) -> Floats:
        return self.factors.compute_vectors(queries, mode)

    def get_kernel_factors(self) -> tuple[Floats, Doubles, Floats] | None:
        return self.factors.get_kernel_factors()

    def compute_importance(self, data: Dataset, seed: int) -> list[FeatureImportance]:
        """Return the importance of the columns of `data`, without that of the two crossed modes."""
        return self.factors.compute_importance(_add_crossed_modes(data, self.keys), seed)[:-2]

    def compact(self, modes: tuple[Mode, ...]) -> Self:
        return replace(self, factors=self.factors.compact(modes))

    def fold_in_users(self, history: Dataset) -> Self:
        """Return the predictor for the users of `history`, all of whose pairs are unknown."""
        keys = self.keys[0][:0], self.keys[1]
        factors = self.factors.select_entities(len(self.sizes), as_codes([UNKNOWN]))
        return replace(self, factors=factors.fold_in_users(_add_crossed_modes(history, keys)), keys=keys)

    def refit(self, data: Dataset, seed: int) -> Self:
        keys = _find_unique_keys(data)
        factors = self.factors
        for mode, (new_keys, old_keys) in enumerate(zip(keys, self.keys, strict=True), len(self.sizes)):
            factors = factors.select_entities(mode, as_codes(np.append(UNKNOWN, _encode_keys(new_keys, old_keys))))
        return replace(self, factors=factors.refit(_add_crossed_modes(data, keys), seed), keys=keys)

    def select_users(self, user_codes: Codes) -> Self:
        new_user_codes = np.full(self.sizes[USER], -1, np.int64)
        new_user_codes[user_codes] = np.arange(len(user_codes))
        pair_users, pair_items = np.divmod(self.keys[0], _KEY_BASE)
        pair_keys = new_user_codes[pair_users] * _KEY_BASE + pair_items
        order = np.argsort(pair_keys)
        order = order[pair_keys[order] >= 0]
        factors = self.factors.select_users(user_codes)
        factors = factors.select_entities(len(self.sizes), as_codes(np.append(UNKNOWN, order + 1)))
        return replace(self, factors=factors, keys=(pair_keys[order], self.keys[1]))

    def check(self) -> None:
        has_valid_sizes = all(len(keys) < size for keys, size in zip(self.keys, self.factors.sizes[-2:], strict=True))
        require(all(map(are_parallel_vectors, self.keys)) and has_valid_sizes, "CrossedFactors.keys and the mode sizes")


def _compute_keys(codes: tuple[Codes, ...]) -> tuple[Longs, Longs]:
    """Return each row's pair key and context key. With more than two contexts the latter overflows, as a hash."""
    pair_keys, context_keys = np.zeros((2, len(codes[USER])), np.int64)
    for mode, mode_codes in enumerate(codes):
        keys = pair_keys if mode <= ITEM else context_keys
        keys *= _KEY_BASE
        keys += mode_codes
    return pair_keys, context_keys


def _find_unique_keys(data: Dataset) -> tuple[Longs, ...]:
    return tuple(sort_unique(keys) for keys in _compute_keys(data.codes))


def _encode_keys(keys: Longs, sorted_keys: Longs) -> Codes:
    """Return 1 + the index of each of `keys` in `sorted_keys`, or `UNKNOWN` if it is absent."""
    indices = np.searchsorted(sorted_keys, keys)
    return as_codes(np.where(np.searchsorted(sorted_keys, keys, "right") > indices, indices + 1, UNKNOWN))


def _append_crossed_codes(codes: tuple[Codes, ...], sorted_keys: tuple[Longs, ...]) -> tuple[Codes, ...]:
    return *codes, *map(_encode_keys, _compute_keys(codes), sorted_keys, strict=True)


def _add_crossed_modes(data: Dataset, sorted_keys: tuple[Longs, ...]) -> Dataset:
    modes = [Mode(name=name, size=len(keys) + 1) for name, keys in zip(_CROSSED_MODE_NAMES, sorted_keys, strict=True)]
    codes = _append_crossed_codes(data.codes, sorted_keys)
    counts = data.global_counts
    if counts is not None:
        counts += tuple(
            np.bincount(column, minlength=mode.size) for column, mode in zip(codes[-2:], modes, strict=True)
        )
    return replace(data, modes=(*data.modes, *modes), codes=codes, global_counts=counts)
