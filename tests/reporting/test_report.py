"""The report, as text and in a browser, and a model's summary in a notebook."""

import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from bs4 import BeautifulSoup

import cuvee

MARKUP = "<img src=x onerror=alert(1)>"
MEASURING_SCRIPT = """<script>
const getWidths = selector => [...document.querySelectorAll(selector)].map(node => node.getBoundingClientRect().width);
document.title = JSON.stringify({
  overflow: document.documentElement.scrollWidth - innerWidth, imageCount: document.images.length,
  barWidths: getWidths("#features rect"), dotCount: getWidths("circle").length, text: document.body.innerText,
});
</script>"""
WINDOWS = pl.DataFrame(
    {
        "start": ["2025-03-01"] * 3 + ["2025-03-08"] * 3,
        "method": ["popularity", MARKUP, "model"] * 2,
        "ndcg": [0.1, 0.2, 0.3, 0.1, 0.4, 0.25],
    }
)


@pytest.fixture
def render_page(tmp_path):
    def render(model, test=None, **options):
        cuvee.report(model, test, tmp_path / "report.html", **options)
        return BeautifulSoup((tmp_path / "report.html").read_text("utf-8"), "html.parser")

    return render


@pytest.fixture(scope="module")
def shop():
    """A model whose titles and one feature name are markup, and its test rows."""
    orders, _, products = cuvee.generate_orders(3000)
    train, test = cuvee.split(orders, "time")
    products = products.with_columns(title=pl.lit(MARKUP) + pl.col("title")).rename({"price": MARKUP})
    return cuvee.fit(train, items=products, effort="quick", quiet=True), test


def get_cells(row):
    return [cell.get_text(" ", strip=True) for cell in row.select("td")]


def get_text(element):
    return " ".join(element.text.split())


def test_ratings_page_has_the_metrics_of_evaluate(render_page, model, train, held_out_ratings):
    page = render_page(model, held_out_ratings)
    scores = {get_cells(row)[0]: float(get_cells(row)[2]) for row in page.select("#predictions details tr[class]")}
    expected = dict(model.evaluate(held_out_ratings).select("predictor", "rmse").iter_rows())
    mean_rmse = np.sqrt(np.square(held_out_ratings["rating"].to_numpy() - train["rating"].mean()).mean())
    assert scores["local blend this model"] == pytest.approx(expected["local blend"], abs=1e-3)
    assert scores["global mean baseline"] == pytest.approx(mean_rmse, abs=1e-3) and len(scores) == len(expected) + 1
    gain = 1 - expected["local blend"] / expected["baseline"]
    assert page.select_one("#predictions-verdict .gain").text == f"{gain:.1%} better"
    weights = [[int(cell[:-1]) for cell in get_cells(row)[1:]] for row in page.select_one(".heatmap").select("tr")[1:]]
    assert np.sum(weights, axis=0) == pytest.approx(100, abs=25)
    assert len(page.select(".sample")) == 3 and "(rated" in page.text
    assert not page.select("[src], [href], script")


def test_accurate_ratings_do_not_hide_bad_lists(render_page, train, held_out_ratings):
    page = render_page(cuvee.fit(train, predictors=[cuvee.Baseline()]), held_out_ratings)
    assert "better than the best baseline" in get_text(page.select_one("#predictions-verdict .passed"))
    assert "significantly worse than the best baseline" in get_text(page.select_one("#lists-verdict .failed"))


def test_verdict_is_against_the_best_baseline(render_page, shop):
    model, test = shop
    *rows, (_, model_ndcg) = model.evaluate(test, include_seen=True).select("predictor", "ndcg").iter_rows()
    ndcgs = dict(rows)
    best = max(("popularity", "recent popularity", "buy again", "last item viewed"), key=ndcgs.get)
    verdict = render_page(model, test, include_seen=True).select_one("#lists-verdict")
    assert best != "popularity" and f"best baseline, {best}, which scores {ndcgs[best]:#.4g}" in get_text(verdict)
    assert verdict.select_one(".gain").text.startswith(f"{abs(model_ndcg / ndcgs[best] - 1):.1%}")


def test_list_weights_credit_the_predictor_of_repeats(render_page, shop):
    rows = render_page(*shop, include_seen=True).select_one(".heatmap").select("tr")[1:]
    shares = {name: np.mean([int(cell[:-1]) for cell in cells]) for name, *cells in map(get_cells, rows)}
    assert max(shares, key=shares.get) == "Repeats"


def test_windows_are_counted_and_plotted(render_page, shop):
    page = render_page(*shop, windows=WINDOWS.reverse())
    assert any("in 1 of 2 windows" in check.text for check in page.select(".failed"))
    # The vertical axis runs from 235 at 0 to 15 at the maximum.
    points = page.select_one("#backtest g.model polyline")["points"].split()
    assert [float(point.split(",")[1]) for point in points] == [235 - 220 * 0.3 / 0.4, 235 - 220 * 0.25 / 0.4]


@pytest.mark.parametrize("windows", [WINDOWS.drop("ndcg"), WINDOWS.head(5), WINDOWS.filter(method="popularity")])
def test_invalid_windows_are_rejected(render_page, shop, windows):
    with pytest.raises(cuvee.DataError, match="windows must be a result of backtest"):
        render_page(*shop, windows=windows)


@pytest.mark.parametrize("is_single", [False, True])
@pytest.mark.parametrize(("feedback", "metric"), [("ratings", "rmse"), ("clicks", "log_loss"), ("implicit", "ndcg")])
def test_every_feedback_type_with_and_without_test_rows(render_page, feedback, metric, is_single):
    rows = cuvee.generate_ratings(2500, users=100, items=60).rows.drop("time")
    is_liked = (pl.col("rating") > 3).cast(pl.Int8)
    train, test = cuvee.split(rows.with_columns(is_liked if feedback == "clicks" else "rating"))
    types = (cuvee.Popularity, cuvee.RandomWalk) if feedback == "implicit" else (cuvee.Baseline, cuvee.Neighbours)
    model = cuvee.fit(train, feedback=feedback, predictors=[create() for create in types[is_single:]], chunks=1)
    expected = model.evaluate(test).filter(difference=0)[metric][-1]
    for page, tolerance in ((render_page(model, test), 1e-3), (render_page(model), 0.6)):
        assert float(page.select_one(".score").text) == pytest.approx(expected, rel=tolerance)
        assert page.select("#lists .baseline") and not re.search(r"\b(nan|inf|None)\b", str(page))
    assert "users" in model._repr_html_()


def test_model_without_ids_has_no_lists(render_page):
    x = np.random.default_rng(0).integers(5, size=600)
    rows = pl.DataFrame({"slot": x.astype(str), "click": (x + np.arange(600) % 3 > 3).astype(int)})
    page = render_page(cuvee.fit(rows, user=False, item=False, context=True, effort="quick"))
    assert page.select("#predictions-verdict .passed") and not page.select("#lists-verdict, #samples")


def test_two_rows_are_too_few_to_evaluate(render_page):
    page = render_page(cuvee.fit({"user": [1, 1], "item": [1, 2], "rating": [3, 4]}, effort="quick"))
    assert "too few rows" in page.text and not page.select(".passed")


def test_page_shows_no_user_id(render_page, tmp_path):
    (tmp_path / "rows.csv").write_text("".join(f"customer{row % 7},{row % 11},{row % 5 + 1}\n" for row in range(60)))
    model = cuvee.fit(tmp_path / "rows.csv", predictors=[cuvee.Baseline()])
    assert "customer0" in model.schema.summary and "customer" not in render_page(model).text


def test_notebook_summary_has_the_validation_error(model):
    assert f"<td>local blend</td><td>{model.evaluate()['rmse'][-1]:.4f}" in model._repr_html_()


def test_errors_name_their_cause(model, train, tmp_path, monkeypatch):
    with pytest.raises(cuvee.SettingError, match=r"output must end with \.html"):
        cuvee.report(model, None, tmp_path / "my.cuvee")
    with pytest.raises(cuvee.DataError, match="test rows are training rows"):
        cuvee.report(model, train.head(500), tmp_path / "report.html")
    monkeypatch.setitem(sys.modules, "jinja2", None)
    with pytest.raises(cuvee.CuveeError, match=r'pip install "\.\[report\]"'):
        cuvee.report(model, None, tmp_path / "report.html")


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_browser_draws_the_charts_and_shows_markup_as_text(render_page, shop, tmp_path):
    page = render_page(*shop, windows=WINDOWS)
    page.select_one("meta[http-equiv]").decompose()  # the policy would block the script, and hide a failure to escape
    (tmp_path / "measured.html").write_text(str(page) + MEASURING_SCRIPT, "utf-8")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    command = ["chromium", *flags.split(), "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]
    command += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command += [f"--user-data-dir={tmp_path / 'profile'}", "--window-size=500,900", "--dump-dom"]
    html = subprocess.run([*command, (tmp_path / "measured.html").as_uri()], capture_output=True, timeout=120).stdout
    measured = json.loads(BeautifulSoup(html, "html.parser").title.text)
    assert measured["overflow"] <= 0 and measured["imageCount"] == 0 and measured["dotCount"] > 10
    assert f"{MARKUP} item" in measured["text"] and re.search(re.escape(MARKUP) + "[A-Z]", measured["text"])
    fractions, widths = shop[0].importance()["share"], measured["barWidths"]
    assert np.divide(widths, widths[0]) == pytest.approx((fractions / fractions[0]).to_list(), abs=0.01)
