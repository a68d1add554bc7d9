import hashlib
import threading
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from cuvee.data.schema import load
from cuvee.datasets import _movielens
from cuvee.errors import CuveeError, SettingError

# Synthetic rows in the layout of MovieLens 100K.
FILES = {
    "README": "Terms",
    "u.data": "1\t1\t3\t881250949\n2\t2\t5\t891717742\n",
    "u.item": "1|Café, Le (1995)|01-Jan-1995||http://a/?x|0|1\n2|Le Pont (1997)|14-Feb-1997||http://a/?y|1|0\n",
    "u.user": "1|24|M|cook|85711\n2|53|F|cook|04043\n3|23|M|writer|T8H1N\n",
}


@pytest.fixture
def archive(tmp_path, monkeypatch):
    with zipfile.ZipFile(path := tmp_path / "ml-100k.zip", "w") as zip_file:
        for name, text in FILES.items():
            zip_file.writestr(f"ml-100k/{name}", text.encode("latin-1"))
    checksum = hashlib.sha256(path.read_bytes()).hexdigest()
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(_movielens, "_BASE_URL", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setitem(_movielens._RELEASES, "100k", _movielens._RELEASES["100k"]._replace(checksum=checksum))
        yield path
        server.shutdown()


def test_release_is_downloaded_once_and_its_terms_are_logged(archive, tmp_path, capsys):
    files = _movielens.movielens(cache_directory=tmp_path / "cache")
    assert "commercial" in capsys.readouterr().err
    archive.unlink()
    assert _movielens.movielens("ml-100k", cache_directory=tmp_path / "cache") == files
    schema, data = load(files.ratings, users=files.users, items=files.items)
    assert data.target.tolist() == [3, 5]
    assert [column_encoder.kind for column_encoder in schema.encoders[0].column_encoders] == [
        "numeric",
        "categorical",
        "categorical",
    ]
    assert [column_encoder.kind for column_encoder in schema.encoders[1].column_encoders] == [
        "year",
        "date",
        "numeric",
        "numeric",
    ]


def test_altered_or_missing_download_raises(archive, tmp_path):
    archive.write_bytes(archive.read_bytes()[:-1])
    with pytest.raises(CuveeError, match="does not match"):
        _movielens.movielens(cache_directory=tmp_path / "cache")
    assert not list((tmp_path / "cache").iterdir())
    archive.unlink()
    with pytest.raises(CuveeError, match="404"):
        _movielens.movielens(cache_directory=tmp_path / "cache")
    with pytest.raises(SettingError, match="size must be one of"):
        _movielens.movielens("5m")
