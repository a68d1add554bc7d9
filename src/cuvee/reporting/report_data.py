"""The numbers on the page, in one form for predictions and for lists."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import polars as pl

from cuvee.arrays import Codes, Floats
from cuvee.data.dataset import ITEM, UNKNOWN, USER
from cuvee.data.io import Source
from cuvee.errors import DataError
from cuvee.metrics.pointwise import compute_calibration
from cuvee.metrics.ranking import find_hits
from cuvee.models.evaluation.dispatch import run_evaluation
from cuvee.models.evaluation.holdout import refit_with_holdout
from cuvee.models.evaluation.pointwise import ACTIVITY_LABELS, Breakdown, PointwiseEvaluation, assign_activity_quintiles
from cuvee.models.evaluation.top_k import ListEvaluation
from cuvee.models.recommender.recommendation import ListOptions
from cuvee.models.recommender.state import ModelState, Scorer
from cuvee.predictors.baseline import Biases
from cuvee.training.model_selection import GLOBAL_BLEND, LOCAL_BLEND

type Origin = Literal["test", "held out", "refitted"]
type Row = dict[str, Any]
type Rows = list[Row]

_MODES: dict[Breakdown, int] = {"user": USER, "item": ITEM}
_MAX_WEIGHT_SAMPLE = 50_000


@dataclass(frozen=True, kw_only=True)
class Results:
    """One evaluation: of predictions, or of lists."""

    origin: Origin
    size: int
    """The number of rows or lists that were scored."""
    metric: str
    methods: Rows
    """Best first, each with its `kind`: model, baseline, main (the best estimate of its predictor) or other."""
    weights: dict[str, dict[str, Any]]
    breakdowns: dict[str, Rows]
    calibration: Rows

    @property
    def is_for_lists(self) -> bool:
        return self.metric == "ndcg"

    @property
    def model(self) -> Row:
        return next(row for row in self.methods if row["kind"] == "model")

    @property
    def best_baseline(self) -> Row:
        return next(row for row in self.methods if row["kind"] == "baseline")

    @property
    def best_predictor(self) -> Row | None:
        """The best single estimate that is not a baseline, if the model is not that estimate itself."""
        return next((row for row in self.methods if row["kind"] == "main" and row["predictor"] != GLOBAL_BLEND), None)


def evaluate_model(model: ModelState, test: Source, users: Source, options: ListOptions) -> dict[str, Results | None]:
    """Return the evaluations that apply to `model`, "predictions" and "lists". None means too few rows."""
    evaluations = {}
    if model.data.feedback_type.has_target:
        evaluations["predictions"] = _evaluate_predictions(model, test, users, options.items)
    if all(mode.has_ids for mode in model.data.modes[:2]):
        evaluations["lists"] = _evaluate_lists(model, test, users, options)
    return evaluations


def _evaluate_predictions(model: ModelState, test: Source, users: Source, items: Source) -> Results | None:
    if test is not None:
        return _summarize_predictions(PointwiseEvaluation.from_test(model, test, users=users, items=items), "test")
    if model.held_out:
        return _summarize_predictions(PointwiseEvaluation.from_out_of_fold(model), "held out")
    try:
        refitted, rows = refit_with_holdout(model)
    except DataError:
        return None
    return _summarize_predictions(
        PointwiseEvaluation.from_queries(refitted, rows.queries, rows.target, rows.weight), "refitted"
    )


def _evaluate_lists(model: ModelState, test: Source, users: Source, options: ListOptions) -> Results | None:
    try:
        evaluation = run_evaluation(model, test, options, evaluates_lists=True, users=users)
    except DataError:
        if test is not None and not model.data.feedback_type.has_target:
            raise
        return None
    assert isinstance(evaluation, ListEvaluation)
    return _summarize_lists(evaluation, "refitted" if test is None else "test")


def _summarize_predictions(evaluation: PointwiseEvaluation, origin: Origin) -> Results:
    model, rows = evaluation.model, evaluation.build_table().to_dicts()
    # Without a fitted blend, the model's row has the name of the estimate that it passes through.
    model_row = min(rows, key=lambda row: abs(row["difference"]))
    model_name = LOCAL_BLEND if model.ensemble.has_fitted_blend else model_row["predictor"]
    mean = np.average(model.data.target.astype(np.float64), weights=model.data.weight)
    baselines = {"global mean": np.full(len(evaluation.table), mean, np.float32)}
    if not model.ensemble.list_baseline_names() and origin != "held out":  # it would have seen the held-out rows
        baselines["baseline"] = (
            Biases.fit(model.data).predict(evaluation.queries).clip(*model.blend.transform.levels[[0, -1]])
        )
    rows += [{"predictor": name, **evaluation.compare_predictions(values)} for name, values in baselines.items()]
    metric, baseline_names = model.data.feedback_type.metric, [*baselines, *model.ensemble.list_baseline_names()]
    quintiles = {
        name: evaluation.assign_quintiles(mode) for name, mode in _MODES.items() if model.data.modes[mode].has_ids
    }
    breakdowns: list[Breakdown] = [*quintiles, "situation"]
    return Results(
        origin=origin,
        size=len(evaluation.table),
        metric=metric,
        methods=_rank_methods(model.scorer, rows, model_name, baseline_names, metric),
        weights=_average_weights(model.scorer, evaluation.output.weights, quintiles),
        breakdowns={by: _label_groups(evaluation.build_table(by)) for by in breakdowns},
        calibration=evaluation.build_table("prediction").to_dicts(),
    )


def _summarize_lists(evaluation: ListEvaluation, origin: Origin) -> Results:
    ranker, lists = evaluation.ranker, evaluation.lists
    scorer, is_listed = ranker.scorer, lists.items != UNKNOWN
    hits = find_hits(lists.items, evaluation.users, evaluation.relevant)
    stride = np.count_nonzero(is_listed) // _MAX_WEIGHT_SAMPLE + 1
    pairs = ranker.catalog.pair_queries(
        ranker.queries, np.nonzero(is_listed)[0][::stride], lists.items[is_listed][::stride]
    )
    values, _, output = scorer.estimate(pairs)
    weights = output.weights[:, :-1]
    if not scorer.data.feedback_type.has_target:
        # One predictor's estimates can point in opposite directions, like a count and an age, so their weights cancel.
        weights = weights * scorer.ensemble.blend.transform.standardize_estimates(values)[:, :-1]
    quintiles = {
        name: assign_activity_quintiles(scorer.data.counts[mode], pairs.codes[mode]) for name, mode in _MODES.items()
    }
    baseline_names = [baseline.name for baseline in evaluation.baselines]
    return Results(
        origin=origin,
        size=len(lists.items),
        metric="ndcg",
        methods=_rank_methods(
            scorer, evaluation.build_table().to_dicts(), evaluation.model_name, baseline_names, "ndcg"
        ),
        weights=_average_weights(scorer, weights, quintiles),
        breakdowns={"user": _label_groups(evaluation.build_table("user"))},
        calibration=pl.DataFrame(compute_calibration(hits[is_listed], lists.scores[is_listed])._asdict()).to_dicts(),
    )


def _label_groups(table: pl.DataFrame) -> Rows:
    return table.rename(dict(zip(table.columns, ("group", "size"), strict=False))).to_dicts()


def _rank_methods(scorer: Scorer, rows: Rows, model_name: str, baseline_names: list[str], metric: str) -> Rows:
    families = scorer.ensemble.map_estimates_to_predictors(scorer.data.queries)
    seen_families, ranked = set(), []
    for row in sorted(rows, key=lambda row: row["difference"]):
        name = row["predictor"]
        family = families.get(name, name)
        kind = "other" if family in seen_families else "main"
        kind = "model" if name == model_name else "baseline" if name in baseline_names else kind
        seen_families.add(family)
        margin = row["difference_upper"] - row["difference"]
        ranked.append(row | {"kind": kind, "family": family, "score": row[metric], "margin": margin})
    return ranked


def _average_weights(scorer: Scorer, weights: Floats, quintiles: dict[Breakdown, Codes]) -> dict[str, dict[str, Any]]:
    """Return each predictor's mean weight by activity: the sum over its estimates of `weights`."""
    families = np.array(list(scorer.ensemble.map_estimates_to_predictors(scorer.data.queries).values()))
    if len(set(families)) < 2 or not scorer.ensemble.has_fitted_blend:
        return {}
    sums = {name: weights[:, np.flatnonzero(families == name)].sum(axis=1) for name in dict.fromkeys(families.tolist())}
    if not scorer.data.feedback_type.has_target:
        magnitudes = np.abs(list(sums.values())).sum(axis=0) + 1e-12  # the scale of a list's scores is arbitrary
        sums = {name: total / magnitudes for name, total in sums.items()}
    return {
        mode: {
            "groups": [ACTIVITY_LABELS[group] for group in np.unique(groups)],
            "rows": {
                name: [float(total[groups == group].mean()) for group in np.unique(groups)]
                for name, total in sums.items()
            },
        }
        for mode, groups in quintiles.items()
    }
