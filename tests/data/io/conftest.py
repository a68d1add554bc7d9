import polars as pl
import pytest

from cuvee.data.io import csv, files


@pytest.fixture
def ratings():
    """A small table whose IDs break careless readers."""
    return pl.DataFrame(
        {"user": [1, 1, 2, 2, 3], "item": ["Amélie", "007", "NA", "7", "Amélie"], "rating": [4.5, 3, 0.5, 5, 2]}
    )


@pytest.fixture
def write_file(tmp_path):
    """A function that writes a string, bytes or a Polars table (as Parquet) below `tmp_path` and returns the path."""

    def write_content(content, name="table.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, pl.DataFrame):
            content.write_parquet(path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_content


@pytest.fixture(params=["python", "polars"])
def csv_parser(request, monkeypatch):
    """Run a test once with the parser for small files and once with the parser for large files."""
    if request.param == "polars":
        monkeypatch.setattr(csv, "LARGE_FILE_BYTES", 0)
        monkeypatch.setattr(files, "LARGE_FILE_BYTES", 0)
        monkeypatch.setattr(csv, "HEAD_ROW_COUNT", 20)
