"""The HTML report on how far a model can be trusted."""

from pathlib import Path
from typing import Unpack

from cuvee.data.io import Source, open_table
from cuvee.data.schema.summary import remove_sample_ids
from cuvee.errors import SettingError
from cuvee.models.base import BaseModel, use_polars_results
from cuvee.models.recommender.model import Model
from cuvee.models.recommender.recommendation import ListOptions
from cuvee.models.recommender.summary import summarize_model
from cuvee.options import CommonOptions, format_option
from cuvee.reporting.backtest_windows import read_windows
from cuvee.reporting.report_data import evaluate_model
from cuvee.reporting.sample_recommendations import sample_lists
from cuvee.utils.atomic_write import PathLike, check_output, write_atomically
from cuvee.utils.entry_points import entry_point
from cuvee.utils.optional_dependencies import require_extra
from cuvee.version import __version__


@entry_point()
def report(
    model: BaseModel,
    test: Source = None,
    output: PathLike = "report.html",
    *,
    include_seen: bool = False,
    windows: Source = None,
    users: Source = None,
    items: Source = None,
    **options: Unpack[CommonOptions],
) -> None:
    """Write a self-contained HTML page that compares a model's predictions and lists with the baselines.

    Parameters
    ----------
    model
        A model from `cuvee.fit`.
    test
        The test rows. Default: held-out training rows.
    output
        The path of the page.
    include_seen
        Whether lists may hold the items that their user already has.
    windows
        The result of `cuvee.backtest`, to plot.
    users, items
        Feature tables for the test's IDs that the model does not have.

    Raises
    ------
    SettingError
        If `model` is another kind of model, or `output` is not an HTML file.
    """
    require_extra("report", "jinja2")
    from jinja2 import Environment, PackageLoader, StrictUndefined

    if not isinstance(model, Model):
        raise SettingError(
            f"model must be a model from cuvee.fit that is not partitioned, got a {type(model).__name__}."
        )
    if Path(output).suffix.lower() not in (".html", ".htm"):
        raise SettingError(f"{format_option('output')} must end with .html, got {output}.")
    check_output(output, [test, windows, users, items])
    test = None if test is None else open_table(test)
    templates = Environment(loader=PackageLoader(__name__), autoescape=True, undefined=StrictUndefined)
    with use_polars_results():
        page = templates.get_template("page.html").render(
            feedback=model.data.feedback_type,
            facts=summarize_model(model),
            summary=remove_sample_ids(model.schema.summary),
            windows=None if windows is None else read_windows(windows),
            evaluations=evaluate_model(model, test, users, ListOptions(include_seen=include_seen, items=items)),
            include_seen=include_seen,
            features=model.importance().to_dicts(),
            samples=sample_lists(model, include_seen),
            version=__version__,
        )
    with write_atomically(output) as temporary_path:
        temporary_path.write_text(page, encoding="utf-8")
