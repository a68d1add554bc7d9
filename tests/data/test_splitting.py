from datetime import date, datetime

import polars as pl
import pytest

import cuvee

LOG = pl.DataFrame(
    {"user": [1, 1, 1, 2, 2, 3], "item": range(6), "time": [date(2024, 1, day) for day in (3, 1, 3, 2, 1, 4)]}
)


@pytest.mark.parametrize("by", ["random", "time", "user", "new users", "new items"])
def test_split_partitions_the_rows_in_their_order(generated_ratings, by):
    rows = generated_ratings.rows.sample(fraction=1, shuffle=True, seed=0).with_row_index("row")
    train, test = cuvee.split(rows, by, share=0.25)
    assert pl.concat([train, test]).sort("row").equals(rows)
    assert train["row"].is_sorted() and test["row"].is_sorted()
    assert len(test) / len(rows) == pytest.approx(0.25, abs=0.1 if "new" in by else 0.01)
    assert cuvee.split(rows, by, share=0.25)[1].equals(test)
    assert cuvee.split(rows.to_pandas(), by, share=0.25)[1].index.tolist() == test["row"].to_list()


def test_split_by_time_keeps_equal_times_together(generated_ratings):
    train, test = cuvee.split(generated_ratings.rows.with_columns(pl.col("time").dt.truncate("1mo")), "time")
    assert train["time"].max() < test["time"].min()


@pytest.mark.parametrize("cutoff", ["2024-01-03", date(2024, 1, 3), datetime(2024, 1, 2, 12), 1_704_240_000])
def test_test_rows_start_at_the_cutoff(cutoff):
    assert cuvee.split(LOG, "time", cutoff=cutoff)[1]["item"].to_list() == [0, 2, 5]
    assert len(cuvee.split(LOG.select("time"), cutoff=cutoff)[1]) == 3


def test_last_event_is_the_latest_basket_of_users_with_an_earlier_row():
    assert cuvee.split(LOG, "last_event")[1]["item"].to_list() == [0, 2, 3]
    assert cuvee.split(LOG.drop("time"), "last_event")[1]["item"].to_list() == [2, 4]


def test_split_by_user_keeps_each_users_earlier_rows(generated_ratings):
    train, test = cuvee.split(generated_ratings.rows, "user", share=0.9)
    assert set(train["user"]) == set(generated_ratings.rows["user"])
    last_times = train.group_by("user").agg(last=pl.col("time").max())
    assert test.join(last_times, on="user").filter(pl.col("time") < pl.col("last")).is_empty()


@pytest.mark.parametrize("mode", ["user", "item"])
def test_new_entities_have_no_training_rows(generated_ratings, mode):
    train, test = cuvee.split(generated_ratings.rows, f"new {mode}s")
    assert set(train[mode]).isdisjoint(test[mode])
    assert test[mode].n_unique() == round(0.1 * generated_ratings.rows[mode].n_unique())


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (LOG.drop("time"), {"by": "time"}, "needs a time column"),
        (LOG.drop("user"), {"by": "last_event"}, "which column of the table is the user"),
        (LOG.head(1), {}, "leaves no test rows"),
        (LOG, {"cutoff": "2020-01-01"}, "leaves no training rows"),
        (LOG, {"cutoff": "soon"}, "cutoff='soon' is not a date"),
        (LOG, {"by": "user", "cutoff": "2024-01-02"}, "cutoff requires by='time'"),
        (LOG, {"share": 1}, "share must be"),
    ],
)
def test_impossible_split_raises(table, options, message):
    with pytest.raises(cuvee.CuveeError, match=message):
        cuvee.split(table, **options)
