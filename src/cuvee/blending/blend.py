"""A fitted blend: it maps raw estimates and signals to weights, predictions and intervals."""

from dataclasses import replace
from functools import cached_property
from statistics import NormalDist
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from cuvee.arrays import Codes, Floats, as_floats, sigmoid
from cuvee.blending.combiners.base import FittedCombiner, compute_scores
from cuvee.blending.combiners.global_ridge import FixedWeights
from cuvee.blending.intervals import ResidualModel
from cuvee.blending.least_squares import apply_weights
from cuvee.blending.segments import SEGMENTS, group_by_segment
from cuvee.blending.target_transform import TargetTransform
from cuvee.kernels.blending import derive_signals, scale_signals
from cuvee.storage.invariants import are_parallel_vectors
from cuvee.stored import require, stored

_QUANTILE_SAMPLE_SIZE = 10_000


@stored("cuvee.signal_scaler")
class SignalScaler:
    """Standardizes the signals that vary, and clips them to their fitted range so that no weight is extrapolated."""

    columns: Codes
    low: Floats
    high: Floats
    mean: Floats
    std: Floats

    @classmethod
    def fit(cls, signals: Floats) -> Self:
        sample = signals[:: len(signals) // _QUANTILE_SAMPLE_SIZE + 1]
        low, high = as_floats(np.quantile(sample, [0.001, 0.999], axis=0))
        varies = high - low > 1e-5 * (np.abs(low) + np.abs(high))
        varies[:1] = True  # a combiner needs at least one signal
        columns = np.flatnonzero(varies).astype(np.int32)
        clipped = np.clip(signals[:, columns], low[columns], high[columns])
        mean, std = as_floats(clipped.mean(axis=0, dtype=np.float64)), clipped.std(axis=0) + np.float32(1e-12)
        return cls(columns=columns, low=low[columns], high=high[columns], mean=mean, std=std)

    def transform(self, signals: Floats) -> Floats:
        require(self._min_signal_count <= signals.shape[1], "SignalScaler.columns must index the signals")
        result = np.empty((len(signals), len(self.columns)), np.float32)
        scale_signals(as_floats(signals), self.columns, self.low, self.high, self.mean, self.std, result)
        return result

    @cached_property
    def _min_signal_count(self) -> int:
        return int(self.columns.max(initial=-1)) + 1

    def check(self) -> None:
        require(are_parallel_vectors(self.columns, self.low, self.high, self.mean, self.std), "SignalScaler's arrays")
        require(self.columns.min(initial=0) >= 0, "SignalScaler.columns must not be negative")


@stored("cuvee.segment_blend")
class SegmentBlend:
    """The blend for one query segment."""

    scaler: SignalScaler
    coefficients: Floats
    """The segment's global weights."""
    combiner: FittedCombiner
    """The stage that validation selected: local weights, the global weights, or a single estimate."""
    residual_model: ResidualModel

    @property
    def linear_weights(self) -> Floats:
        """The combiner's weights if they are the same for every query, and otherwise the global ones."""
        return self.combiner.coefficients if isinstance(self.combiner, FixedWeights) else self.coefficients


class BlendOutput(NamedTuple):
    weights: Floats
    """Of the standardized estimates and a constant."""
    scores: Floats
    """On the standardized scale, where the ends of the target's range cause no ties."""
    prediction: Floats
    std: Floats


@stored("cuvee.blend")
class Blend:
    """A combiner and a residual model for each query segment."""

    names: tuple[str, ...]
    transform: TargetTransform
    global_weights: Floats
    """Over all segments. Their score, and the estimates' disagreement with it, are signals too."""
    segment_blends: tuple[SegmentBlend, ...]
    is_listwise: bool = False
    """Whether scores are fitted only to order a list, so that all of a list must be in one segment."""

    @classmethod
    def from_estimate(cls, names: tuple[str, ...], main_name: str, transform: TargetTransform, errors: Floats) -> Self:
        """Return the blend that passes the estimate `main_name` through, with errors distributed like `errors`."""
        weights = as_floats(np.eye(len(names) + 1)[names.index(main_name)])
        no_signals = np.zeros((len(errors), 0), np.float32)
        segment_blend = SegmentBlend(
            scaler=SignalScaler.fit(no_signals),
            coefficients=weights,
            combiner=FixedWeights(coefficients=weights),
            residual_model=ResidualModel.fit(no_signals, errors),
        )
        segment_blends = (segment_blend,) * len(SEGMENTS)
        return cls(names=names, transform=transform, global_weights=weights, segment_blends=segment_blends)

    def with_global_weights(self) -> Self:
        """Return the blend with each segment's global weights in place of its combiner."""
        segment_blends = (
            replace(blend, combiner=FixedWeights(coefficients=blend.coefficients)) for blend in self.segment_blends
        )
        return replace(self, segment_blends=tuple(segment_blends))

    def apply(self, values: Floats, signals: Floats, segments: Codes) -> BlendOutput:
        """Return the blend of the raw estimates `values`."""
        values = self.transform.standardize_estimates(values)
        signals = add_derived_signals(signals, values, self.global_weights)
        weights, std = np.empty_like(values), np.empty(len(values), np.float32)
        for segment, rows in group_by_segment(segments):
            blend = self.segment_blends[segment]
            scaled_signals = blend.scaler.transform(signals[rows])
            weights[rows] = blend.combiner.weights(values[rows], scaled_signals)
            if not self.transform.is_logistic:
                std[rows] = blend.residual_model.predict_std(scaled_signals)
        scores = apply_weights(weights, values)
        prediction = self.transform.restore_target(scores)
        if self.transform.is_logistic:
            std = np.sqrt(prediction * (1 - prediction))
        return BlendOutput(weights, scores, prediction, std)

    def compute_scores(self, values: Floats, signals: Floats, segments: Codes) -> Floats:
        """Return only the `scores` of `apply`, which is all that a list needs."""
        values = self.transform.standardize_estimates(values)
        signals, scores = add_derived_signals(signals, values, self.global_weights), np.empty(len(values), np.float32)
        for segment, rows in group_by_segment(segments):
            blend = self.segment_blends[segment]
            scores[rows] = compute_scores(blend.combiner, values[rows], blend.scaler.transform(signals[rows]))
        return scores

    def compute_interval(
        self, output: BlendOutput, values: Floats, segments: Codes, row_counts: NDArray[Any] | int, level: float
    ) -> tuple[Floats, Floats]:
        """Return the lower and upper bounds with coverage `level`: of the target, or of a predicted probability.

        `row_counts` is the number of training rows of each query's least observed entity.
        """
        if self.transform.is_logistic:
            margins = NormalDist().inv_cdf((1 + level) / 2) * self._estimate_score_std(output, values, row_counts)
            lower, upper = sigmoid(output.scores - margins), sigmoid(output.scores + margins)
        else:
            quantiles = np.array([blend.residual_model.get_quantiles(level) for blend in self.segment_blends])
            bounds = output.prediction + quantiles.T.take(segments, axis=1) * output.std
            lower, upper = np.clip(bounds, self.transform.levels[0], self.transform.levels[-1])
        return np.minimum(lower, output.prediction), np.maximum(upper, output.prediction)

    def _estimate_score_std(self, output: BlendOutput, values: Floats, row_counts: NDArray[Any] | int) -> Floats:
        """Return the std of the log odds: the weighted estimates' disagreement, and one bias's posterior variance."""
        deviations = self.transform.standardize_estimates(values)[:, :-1] - output.scores[:, None]
        influence = np.square(output.weights[:, :-1])
        disagreement = (influence * np.square(deviations)).sum(axis=1) / (influence.sum(axis=1) + 1e-12)
        return as_floats(np.sqrt(disagreement + 1 / (1 + row_counts * np.square(output.std))))

    def check(self) -> None:
        require(len(self.segment_blends) == len(SEGMENTS), "Blend.segment_blends and the segments")
        require(self.global_weights.shape == (len(self.names) + 1,), "Blend.global_weights and Blend.names")


def add_derived_signals(signals: Floats, values: Floats, global_weights: Floats) -> Floats:
    """Return the global score, its square and the estimates' RMS deviation from it, followed by `signals`."""
    require(values.shape == (len(signals), len(global_weights)), "a blend must have a weight for each estimate")
    result = np.empty((len(signals), signals.shape[1] + 3), np.float32)
    derive_signals(as_floats(signals.T), as_floats(values), as_floats(global_weights), result)
    return result
