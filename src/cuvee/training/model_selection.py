"""Fitting a blend, and dropping each stage that loses to a simpler one on rows that it was not fitted on.

From simplest to most complex the stages are the baselines, the best single estimate, the global blend and the local
blend. They are compared separately in each query segment, by the feedback type's true metric.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from cuvee.arrays import Codes, Doubles, Floats, Longs, as_floats, as_longs, sort_unique
from cuvee.blending.blend import Blend, SegmentBlend, SignalScaler, add_derived_signals
from cuvee.blending.combiners.base import Combiner, FittedCombiner, OffersCandidates, compute_scores
from cuvee.blending.combiners.global_ridge import FixedWeights, Global
from cuvee.blending.combiners.stacking import average_combiners
from cuvee.blending.intervals import ResidualModel
from cuvee.blending.least_squares import BlendProblem
from cuvee.blending.losses import BlendLoss, create_loss
from cuvee.blending.optimization import fit_global_weights, fit_local_weights
from cuvee.blending.out_of_fold import HeldOut
from cuvee.blending.segments import COLD_USER, LIST_FALLBACKS, NEXT_EVENT, SEGMENTS, WARM
from cuvee.blending.target_transform import TargetTransform
from cuvee.utils.parallel import parallel_map

MIN_GROUP_COUNT = 20
"""With fewer independent validation queries, no weights can be fitted or compared."""
_MIN_SEGMENT_ROWS = 300
"""A segment with fewer rows, or too few groups, uses the stage that was selected on all segments together."""
_POOLED_ROW_COUNT, _POOLED_LIST_ROW_COUNT = 20_000, 60_000
_SINGLE_SPLIT_GROUP_COUNT, _SINGLE_SPLIT_LIST_COUNT = 20_000, 2500
"""With this many groups, one split is enough: it validates on a half of the rows, or a quarter of the lists."""
_CANDIDATE_MARGIN = 1.5
"""The standard errors by which a choice among several combiners must beat the simpler stages."""
_MIN_RELIABLE_LIST_COUNT = 400
_SINGLE_ESTIMATE_MARGIN = 2.0
"""NDCG is noisy, so a blend of lists yields to one estimate that is no baseline only if it loses by this many."""
_MEMBER_MARGIN, _SMALL_SEGMENT_MARGIN = 1.0, 2.0
_HEAVY_TAIL_DEVIATIONS = 5.0
"""A target is heavy-tailed if a value is this many standard deviations from the mean."""
_GROUPS_PER_OUTLIER, _MAX_OUTLIER_COUNT = 50, 10
_TIE_BREAKING_FACTOR = 1e-3
"""A single estimate may be 0 for most items of a list, so the global weights order those."""
_COLD_PRIOR_FACTOR = 0.3

LOCAL_BLEND, GLOBAL_BLEND = "local blend", "global blend"


class StageComparison(NamedTuple):
    """The cross-validated metric of each stage in one segment."""

    segment: str
    row_count: int
    metric_name: str
    metrics: dict[str, float]
    selected: str


@dataclass(frozen=True)
class _Stage:
    name: str
    scores: Floats
    """For the validation rows."""
    metric_terms: Doubles
    estimate_index: int | None = None
    combiners: tuple[Combiner, ...] = ()
    fitted: tuple[FittedCombiner, ...] = ()
    """The fits of `combiners` that were validated."""

    def outperforms(self, other: _Stage, margin: float = 0) -> bool:
        gains = other.metric_terms - self.metric_terms
        return bool(len(gains) and gains.sum() > margin * np.linalg.norm(gains - gains.mean()))

    def outperforms_without_outliers(self, other: _Stage) -> bool:
        """With a heavy-tailed target, a few groups can account for a whole gain, which then does not recur."""
        gains = np.sort(other.metric_terms - self.metric_terms)
        return bool(gains[: len(gains) - min(len(gains) // _GROUPS_PER_OUTLIER, _MAX_OUTLIER_COUNT)].sum() > 0)


@dataclass(frozen=True)
class _Selector:
    """The inputs that all segments share."""

    problem: BlendProblem
    loss: BlendLoss
    baseline_indices: Sequence[int]
    seed: int

    def fit_segment(self, name: str, rows: Longs, combiner: Combiner) -> tuple[SegmentBlend, StageComparison]:
        scaler = SignalScaler.fit(self.problem.signals[rows])
        problem, loss = self.problem.take(rows), self.loss.take(rows)
        problem = replace(problem, signals=scaler.transform(problem.signals))
        validation_rows, stages, start = self._validate_stages(problem, loss, combiner)
        selected = stages[0]
        is_heavy_tailed = loss.is_quadratic and np.abs(self.problem.target).max() > _HEAVY_TAIL_DEVIATIONS
        for stage in stages[1:]:
            if is_heavy_tailed and not stage.outperforms_without_outliers(selected):
                continue
            selected = (
                stage if stage.outperforms(selected, self._choose_margin(stage, selected, combiner)) else selected
            )

        global_weights = start
        if not (selected.combiners and loss.is_listwise):
            global_weights = fit_global_weights(problem, loss, start)
        fitted: FittedCombiner = FixedWeights(coefficients=global_weights)
        if selected.estimate_index is not None:
            tie_breaker = _TIE_BREAKING_FACTOR * global_weights * loss.is_listwise
            fitted = _select_estimate(problem, selected.estimate_index, tie_breaker)
        elif selected.combiners and loss.is_listwise:  # a refit would double the cost of the blend, and gain little
            fitted = average_combiners(selected.fitted)
        elif selected.combiners:
            fitted = average_combiners(self._fit_members(problem, loss, selected.combiners, global_weights))
        loss = loss.take(validation_rows)
        used = slice(1) if loss.transform.is_logistic else slice(None)  # a probability's std follows from its value
        errors = loss.target[used] - loss.transform.restore_target(selected.scores[used])
        residual_model = ResidualModel.fit(problem.signals[validation_rows[used]], errors)
        metrics = {stage.name: loss.summarize_metric(stage.metric_terms) for stage in reversed(stages)}
        return (
            SegmentBlend(scaler=scaler, coefficients=global_weights, combiner=fitted, residual_model=residual_model),
            StageComparison(name, len(rows), loss.metric_name, metrics, selected.name),
        )

    def _choose_margin(self, stage: _Stage, simpler: _Stage, combiner: Combiner) -> float:
        """Return the standard errors by which `stage` must beat `simpler`."""
        if not self.loss.is_listwise:
            return _CANDIDATE_MARGIN if stage.combiners and isinstance(combiner, OffersCandidates) else 0
        if stage.combiners and len(stage.metric_terms) < _MIN_RELIABLE_LIST_COUNT:
            return _CANDIDATE_MARGIN
        is_single = simpler.estimate_index is not None and simpler.estimate_index not in self.baseline_indices
        return -_SINGLE_ESTIMATE_MARGIN if is_single else 0

    def adapt_pooled_blend(self, pooled: SegmentBlend, rows: Longs) -> SegmentBlend:
        """Return `pooled` for a small segment, unless a baseline is clearly better on the segment's rows."""
        if count_groups(self.problem.groups[rows]) < MIN_GROUP_COUNT:
            return pooled
        problem, loss = self.problem.take(rows), self.loss.take(rows)
        scores = compute_scores(pooled.combiner, problem.values, pooled.scaler.transform(problem.signals))
        stage = _Stage(GLOBAL_BLEND, scores, loss.compute_metric_terms(scores))
        baselines = [_score_estimate(problem, loss, index) for index in self.baseline_indices]
        best = min(baselines, key=lambda baseline: baseline.metric_terms.sum(), default=stage)
        if best.estimate_index is None or not best.outperforms(stage, _SMALL_SEGMENT_MARGIN):
            return pooled
        return replace(pooled, combiner=_select_estimate(problem, best.estimate_index))

    def build_cold_user_blend(self, pooled: SegmentBlend, rows: Longs) -> SegmentBlend:
        """Return the blend for unknown users' lists where validation had too few: mostly the best baseline on `rows`.

        The pooled weights of the baselines offset the personal estimates, which an unknown user does not have.
        """
        problem, loss = self.problem.take(rows), self.loss.take(rows)
        best = min(self.baseline_indices, key=lambda index: _score_estimate(problem, loss, index).metric_terms.sum())
        other_weights = _COLD_PRIOR_FACTOR * pooled.coefficients
        other_weights[list(self.baseline_indices)] = 0
        return replace(pooled, combiner=_select_estimate(problem, best, other_weights))

    def _validate_stages(
        self, problem: BlendProblem, loss: BlendLoss, combiner: Combiner
    ) -> tuple[Longs, list[_Stage], Floats]:
        """Return the validation rows, the stages from simplest to most complex, and the folds' mean global weights."""
        members = combiner.candidates if isinstance(combiner, OffersCandidates) else (combiner,)
        members = tuple(member for member in members if not isinstance(member, Global))
        min_group_count = _SINGLE_SPLIT_LIST_COUNT if loss.is_listwise else _SINGLE_SPLIT_GROUP_COUNT
        is_single_split = count_groups(problem.groups) >= min_group_count
        folds = problem.assign_folds(4 if is_single_split and loss.is_listwise else 2, self.seed)

        def validate_fold(fold: int) -> tuple[Longs, Floats, Floats, list[FittedCombiner]]:
            train, train_loss = problem.take(folds != fold), loss.take(folds != fold)
            global_weights = fit_global_weights(train, train_loss)
            fitted = self._fit_members(train, train_loss, members, global_weights)
            held_out = problem.take(rows := np.flatnonzero(folds == fold))
            scores = [held_out.values @ global_weights]
            scores += [compute_scores(member, held_out.values, held_out.signals) for member in fitted]
            return rows, np.array(scores), global_weights, fitted

        results = parallel_map(validate_fold, range(1 if is_single_split else 2))
        fold_rows, fold_scores, fold_weights, fold_fits = zip(*results, strict=True)
        rows, (global_scores, *member_scores) = np.concatenate(fold_rows), np.hstack(fold_scores)
        problem, loss = problem.take(rows), loss.take(rows)

        estimates = parallel_map(lambda index: _score_estimate(problem, loss, index), range(len(problem.names)))
        baselines = [stage for stage in estimates if stage.estimate_index in self.baseline_indices]
        others = [stage for stage in estimates if stage.estimate_index not in self.baseline_indices]
        stages = [_choose_estimate(candidates) for candidates in (baselines, others) if candidates]
        stages.append(_Stage(GLOBAL_BLEND, global_scores, loss.compute_metric_terms(global_scores)))

        def build_local_stage(indices: Sequence[int]) -> _Stage:
            scores = np.mean([member_scores[index] for index in indices], axis=0)
            used = tuple(members[index] for index in indices)
            fitted = tuple(fits[index] for fits in fold_fits for index in indices)
            return _Stage(LOCAL_BLEND, scores, loss.compute_metric_terms(scores), None, used, fitted)

        local = [build_local_stage([index]) for index in range(len(members))]
        if len(members) > 1:
            local.append(build_local_stage(range(len(members))))
        if local:  # the average comes last, and has the lowest variance
            best = min(local, key=lambda stage: stage.metric_terms.sum())
            stages.append(best if best.outperforms(local[-1], _MEMBER_MARGIN) else local[-1])
        return rows, stages, np.mean(fold_weights, axis=0)

    def _fit_members(
        self, problem: BlendProblem, loss: BlendLoss, members: Sequence[Combiner], global_weights: Floats
    ) -> list[FittedCombiner]:
        return parallel_map(lambda member: fit_local_weights(problem, loss, member, global_weights, self.seed), members)


def _choose_estimate(stages: Sequence[_Stage]) -> _Stage:
    """Return the best of `stages`. That is partly luck, so each half of the groups scores the other half's choice."""
    terms = np.array([stage.metric_terms for stage in stages])
    validated = np.empty(terms.shape[1])
    for half in (0, 1):
        validated[half::2] = terms[terms[:, 1 - half :: 2].sum(axis=1).argmin(), half::2]
    return replace(stages[terms.sum(axis=1).argmin()], metric_terms=validated)


def count_groups(groups: Codes) -> int:
    """Return the number of distinct values in `groups`, which mostly come in runs."""
    return len(sort_unique(groups[np.diff(groups, prepend=groups[:1] - 1) != 0]))


def _select_estimate(problem: BlendProblem, index: int, other_weights: Floats | float = 0) -> FixedWeights:
    return FixedWeights(coefficients=as_floats(np.eye(problem.values.shape[1])[index] + other_weights))


def _score_estimate(problem: BlendProblem, loss: BlendLoss, index: int) -> _Stage:
    scores = problem.values[:, index]
    return _Stage(problem.names[index], scores, loss.compute_metric_terms(scores), index)


def drop_lists_without_positives(table: HeldOut) -> HeldOut:
    """Return the lists of `table` that have a relevant candidate. The others say nothing about the order."""
    has_positive = np.isin(table.groups, table.groups[table.target > 0])
    return table if has_positive.all() else table.take(has_positive)


def fit_blend(
    table: HeldOut, combiner: Combiner, transform: TargetTransform, baseline_names: Sequence[str], seed: int
) -> tuple[Blend, list[StageComparison]]:
    """Return the blend of the best stage in each segment of `table`, and the comparisons that selected them."""
    is_listwise = not transform.feedback_type.has_target
    values = transform.standardize_estimates(table.values)
    problem = BlendProblem(
        names=table.names,
        values=values,
        signals=table.signals,
        target=transform.standardize_target(table.target),
        importance=np.ones(len(table), np.float32),
        groups=table.groups,
        levels=transform.standardized_levels,
        prior_weights=np.eye(values.shape[1])[0] * (not is_listwise),
    )
    loss = create_loss(table.target, table.groups, transform)
    row_indices = replace(table, rows=np.arange(len(table), dtype=np.int32))
    pooled_rows = as_longs(row_indices.subsample(_POOLED_LIST_ROW_COUNT if is_listwise else _POOLED_ROW_COUNT).rows)
    global_rows = pooled_rows if is_listwise else slice(None)
    global_weights = fit_global_weights(problem.take(global_rows), loss.take(global_rows))
    problem = replace(problem, signals=add_derived_signals(table.signals, values, global_weights))
    baseline_indices = [index for index, name in enumerate(table.names) if name in baseline_names]
    selector = _Selector(problem, loss, baseline_indices, seed)

    # The pooled comparison starts from the prior weights, which none of its rows has influenced.
    pooled, pooled_comparison = selector.fit_segment("all", pooled_rows, Global())
    if pooled_comparison.selected == GLOBAL_BLEND:
        pooled = replace(pooled, coefficients=global_weights, combiner=FixedWeights(coefficients=global_weights))

    def fit_segment(segment: int) -> tuple[SegmentBlend, StageComparison | None]:
        rows = np.flatnonzero(table.segments == segment)
        if len(rows) < _MIN_SEGMENT_ROWS or count_groups(table.groups[rows]) < MIN_GROUP_COUNT:
            new_item_rows = pooled_rows[np.isin(table.segments[pooled_rows], (WARM, NEXT_EVENT))]
            if is_listwise and segment == COLD_USER and baseline_indices and len(new_item_rows):
                return selector.build_cold_user_blend(pooled, new_item_rows), None
            return selector.adapt_pooled_blend(pooled, rows), None
        # Only other segments' rows may shape the prior, or the validation within this segment would be optimistic.
        other_rows = pooled_rows[table.segments[pooled_rows] != segment]
        prior_weights = problem.prior_weights
        if len(other_rows) >= _MIN_SEGMENT_ROWS and not is_listwise:
            prior_weights = fit_global_weights(problem.take(other_rows), loss.take(other_rows)).astype(np.float64)
        local_selector = replace(selector, problem=replace(problem, prior_weights=prior_weights))
        return local_selector.fit_segment(SEGMENTS[segment], rows, combiner)

    largest_first = np.argsort(-np.bincount(table.segments, minlength=len(SEGMENTS)), kind="stable").tolist()
    results = dict(zip(largest_first, parallel_map(fit_segment, largest_first), strict=True))
    segment_blends, comparisons = zip(*(results[segment] for segment in range(len(SEGMENTS))), strict=True)
    if is_listwise:
        segment_blends = tuple(
            next(
                (segment_blends[other] for other in (segment, *LIST_FALLBACKS.get(segment, ())) if comparisons[other]),
                blend,
            )
            for segment, blend in enumerate(segment_blends)
        )
    blend = Blend(
        names=table.names,
        transform=transform,
        global_weights=global_weights,
        segment_blends=segment_blends,
        is_listwise=is_listwise,
    )
    return blend, [comparison for comparison in comparisons if comparison] or [pooled_comparison]


def format_comparisons(comparisons: Sequence[StageComparison]) -> str:
    """Return a line for each segment with the metric of each stage, and an asterisk after the selected one."""
    lines = [f"Cross-validated {comparisons[0].metric_name} by situation (* is used; a gain must be significant):"]
    for segment, row_count, _, metrics, selected in comparisons:
        stages = ", ".join(f"{name} {value:.4f}{'*' * (name == selected)}" for name, value in metrics.items())
        lines.append(f"{segment} ({row_count:,} rows): {stages}")
    return "\n  ".join(lines)
