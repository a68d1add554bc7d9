"""The inference of which column has which role."""

from datetime import UTC, date, datetime, time, timedelta

import numpy as np
import polars as pl
import pytest

from cuvee.data.schema import load
from cuvee.errors import DataError
from cuvee.options import use_flag_names

NOW = 1_700_000_000
ORDERS = pl.DataFrame(
    {
        "order_id": [1, 2, 3, 4, 5, 6],
        "customer_email": ["a@x", "a@x", "a@x", "b@x", "b@x", "b@x"],
        "sku": ["tea", "tea", "jam", "tea", "jam", "jam"],
        "placed": [date(2024, 1, day) for day in range(1, 7)],
    }
)
PAIRS = ORDERS.select(user="customer_email", item="sku")
COUNTS = pl.Series([3, 1, 1, 2, 1, 4])
EPOCHS = pl.Series(range(NOW, NOW + 6))


def test_unnamed_numeric_column_raises_with_each_reading():
    table = ORDERS.with_columns(COUNTS.alias("how many"))
    with pytest.raises(DataError, match=r"target='how many'.*weight='how many'.*feedback='implicit'"):
        load(table)
    with use_flag_names(), pytest.raises(DataError, match="--weight 'how many' if"):
        load(table)
    assert load(table, target="how many")[1].feedback == "ratings"
    assert load(table, weight="how many")[1].weight.tolist() == COUNTS.to_list()
    assert load(table, feedback="implicit")[1].weight is None


@pytest.mark.parametrize("name", ["transactionid", "InvoiceNo", "order_number", "basket"])
def test_identifier_is_no_target_candidate(name):
    assert load(PAIRS.with_columns(COUNTS.alias(name)))[1].feedback == "implicit"


def test_value_column_is_the_target_only_on_a_rating_scale():
    hours = np.random.default_rng(0).lognormal(1, 1.5, 200)
    table = pl.DataFrame({"user": np.arange(200), "game": np.arange(200) % 9, "value": hours})
    with pytest.raises(DataError, match=r"target='value'.*weight='value'"):
        load(table)
    assert load(table.with_columns(value=pl.col("user") % 5 + 1))[1].feedback == "ratings"


@pytest.mark.parametrize(
    ("columns", "role", "expected"),
    [
        ({"page": COUNTS.cast(str) + "x"}, "item", "sku"),
        ({"client": pl.lit("ios"), "uid": COUNTS}, "user", "uid"),
        ({"product_id": pl.col("sku") + "-1"}, "item", "product_id"),
        ({"score": COUNTS / 7, "clicked": COUNTS % 2}, "target", "clicked"),
        ({"time": COUNTS * 60, "date": pl.col("placed")}, "time", "date"),
        ({"time": COUNTS * 60}, "time", "placed"),
    ],
)
def test_more_specific_column_wins(columns, role, expected):
    assert getattr(load(ORDERS.with_columns(**columns))[0].roles, role) == expected


@pytest.mark.parametrize(("name", "role"), [("label", "target"), ("weight", "weight")])
def test_column_of_words_raises_with_the_option_that_ignores_it(name, role):
    table = PAIRS.with_columns(pl.lit("light").alias(name))
    with pytest.raises(DataError, match=f"named like the {role}.*{role}=False"):
        load(table)
    assert load(table, **{role: False})[1].feedback == "implicit"


def test_equally_likely_columns_raise():
    with pytest.raises(DataError, match="item='product_id' or item='sku'"):
        load(ORDERS.with_columns(product_id=COUNTS))


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({}, "placed"),
        ({"placed": pl.col("placed").dt.to_string("%d %b %Y")}, "placed"),
        ({"watched": timedelta(minutes=5), "basket": [1, 2], "raw": b"x", "nothing": None}, "placed"),
        ({"extra": pl.struct("sku"), "thing": pl.Series([object()] * 6), "note": pl.lit("1,2,x")}, "placed"),
        ({"shipped": pl.col("placed")}, None),
        ({"placed": pl.col("placed").first().over("sku")}, None),
        ({"placed": pl.col("placed").first().over("customer_email")}, None),
    ],
)
def test_only_date_column_is_the_time(columns, expected):
    assert load(ORDERS.with_columns(**columns))[0].roles.time == expected


def test_unix_timestamps_are_never_offered_as_the_target():
    assert load(PAIRS.with_columns(item_timestamp=EPOCHS))[1].time.tolist() == EPOCHS.to_list()
    with pytest.raises(DataError, match=r"Pass time='t' if"):
        load(PAIRS.with_columns(t=EPOCHS))


@pytest.mark.parametrize("clock", [pl.lit("17:30"), pl.lit("5:30:00 PM"), time(17, 30)])
@pytest.mark.parametrize("options", [{}, {"time": "time"}, {"time": "date"}])
def test_date_and_clock_columns_are_combined(clock, options):
    table = PAIRS.with_columns(time=clock, date=pl.lit("2024-01-31"))
    schema, data = load(table, **options)
    expected = [datetime(2024, 1, 31, 17, 30, tzinfo=UTC).timestamp()] * 6
    assert data.time.tolist() == schema.encode_queries(table)[1].time.tolist() == expected


def test_headerless_text_column_is_skipped():
    rows = [(1, 10, "first band", 4), (2, 20, "second band", 2)]
    assert load(rows)[1].target.tolist() == [4, 2]
    assert load(rows, weight="column_4")[1].weight.tolist() == [4, 2]
    with pytest.raises(DataError, match=r"target='column_4'.*weight='column_4'"):
        load([(row, row % 3, "band", 30 * row) for row in range(30)])


def test_headerless_file_with_few_first_ids_raises_with_both_orders(tmp_path):
    (path := tmp_path / "ratings.csv").write_text("".join(f"B{row % 8},A{row},{row % 5 + 1}\n" for row in range(120)))
    with pytest.raises(DataError, match="user='column_2' and item='column_1', or user='column_1' and item='column_2'"):
        load(path)
    schema, data = load(path, user="column_2", item="column_1")
    assert data.sizes == (121, 9)
    assert "sample IDs: users 'A0', 'A1', 'A10'; items 'B0'" in schema.summary


def test_table_without_ids_suggests_fields():
    with pytest.raises(DataError, match=r"user=False and item=False, with context=True"):
        load({"site": ["a", "b"], "click": [0, 1]})


@pytest.mark.parametrize("month", ["1999-03", "03/1999", "Mar 1999", "March 1999", "1999 Mar"])
def test_time_column_of_months_holds_their_first_days(month):
    assert load(PAIRS.with_columns(date=pl.lit(month)))[1].time[0] == datetime(1999, 3, 1, tzinfo=UTC).timestamp()
