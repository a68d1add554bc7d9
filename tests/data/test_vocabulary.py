from datetime import date, datetime

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cuvee.data.vocabulary import Vocabulary
from cuvee.errors import DataError


@pytest.mark.parametrize("repeats", [1, 100])
def test_one_id_has_one_code_whatever_its_type(repeats):
    numbers = pl.Series([42, 7, 100, 7] * repeats)
    forms = [numbers.cast(dtype) for dtype in (pl.UInt8, pl.Int64, pl.Float64, pl.String)]
    forms += [forms[2].cast(pl.String), forms[3].cast(pl.Categorical), " " + forms[3]]
    for training_ids in forms:
        for query_ids in forms:
            assert Vocabulary.from_ids(training_ids).encode(query_ids).tolist() == [2, 1, 3, 1] * repeats
    assert not Vocabulary.from_ids(numbers).encode(pl.Series(["007", "7.5", "x", "", None, "9" * 30] * repeats)).any()


@pytest.mark.parametrize(
    "ids",
    [
        pl.Series([2**62 + 1, 2**62, -1]),
        pl.Series([2**64 - 1, 2**64 - 2, 0], dtype=pl.UInt64),
        pl.Series([3, 1, 2], dtype=pl.Int16),
        pl.Series(["007", "7", "NA"]),
        pl.Series(["3", "1", "2"]),
        pl.Series([1.5, 2.0, -3.0]),
        pl.Series([date(2024, 1, day) for day in (3, 1, 2)]),
        pl.Series([datetime(2024, 1, 1, hour) for hour in (3, 0, 2)]),
    ],
)
@pytest.mark.parametrize("repeats", [1, 100])
def test_ids_are_decoded_in_their_original_type(ids, repeats):
    ids = pl.concat([ids.extend_constant(None, 1)] * repeats)
    vocabulary, codes = Vocabulary().extend_and_encode(ids)
    vocabulary.check()
    assert vocabulary.size == 4
    assert vocabulary.decode(codes).equals(ids, check_dtypes=True)


@pytest.mark.parametrize("dtype", [pl.Int64, pl.String])
def test_long_column_is_factorized_in_batches(dtype, monkeypatch):
    monkeypatch.setattr("cuvee.data.id_columns.CONVERSION_BATCH_SIZE", 100)
    numbers = np.random.default_rng(0).integers(0, 2000, 5000) << 40
    ids = pl.Series(numbers).cast(dtype).scatter([7, 4000], None)
    vocabulary, codes = Vocabulary().extend_and_encode(ids)
    assert np.array_equal(codes, ids.cast(pl.Int64).rank("dense").fill_null(0))
    assert vocabulary.decode(codes).equals(ids)


def test_ids_rounded_by_a_float_type_raise():
    with pytest.raises(DataError, match="digits are lost"):
        Vocabulary.from_ids(pl.Series([2.0**60]))


BATCH = st.lists(st.integers(-3, 300)) | st.lists(st.sampled_from(["a", "é", "007", "7", "300", "-3", "A"]))


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(BATCH, max_size=4), st.sampled_from([1, 260]))
def test_extended_vocabulary_matches_a_dict(batches, repeats):
    vocabulary, twin = Vocabulary(), {}
    for batch in batches:
        ids = pl.Series(batch * repeats)
        if all(isinstance(value, int) and 0 <= value < 128 for value in batch):
            ids = ids.cast(pl.Int8)
        vocabulary, codes = vocabulary.extend_and_encode(ids)
        assert all(
            twin.setdefault(str(value), code) == code for value, code in zip(batch * repeats, codes, strict=True)
        )
        assert sorted(twin.values()) == list(range(1, vocabulary.size))
        assert list(map(str, vocabulary.decode(np.array(list(twin.values()), np.int32)))) == list(twin)


@pytest.mark.parametrize("known", [[0, 5, 3], [7, 2**40, 3], [-4, 3, 5]])
def test_integer_batch_is_encoded_whatever_their_range(known):
    vocabulary = Vocabulary.from_ids(pl.Series(known[:2])).extend(pl.Series(known[2:]))
    codes = {number: code for code, number in enumerate([*sorted(known[:2]), known[2]], 1)}
    query_ids = [*known, *range(-40, 40), 2**63 - 1, -(2**63)]
    assert vocabulary.encode(pl.Series(query_ids)).tolist() == [codes.get(number, 0) for number in query_ids]


def test_single_ids_and_columns_are_stripped_of_the_same_characters():
    ids = pl.Series(["a" + character for character in map(chr, range(0x3001)) if character.isspace()])
    vocabulary, codes = Vocabulary().extend_and_encode(ids)
    assert vocabulary.encode(pl.Series([" " + value for value in ids])).tolist() == codes.tolist()
    single_ids = [Vocabulary.from_ids(pl.Series([value])).canonical_ids[1] for value in ids]
    assert single_ids == vocabulary.decode(codes).to_list()


@pytest.mark.parametrize("value", [7, -3, "7", " 7.0", "007", "e\u0301 ", "9" * 30, "", None])
def test_a_short_column_of_one_id_gives_the_vocabulary_of_a_long_one(value):
    (short, short_codes), (long, long_codes) = (
        Vocabulary().extend_and_encode(pl.Series([value] * length, dtype=pl.Int32 if type(value) is int else pl.String))
        for length in (2, 1000)
    )
    short.check()
    assert short_codes.tolist() == long_codes[:2].tolist()
    assert short.decode(short_codes).equals(long.decode(short_codes), check_dtypes=True)
