"""The blend that imputes missing values of series, fitted on simulated gaps."""

from typing import Self

import numpy as np

from cuvee.arrays import Doubles, Longs
from cuvee.blending.blend import Blend
from cuvee.blending.combiners.base import Combiner
from cuvee.blending.out_of_fold import stack_columns
from cuvee.blending.segments import WARM
from cuvee.data.dataset import Dataset, Mode
from cuvee.predictors.time_series.imputation import Imputation, ImputationKernels, ImputedPanel, query_entries
from cuvee.stored import stored
from cuvee.training.folds.time_series import GapFolds
from cuvee.training.plan import Plan
from cuvee.training.trainer import train


@stored("cuvee.imputer")
class Imputer:
    kernels: ImputationKernels
    blend: Blend

    @classmethod
    def fit(cls, values: Doubles, combiner: Combiner, seed: int) -> Self:
        """Return the imputer of the panel `values`."""
        step_count, series_count = values.shape
        queries = query_entries(*np.nonzero(~np.isnan(values)))
        # The predictor and the folds read `values`, since a float32 target would round series with a large offset.
        data = Dataset(
            modes=(Mode(name="series", size=series_count + 1), Mode(name="step", size=step_count + 1)),
            codes=queries.codes,
            target=np.zeros(len(queries), np.float32),
        )
        folds = GapFolds(values)
        plan = Plan(predictors=(Imputation(values),), combiner=combiner, fold_count=folds.fold_count)
        ensemble = train(data, plan, folds, seed)
        (imputed,) = ensemble.predictors
        assert isinstance(imputed, ImputedPanel)
        return cls(kernels=imputed.kernels, blend=ensemble.blend)

    def impute_entries(self, values: Doubles, steps: Longs, series: Longs) -> Doubles:
        """Return estimates of `values[steps, series]`. If `values` has new series, the kernels are fitted on it."""
        if not len(steps):
            return np.zeros(0)
        has_new_series = values.shape[1] != len(self.kernels.levels.mean)
        imputed = (ImputationKernels.fit(values) if has_new_series else self.kernels).impute_panel(values)
        queries = query_entries(steps, series)
        estimates = imputed.estimate(queries)
        columns, signals = stack_columns(estimates.values, len(steps)), stack_columns(estimates.signals, len(steps))
        level, scale = imputed.get_level_and_scale(queries)
        return level + scale * self.blend.apply(columns, signals, np.full(len(steps), WARM, np.int32)).prediction
