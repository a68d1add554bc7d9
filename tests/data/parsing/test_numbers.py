import numpy as np
import polars as pl
import pytest

from cuvee.data.parsing.numbers import find_decimal_separators, parse_numbers
from cuvee.data.parsing.options import ParseOptions
from cuvee.errors import DataError, SettingError
from cuvee.options import use_flag_names, use_read_options


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["1.5", " 2 ", "NA", None, "1e3"], [1.5, 2, np.nan, np.nan, 1000]),
        (["3,5", "1.234,5", "−2"], [3.5, 1234.5, -2]),
        (["1,234.5", "$12", "(3)", "50%"], [1234.5, 12, -3, 0.5]),
        (["1,234,567", "1,234"], [1234567, 1234]),
        (["4.500", "3.000"], [4.5, 3]),
        (["TRUE", "no", "t", "f", r"\N"], [1, 0, 1, 0, np.nan]),
    ],
)
def test_formatted_numbers_are_parsed(values, expected):
    np.testing.assert_array_equal(parse_numbers(pl.Series(values), ParseOptions()), expected)


def test_ambiguous_number_requires_the_decimal_option():
    column = pl.Series(["12", "1,234"])
    with pytest.raises(DataError, match=r"Row 2.*decimal=',' or decimal='\.'"):
        parse_numbers(column, ParseOptions())
    with use_flag_names(), pytest.raises(DataError, match="--decimal"):
        parse_numbers(column, ParseOptions())
    assert [parse_numbers(column, ParseOptions(decimal=separator))[1] for separator in ".,"] == [1234, 1.234]


def test_decimal_option_applies_only_to_ambiguous_columns():
    options = ParseOptions(decimal=",")
    assert parse_numbers(pl.Series(["9.250"]), options).tolist() == [9250]
    assert parse_numbers(pl.Series(["9.250", "4.5"]), options).tolist() == [9.25, 4.5]


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ([["4,5", "3"], ["1.000", "2.500"]], {","}),
        ([["4.500", "3.000"]], {"."}),
        ([["1,234,567"]], {"."}),
        ([["950", "1.234"], ["word", None]], set()),
        ([["4,5"], ["4.5"]], {".", ","}),
    ],
)
def test_decimal_separators_are_found(columns, expected):
    assert find_decimal_separators(map(pl.Series, columns)) == expected


@pytest.mark.parametrize(
    ("column", "missing_values"),
    [
        (pl.Series([3, 99]), [99]),
        (pl.Series([3, 99]), "99"),
        (pl.Series(["3", "99.00"]), np.array([0, 99])),
        (pl.Series([3, 99.9], dtype=pl.Float32), [99.9]),
        (pl.Series(["3", " UNKNOWN"], dtype=pl.Categorical), ["Unknown"]),
        (pl.Series([3.0, np.inf]), [np.inf]),
    ],
)
def test_missing_values_become_nan(column, missing_values):
    np.testing.assert_array_equal(parse_numbers(column, ParseOptions(missing_values=missing_values)), [3, np.nan])


def test_read_options_override_stored_options():
    stored = ParseOptions(decimal=",", date_order="dmy", missing_values=[0])
    with use_read_options({"decimal": ".", "missing_values": [], "encoding": "cp1252"}):
        options = stored.with_read_options()
    assert (options.decimal, options.date_order, options.missing_values) == (".", "dmy", ())
    assert stored.with_read_options().missing_values == ("0",)


@pytest.mark.parametrize("option", [{"decimal": ";"}, {"time_format": "YYYY-MM-DD"}])
def test_invalid_options_are_rejected(option):
    with pytest.raises(SettingError, match=f"{next(iter(option))} must be"):
        ParseOptions(**option)
