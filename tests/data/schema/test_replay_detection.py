"""Updates add each new row once, and a replayed batch changes nothing."""

from collections import Counter
from dataclasses import replace
from datetime import date

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cuvee.data.schema import load
from cuvee.data.schema.replay_detection import hash_rows

NOW = 1_700_000_001
ROWS = st.lists(
    st.tuples(*[st.integers(0, 2)] * 3, st.integers(0, 1), st.integers(NOW, NOW + 3)), min_size=1, max_size=25
)


def decode_rows(schema, data):
    ids = [schema.get_vocabulary(mode).decode(codes) for mode, codes in enumerate(data.codes)]
    return list(zip(*ids, data.target.tolist(), data.time.tolist(), strict=True))


def generate_impressions(row_count, seed, id_count=6):
    generator = np.random.default_rng(seed)
    users, items = generator.integers(0, id_count, (2, row_count))
    clicks = generator.random(row_count) < 0.2
    return pl.DataFrame({"user": users, "item": items, "click": clicks, "date": date(2024, 1, 1)})


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(ROWS, ROWS, st.sampled_from(["ratings", "clicks", "implicit"]))
def test_updates_with_precise_times_match_a_python_twin(old_rows, new_rows, feedback):
    def build_table(rows):
        return pl.DataFrame(rows, ["user", "item", "site", "rating", "time"], orient="row")

    if feedback == "implicit":
        old_rows, new_rows = ([(*row[:3], 1, row[4]) for row in rows] for rows in (old_rows, new_rows))
    if feedback == "ratings":
        expected = {row[:3]: row for row in sorted(old_rows + new_rows, key=lambda row: row[4])}.values()
    else:
        expected = (Counter(old_rows) | Counter(new_rows)).elements()
    schema, data = load(build_table(old_rows), context="site", types={"site": "categorical"}, feedback=feedback)
    schema, data = schema.extend(data, build_table(new_rows))
    assert sorted(decode_rows(schema, data)) == sorted(expected)
    assert decode_rows(*schema.extend(data, build_table(new_rows))) == decode_rows(schema, data)


@pytest.mark.parametrize("batch_size", [20, 300, 1000])
def test_same_day_batches_are_added_once(batch_size):
    batches = [generate_impressions(1000, 0), *(generate_impressions(batch_size, seed) for seed in (1, 2, 3))]
    schema, data = load(batches[0])
    for batch in [*batches[1:], *batches, batches[2].reverse(), pl.concat(batches)]:
        schema, data = schema.extend(data, batch)
    assert data.target.tolist() == pl.concat(batches)["click"].to_list()


@pytest.mark.parametrize("id_count", [6, 1000])
@pytest.mark.parametrize("start", [0, 250])
def test_overlapping_export_adds_only_its_new_rows(id_count, start):
    log = generate_impressions(500, 0, id_count)
    schema, data = load(log[:300])
    for _ in range(2):
        schema, data = schema.extend(data, log[start:])
        assert data.target.tolist() == log["click"].to_list()


def test_same_day_return_is_subtracted_once():
    order = pl.DataFrame({"user": [1, 2], "item": 5, "weight": [2, 3], "date": date(2024, 1, 1)})
    schema, data = load(order)
    refund = order[1].with_columns(weight=-1)
    for batch in (refund, refund, order):
        schema, data = schema.extend(data, batch)
        assert data.weight.tolist() == [2, 3, -1]


def test_events_merged_by_format_1_are_not_added_again():
    log = pl.DataFrame({"user": [1, 2, 2], "item": 5, "time": [NOW, NOW + 1, NOW + 2]})
    schema, events = load(log)
    schema = replace(schema, merged_event_hashes=hash_rows(events.take(slice(1, 2))))
    merged = replace(events.take(np.array([0, 2])), weight=np.array([1, 2], np.float32))
    assert schema.extend(merged, log)[1].weight.tolist() == [1, 2]

    schema, merged = schema.select_users(merged, np.array([0, 2], np.int32))
    assert not len(schema.merged_event_hashes)
    later_log = pl.concat([log[1:], log[2].with_columns(pl.col("time") + 1)])
    assert schema.extend(merged, later_log)[1].weight.tolist() == [2, 1]
