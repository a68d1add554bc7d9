import bz2
import gzip
import io
import lzma
import sys
import uuid
import zipfile
from compression import zstd
from datetime import UTC, datetime

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io
import scipy.sparse

from cuvee.data.io import open_table, read_table
from cuvee.errors import CuveeError, DataError
from cuvee.utils import memory


@pytest.mark.parametrize("codec", [gzip, bz2, lzma, zstd])
def test_compression_is_detected_by_content(codec, ratings, write_file):
    compressed = codec.compress(ratings.write_csv().encode())
    assert read_table(write_file(compressed)).equals(ratings)
    with pytest.raises(DataError, match="Cannot read"):
        read_table(write_file(compressed[:-12]))


def write_zip_archive(table, path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("inner/a.csv", table.write_csv())


def write_gzipped_parquet(table, path):
    table.write_parquet(path)
    path.write_bytes(gzip.compress(path.read_bytes()))


@pytest.mark.parametrize(
    ("name", "write_format"),
    [
        ("a[1].parquet", pl.DataFrame.write_parquet),
        ("a.parquet.gz", lambda table, path: table.write_parquet(path, compression="gzip")),
        ("a.parquet.gz", write_gzipped_parquet),
        ("a.arrow", pl.DataFrame.write_ipc),
        ("a.arrows", pl.DataFrame.write_ipc_stream),
        ("a.xlsx", lambda table, path: table.write_excel(path, position="B3")),
        ("a.zip", write_zip_archive),
    ],
)
def test_binary_formats(name, write_format, ratings, tmp_path):
    write_format(ratings, tmp_path / name)
    assert read_table(tmp_path / name).equals(ratings)


def test_standard_input(ratings, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(ratings.write_csv().encode())))
    assert read_table("-").equals(ratings)


def test_binary_ids_match_their_text_form(tmp_path):
    user_id = uuid.UUID("f4236ad2-9f33-439f-9c48-1c0000000007")
    table = pa.table({"user": pa.array([user_id.bytes, None], pa.uuid()), "item": [b"sku-1", "é".encode()]})
    pq.write_table(table, tmp_path / "a.parquet")
    expected = [(str(user_id), "sku-1"), (None, "é")]
    assert read_table(tmp_path / "a.parquet").rows() == read_table(table).rows() == expected


@pytest.mark.parametrize("method", ["to_parquet", "to_feather"])
def test_pandas_periods_and_offsets_in_files(method, tmp_path):
    frame = pd.DataFrame(
        {"month": pd.PeriodIndex(["2024-02", None], freq="M"), "time": pd.to_datetime(["2024-01-01T05:30+05:30", None])}
    )
    getattr(frame, method)(tmp_path / "a")
    assert read_table(tmp_path / "a").rows() == [(datetime(2024, 2, 1), datetime(2024, 1, 1, tzinfo=UTC)), (None, None)]


def test_parquet_interval_column_does_not_cause_an_error(tmp_path):
    import duckdb

    duckdb.sql("select 7 as item, interval 3 day as age").write_parquet(str(tmp_path / "a.parquet"))
    assert open_table(tmp_path / "a.parquet")["item"].to_list() == [7]


def test_input_that_exceeds_the_memory_is_rejected(write_file, monkeypatch):
    with pytest.raises(DataError, match="longer than the limit"):
        read_table(write_file("x" * 3 * 2**20))
    monkeypatch.setattr(memory, "get_available_memory", lambda: 2**24)
    with pytest.raises(CuveeError, match="memory"):
        read_table(write_file(gzip.compress(b"1,2,3\n" * 2**21, 1)))


@pytest.mark.parametrize(
    "names", [("training_set/mv_0000001.txt", "training_set/mv_0000002.txt"), ("combined_data_1.txt",)]
)
def test_netflix_prize_ratings(names, write_file, tmp_path):
    def read_ratings(path):
        return read_table(path).select("user", "item", "rating").rows()

    movies = ["1:\n7,3,2005-09-06\n8,5,2005-05-13\n", "2:\r\n7,4,2004-01-02\r\n"]
    for name, content in zip(names, movies if len(names) > 1 else ["".join(movies)], strict=True):
        write_file(content, name)
    assert read_ratings(tmp_path) == [(7, 1, 3), (8, 1, 5), (7, 2, 4)]
    probe_path = write_file("1:\n8\n", "probe.txt")
    assert read_ratings(tmp_path) == [(7, 1, 3), (7, 2, 4)]
    assert read_ratings(probe_path) == [(8, 1, 5)]
    assert read_table(write_file("2:\n7,1970-01-02\n", "qualifying.txt")).rows() == [
        (7, 2, datetime(1970, 1, 2).date())
    ]


def test_netflix_prize_titles(write_file):
    path = write_file("1,2003,Up\r\n2,NULL,Me, Myself, Irène\r\n".encode("latin-1"), "movie_titles.txt")
    assert read_table(path).to_dict(as_series=False) == {
        "item": [1, 2],
        "year": [2003, None],
        "title": ["Up", "Me, Myself, Irène"],
    }


def test_sparse_matrices(tmp_path):
    matrix = scipy.sparse.csr_array([[0, 2.5, 0], [4, 0, 1]])
    scipy.sparse.save_npz(tmp_path / "a.npz", matrix)
    scipy.io.mmwrite(tmp_path / "a.mtx", matrix)
    assert read_table(matrix).rows() == read_table(tmp_path / "a.npz").rows() == [(0, 1, 2.5), (1, 0, 4), (1, 2, 1)]
    assert read_table(tmp_path / "a.mtx").rows() == [(1, 2, 2.5), (2, 1, 4), (2, 3, 1)]
    assert read_table(matrix > 0).columns == ["user", "item"]
    assert read_table(matrix, as_features=True).row(0) == (0, [{"index": 1, "value": 2.5}])
    assert read_table({"label": "a", "features": matrix}).row(0) == ("a", [{"index": 1, "value": 2.5}])


def test_svmlight(write_file):
    table = read_table(write_file("# letor\n2 qid:7 1:0.5 2147483646:2 # a page\n0 qid:7\n"))
    assert table.rows() == [(2, 7, [{"index": 1, "value": 0.5}, {"index": 2**31 - 2, "value": 2}]), (0, 7, None)]
    assert read_table(write_file("3 9 4\n0,3 1:1\n 2:1\n1 8:1\n"))["labels"].to_list() == [[0, 3], None, [1]]
