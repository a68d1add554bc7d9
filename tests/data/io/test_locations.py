import gzip
import threading
from datetime import datetime
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import polars as pl
import pytest

from cuvee.data.io import open_table, read_table
from cuvee.data.parsing.options import ParseOptions
from cuvee.data.parsing.timestamps import parse_timestamps
from cuvee.errors import DataError

HEADER = "user,item\n"


def test_markers_manifests_and_empty_parts_are_skipped(write_file, tmp_path):
    contents = [b"", gzip.compress(b""), HEADER, HEADER + "1,a\n", HEADER + "2,b\n"]
    for index, content in enumerate(contents):
        write_file(content, f"part-{index}.csv")
    for name in ("_SUCCESS", ".part-0.csv.crc", "manifest", "export.manifest.json"):
        write_file('{"entries": []}', name)
    assert read_table(tmp_path).rows() == [(1, "a"), (2, "b")]


@pytest.mark.parametrize("header", ["", HEADER])
def test_parts_without_a_header(header, write_file, tmp_path):
    write_file(header + "ann,Alien\nbob,Heat\n", "0000_part_00")
    write_file("cat,Up\n", "0001_part_00")
    table = open_table(tmp_path)
    assert table.frame.rows() == [("ann", "Alien"), ("bob", "Heat"), ("cat", "Up")]
    assert table.has_header == bool(header)


def test_json_parts_with_different_keys(write_file, tmp_path):
    write_file('{"user": 1, "item": 2}\n', "part-0.json")
    write_file('{"item": 4, "user": 3, "rating": 5}\n', "part-1.json")
    assert read_table(tmp_path).rows() == [(1, 2, None), (3, 4, 5)]


def test_parquet_parts_with_different_schemas(write_file, tmp_path):
    time = datetime(2024, 1, 31)
    write_file(pl.DataFrame([[1], [time]], {"user": pl.Int16, "time": pl.Datetime("ns")}), "part.0.parquet")
    write_file(pl.DataFrame({"user": [2**40], "time": [time], "rating": [4.0]}), "part.1.parquet")
    assert read_table(tmp_path).rows() == [(1, time, None), (2**40, time, 4.0)]


def test_columns_without_a_common_type_keep_their_values(write_file, tmp_path):
    time = pl.Series([datetime(1970, 1, 2)])
    user = pl.Series([2**63 + 1], dtype=pl.UInt64)
    write_file(pl.DataFrame({"user": user, "time": time, "extra": ["a"]}), "part.0.parquet")
    paris_time = time.dt.replace_time_zone("Europe/Paris")
    write_file(pl.DataFrame({"user": [-1], "time": paris_time, "extra": [[1]]}), "part.1.parquet")
    table = read_table(tmp_path)
    assert table["user"].to_list() == [str(2**63 + 1), "-1"]
    assert parse_timestamps(table["time"], ParseOptions())[0].tolist() == [86400, 82800]


def test_dask_index_is_read_as_an_exported_index(write_file):
    path = write_file(pl.DataFrame({"user": [1], "__null_dask_index__": [0]}))
    assert read_table(path).columns == ["user", "Unnamed: 0"]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_only_partition_directories_below_the_named_one_are_columns(suffix, write_file, tmp_path):
    for user, value in enumerate(["007", "7", "__HIVE_DEFAULT_PARTITION__", "a%2Fb"]):
        part = pl.DataFrame({"user": [user], "rating": [5]})
        write_file(part.write_csv() if suffix == "csv" else part, f"rating=1/item={value}/part-0.{suffix}")
    expected = [(0, 5, "007"), (1, 5, "7"), (2, 5, None), (3, 5, "a/b")]
    assert read_table(tmp_path / "rating=1").rows() == read_table(f"{tmp_path}/rating=1/*/*").rows() == expected


def test_list_of_paths_and_glob_pattern(write_file, tmp_path):
    paths = [write_file(HEADER + "1,a\n", "may.csv"), write_file(HEADER + "2,b\n", "june.csv")]
    assert read_table(paths).rows() == read_table(list(map(str, paths))).rows() == [(1, "a"), (2, "b")]
    assert read_table(tmp_path / "*.csv").rows() == [(2, "b"), (1, "a")]
    assert read_table(["no such file.csv", "x" * 5000]).height == 2


def test_unrelated_and_missing_files_are_rejected(write_file, tmp_path):
    paths = [write_file("user,item,rating\n1,2,3\n", "train.csv"), write_file("user,item,stars\n1,2,3\n", "test.csv")]
    with pytest.raises(DataError, match="not numbered parts"):
        read_table(tmp_path)
    with pytest.raises(DataError, match="has other columns"):
        read_table(paths)
    with pytest.raises(DataError, match="No file matches"):
        read_table(tmp_path / "*.parquet")
    with pytest.raises(DataError, match="No such file"):
        read_table(tmp_path / "absent.csv")


def test_delta_table_has_only_its_current_rows(ratings, tmp_path):
    ratings.write_delta(tmp_path)
    ratings[:2].write_delta(tmp_path, mode="overwrite")
    assert read_table(tmp_path).equals(ratings[:2])
    with pytest.raises(DataError, match="Delta Lake table"):
        read_table(tmp_path / "*.parquet")


def test_iceberg_table_is_rejected(ratings, write_file, tmp_path):
    write_file(ratings, "data/00000.parquet")
    write_file("{}", "metadata/v1.metadata.json")
    with pytest.raises(DataError, match="Iceberg or Hudi table"):
        read_table(tmp_path)


@pytest.fixture
def server_url(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_urls(ratings, write_file, server_url):
    path = write_file(ratings, "a.parquet")
    write_file(gzip.compress(ratings.write_csv(separator=";").encode()), "a.csv.gz")
    assert read_table(path.as_uri()).equals(ratings)
    assert read_table(f"{server_url}/a.parquet").equals(ratings)
    table = open_table(f"{server_url}/a.csv.gz?signature=secret")
    assert table.frame.equals(ratings)
    assert table.name == f"{server_url}/a.csv.gz"
    with pytest.raises(DataError, match="404"):
        read_table(f"{server_url}/absent.csv")
