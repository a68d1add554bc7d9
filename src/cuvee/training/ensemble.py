"""Fitted predictors together with their blend."""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from cuvee.arrays import Codes, Floats
from cuvee.blending.blend import Blend, BlendOutput
from cuvee.blending.combiners.base import Combiner
from cuvee.blending.out_of_fold import HeldOut
from cuvee.data.dataset import Queries
from cuvee.errors import SettingError
from cuvee.protocols import DeclaresBaselines, DeclaresSizes, FittedPredictor, Predictor, SupportsScoreAll, estimate_all
from cuvee.stored import require, stored
from cuvee.training.model_selection import MIN_GROUP_COUNT, count_groups, fit_blend, format_comparisons
from cuvee.utils.parallel import QUERY_BATCH_SIZE, parallel_map, split_range
from cuvee.utils.progress import log_info

MAX_SAVED_OUT_OF_FOLD_ROWS = 15_000


class EnsembleOutput(NamedTuple):
    values: Floats
    """The raw estimates."""
    segments: Codes
    blended: BlendOutput


@stored("cuvee.ensemble")
class Ensemble:
    predictors: tuple[FittedPredictor, ...]
    blend: Blend
    settings: tuple[Predictor, ...] = ()
    """The settings of `predictors`, in a model that can be updated."""
    out_of_fold: HeldOut | None = None
    """The table that the blend was fitted on, in a model that can change its combiner."""

    def find_predictor[Capability](self, capability: type[Capability]) -> Capability | None:
        """Return the first predictor that implements the protocol `capability`, or None.

        One that also scores all items is preferred: the vectors of a predictor with terms for single pairs omit those.
        """
        matches = [predictor for predictor in self.predictors if isinstance(predictor, capability)]
        return max(matches, key=lambda predictor: isinstance(predictor, SupportsScoreAll), default=None)

    @cached_property
    def search_plans(self) -> dict[int, object]:
        """By segment, what retrieval has derived from the blend and from the items' parameters."""
        return {}

    @property
    def has_fitted_blend(self) -> bool:
        """Whether the blend does more than pass one estimate through."""
        return bool(np.count_nonzero(self.blend.global_weights) > 1)

    def list_baseline_names(self) -> list[str]:
        """Return the names of the estimates that are simple baselines."""
        declaring = (predictor for predictor in self.predictors if isinstance(predictor, DeclaresBaselines))
        return [name for predictor in declaring for name in predictor.baseline_names]

    def map_estimates_to_predictors(self, queries: Queries) -> dict[str, str]:
        """Return, for the name of each estimate, the class name of the settings of the predictor that gives it."""
        sample = queries.take(slice(1))
        pairs = zip(self.settings, self.predictors, strict=True)
        predictor_names = [
            type(settings).__name__ for settings, fitted in pairs for _ in fitted.estimate(sample).values
        ]
        return dict(zip(self.blend.names, predictor_names, strict=True))

    def estimate(self, queries: Queries, segments: Codes) -> EnsembleOutput:
        """Return the estimates and their blend for one batch of queries."""
        table = estimate_all(self.predictors, queries)
        return EnsembleOutput(table.values, segments, self.blend.apply(table.values, table.signals, segments))

    def require_out_of_fold(self) -> HeldOut:
        """Return `out_of_fold`, or raise SettingError if there is none."""
        if self.out_of_fold is None:
            raise SettingError(
                "This model has no held-out rows: it has one predictor, had too few rows, or has had users deleted."
            )
        return self.out_of_fold

    def with_combiner(self, combiner: Combiner, seed: int, table: HeldOut | None = None) -> Self:
        """Return the ensemble with `combiner` fitted on `table`, which by default is `out_of_fold`."""
        table = self.require_out_of_fold() if table is None else table
        if count_groups(table.groups) < MIN_GROUP_COUNT:
            raise SettingError(
                f"A combiner needs at least {MIN_GROUP_COUNT} held-out queries, and this model has fewer."
            )
        blend, comparisons = fit_blend(table, combiner, self.blend.transform, self.list_baseline_names(), seed)
        log_info(format_comparisons(comparisons))
        return replace(self, blend=blend)

    def prepare_for_saving(self) -> Self:
        """Return the ensemble with only as much of `out_of_fold` as a model file keeps."""
        return replace(self, out_of_fold=self.out_of_fold and self.out_of_fold.subsample(MAX_SAVED_OUT_OF_FOLD_ROWS))

    def check_sizes(self, sizes: tuple[int, ...]) -> None:
        """Require that every predictor can be indexed by the codes of modes of `sizes`."""
        for predictor in self.predictors:
            if isinstance(predictor, DeclaresSizes):
                is_valid = len(predictor.sizes) >= 2 and tuple(predictor.sizes) == sizes[: len(predictor.sizes)]
                require(is_valid, f"the sizes of {type(predictor).__name__} and those of the modes")

    def check(self) -> None:
        require(len(self.settings) in (0, len(self.predictors)), "Ensemble.settings and Ensemble.predictors")


def apply_blend(blend: Blend, table: HeldOut) -> BlendOutput:
    """Return the blend of the estimates in `table`, computed in parallel batches."""

    def apply_to_batch(batch: slice) -> BlendOutput:
        return blend.apply(table.values[batch], table.signals[batch], table.segments[batch])

    outputs = parallel_map(apply_to_batch, split_range(len(table), QUERY_BATCH_SIZE) or [slice(0, 0)])
    return BlendOutput(*map(np.concatenate, zip(*outputs, strict=True)))
