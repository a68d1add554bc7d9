"""A short description of a model, for notebooks and the report."""

from collections.abc import Iterable
from html import escape

import numpy as np

from cuvee.data.dataset import ITEM, USER
from cuvee.models.evaluation.pointwise import PointwiseEvaluation
from cuvee.models.recommender.state import ModelState
from cuvee.utils.formatting import format_date

_SHOWN_PREDICTOR_COUNT = 5


def summarize_model(model: ModelState) -> dict[str, str]:
    """Return labeled facts about the training rows, including those of updates."""
    data, noun = model.data, f"{model.data.feedback_type.row_noun}s"
    facts = {noun: f"{len(data):,}"}
    for mode in (USER, ITEM):
        counts, name = data.counts[mode][data.counts[mode] > 0], data.modes[mode].name
        if data.modes[mode].has_ids:
            facts |= {f"{name}s": f"{len(counts):,}", f"{noun} of the median {name}": f"{np.median(counts):,.0f}"}
    if data.feedback_type.has_target:
        mean = np.average(data.target.astype(np.float64), weights=data.weight)
        scale = f"{mean:.3g}, on a scale from {data.target.min():g} to {data.target.max():g}"
        facts |= {"clicked": f"{mean:.2%}"} if data.feedback_type.has_binary_target else {"mean rating": scale}
    if data.time is not None and not np.isnan(data.time).all() and not data.is_time_ordinal:
        facts["period"] = f"{format_date(np.nanmin(data.time))} to {format_date(np.nanmax(data.time))}"
    return facts | {"predictors": ", ".join(type(settings).__name__ for settings in model.ensemble.settings)}


def render_summary(model: ModelState) -> str:
    """Return HTML with the facts and, where that needs no refit, the best out-of-fold metrics."""
    sections = [f"<b>cuvee model ({model.data.feedback})</b>", _render_table(summarize_model(model).items())]
    if model.held_out and model.data.feedback_type.has_target:
        evaluation = PointwiseEvaluation.from_out_of_fold(model)
        table = (
            evaluation.build_table().select("predictor", *evaluation.metric_names).sort(model.data.feedback_type.metric)
        )
        baseline_names = model.ensemble.list_baseline_names()
        rows = [
            (name, *(f"{value:.4f}" for value in values))
            for rank, (name, *values) in enumerate(table.iter_rows())
            if rank < _SHOWN_PREDICTOR_COUNT or name in baseline_names
        ]
        sections.append(_render_table([table.columns, *rows]))
        sections.append("<p>Errors on held-out rows. The model predicts with the local blend.</p>")
    return "".join(sections) + "<p><code>cuvee.report(model, test)</code> writes the full report.</p>"


def _render_table(rows: Iterable[Iterable[str]]) -> str:
    rendered = ("".join(f"<td>{escape(cell)}</td>" for cell in row) for row in rows)
    return f"<table><tr>{'</tr><tr>'.join(rendered)}</tr></table>"
