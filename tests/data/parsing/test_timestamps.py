from datetime import UTC, date, datetime

import numpy as np
import polars as pl
import pytest

from cuvee.data.parsing.options import ParseOptions
from cuvee.data.parsing.timestamps import parse_timestamps
from cuvee.errors import DataError

EVENING = datetime(2024, 1, 31, 17, 30, tzinfo=UTC).timestamp()
MIDNIGHT = datetime(2024, 1, 31, tzinfo=UTC).timestamp()


def parse_values(values, **options):
    return parse_timestamps(pl.Series(values), ParseOptions(**options))[0]


@pytest.mark.parametrize(
    "value",
    [
        *(int(EVENING * scale) for scale in (1, 10**3, 10**6, 10**9)),
        *(str(int(EVENING)), 45322 + 17.5 / 24, 20240131173000, datetime(2024, 1, 31, 17, 30)),
        *("2024-01-31 17:30:00", "2024-01-31T17:30:00.000Z", "2024-01-31T19:00:00+01:30", "2024-01-31 12:30 -0500"),
        *("31.01.2024 17:30", "1/31/24 5:30 PM", "Wed, 31 Jan 2024 17:30:00 GMT", "January 31st, 2024 at 5:30pm"),
    ],
)
def test_timestamp_formats_are_inferred(value):
    np.testing.assert_array_equal(parse_values([value, None]), [EVENING, np.nan])


@pytest.mark.parametrize(
    "value", [date(2024, 1, 31), "2024-01-31", "2024/1/31", 20240131, "31-Jan-24", "1/31/2024 12:00 AM"]
)
def test_date_is_midnight_utc(value):
    assert parse_values([value]) == MIDNIGHT


def test_inferred_date_order_applies_to_later_columns():
    _, options = parse_timestamps(pl.Series(["01/02/2024", "31/01/2024"]), ParseOptions())
    assert parse_timestamps(pl.Series(["01/02/2024"]), options)[0] == MIDNIGHT + 86400


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["01/02/2024"], "day or the month first.*date_order='dmy'"),
        (["31/01/2024", "01/31/2024"], "not a date"),
        (["2024-02-30"], "not a date"),
        (["2024-01-31 17:30 EST"], "not a date.*time_format"),
        ([EVENING, EVENING * 1000], "one unit"),
    ],
)
def test_invalid_timestamps_are_rejected(values, message):
    with pytest.raises(DataError, match=message):
        parse_values(values)


@pytest.mark.parametrize(
    ("value", "time_format", "expected"),
    [
        (24013117, "%y%m%d%H", EVENING - 1800),
        (31012024.0, "%d%m%Y", MIDNIGHT),
        ("31/Jan/2024:18:30:00 +0100", "%d/%b/%Y:%H:%M:%S %z", EVENING),
        ("24/01/31", "%y/%m/%d", MIDNIGHT),
        ("2024-01-31", "%d%m%Y", MIDNIGHT),
    ],
)
def test_time_format_overrides_inference(value, time_format, expected):
    np.testing.assert_array_equal(parse_values([value, None], time_format=time_format), [expected, np.nan])


def test_value_that_does_not_match_time_format_is_rejected():
    with pytest.raises(DataError, match=r"Row 2.*does not match time_format='%d%m%Y'"):
        parse_values(["31012024", "2024"], time_format="%d%m%Y")


def test_missing_values_apply_to_timestamps():
    np.testing.assert_array_equal(parse_values(["2024-01-31", "never"], missing_values=["Never"]), [MIDNIGHT, np.nan])
