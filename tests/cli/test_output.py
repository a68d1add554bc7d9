"""Tables on a terminal."""

import sys

import polars as pl
import pytest

from cuvee.cli.output import print_tables


@pytest.mark.parametrize("width", [40, 80, 81, 120])
def test_wide_table_is_split_without_wrapping_a_cell(monkeypatch, capsys, width):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", str(width))
    metrics = {f"metric{index}": [index + 0.1234, float("nan")] for index in range(14)}
    print_tables({"scores": pl.DataFrame({"method": ["recent popularity", "model"], **metrics})})
    output = capsys.readouterr().out
    assert all(f"{values[0]:.4f}" in output and name in output for name, values in metrics.items())
    assert output.count("recent popularity") == output.count("model") > 1 and "nan" not in output
