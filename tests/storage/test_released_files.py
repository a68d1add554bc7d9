"""Model files written by a release open in this code and give that release's results."""

import gzip
import json
from dataclasses import fields
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from storage.released_models import build_history, build_settings, collect_results

import cuvee

FORMAT_1 = Path(__file__).parent / "format_1"
EXPECTED = json.loads((FORMAT_1 / "expected.json").read_text("utf-8"))
UPDATABLE = ("ratings", "sgd", "clicks", "events")


def extract_file(name, output_directory):
    is_directory = (FORMAT_1 / name).is_dir()
    for source in (FORMAT_1 / name).iterdir() if is_directory else [FORMAT_1 / f"{name}.cuvee.gz"]:
        path = output_directory / source.relative_to(FORMAT_1).with_suffix("")
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(gzip.decompress(source.read_bytes()))
    return output_directory / (name if is_directory else f"{name}.cuvee")


def assert_released_results(name, model):
    results = collect_results(name, model)
    assert results.keys() == EXPECTED[name].keys()
    if "similar" in results:  # items with very few rows now come last, so compare the cosines in order
        cosines, released = model.similar([3], k=30)["score"].to_numpy(), EXPECTED[name]["similar"]["score"]
        np.testing.assert_allclose(np.sort(cosines)[::-1][: len(released)], released, atol=2e-4)
    for call, columns in EXPECTED[name].items():
        # The released SGD fold-in took rows in an order that depended on other users, which moved its result slightly.
        tolerance = 5e-3 if name == "sgd" and "history" in call else 2e-4
        for column, expected in columns.items():
            # The release bounded a binary outcome, and not its probability.
            if call == "similar" or (name in ("clicks", "events") and column in ("lower", "upper")):
                continue
            actual = results[call][column]
            if actual.dtype.is_float():
                np.testing.assert_allclose(
                    actual, expected, rtol=tolerance, atol=tolerance, err_msg=f"{call}: {column}"
                )
            else:
                assert actual.to_list() == expected, f"{call}: {column}"


@pytest.mark.parametrize("name", EXPECTED)
def test_format_1_file_gives_the_released_results_before_and_after_saving_again(name, tmp_path):
    model = cuvee.load(extract_file(name, tmp_path))
    assert_released_results(name, model)
    model.save(tmp_path / "saved")
    assert_released_results(name, cuvee.load(tmp_path / "saved"))


@pytest.mark.parametrize("name", UPDATABLE)
def test_format_1_model_can_be_updated(name, tmp_path):
    model = cuvee.load(extract_file(name, tmp_path))
    rows = pl.DataFrame(build_history(name)).with_columns(user=777)
    rows = rows.with_columns(device=pl.lit("tv"), hour=7.5, weight=1) if name in ("sgd", "clicks") else rows
    updated = model.update(rows, quiet=True)
    assert updated.update(rows, quiet=True) is updated
    assert updated.predict({"user": [777], "item": [3]})["basis"].to_list() == ["both IDs"]
    assert not set(updated.recommend([777], k=30)["item"]) & {3, 14, 15}
    user, item = np.indices((40, 30)).reshape(2, -1) + 1
    before, after = (one.predict({"user": user, "item": item})["prediction"] for one in (model, updated))
    # The click model's chains had 6 sweeps, after which fits with different seeds correlate by only about 0.6.
    assert np.corrcoef(before, after)[0, 1] > (0.55 if name == "clicks" else 0.97)


def test_format_1_settings_keep_their_values(tmp_path):
    loaded, expected = cuvee.storage.load(extract_file("settings", tmp_path)), build_settings()
    assert [type(value) for value in loaded] == [type(value) for value in expected]
    for actual, built in zip(loaded, expected, strict=True):
        assert [repr(getattr(actual, field.name)) for field in fields(actual)] == [
            repr(getattr(built, field.name)) for field in fields(built)
        ]
