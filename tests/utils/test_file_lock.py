import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from cuvee.utils import file_lock
from cuvee.utils.atomic_write import write_atomically
from cuvee.utils.file_lock import lock_file

TIMEOUT = 20


def append_line(path, line):
    with lock_file(path):
        contents = path.read_text()
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(contents + line)


def test_second_writer_waits_for_the_first_even_through_a_symlink(tmp_path, monkeypatch):
    path, link = tmp_path / "model", tmp_path / "link"
    path.touch()
    link.symlink_to(path)
    is_waiting = threading.Event()
    monkeypatch.setattr(file_lock, "log_info", lambda _: is_waiting.set())
    with ThreadPoolExecutor() as pool:
        with lock_file(path):
            second_writer = pool.submit(append_line, link, "second\n")
            assert is_waiting.wait(TIMEOUT)
            with write_atomically(path) as temporary_path:
                temporary_path.write_text("first\n")
        second_writer.result(TIMEOUT)
    assert path.read_text() == "first\nsecond\n"


def test_lock_is_released_after_an_exception(tmp_path, capsys):
    with pytest.raises(KeyError, match="failure"), lock_file(tmp_path / "model"):
        raise KeyError("failure")
    with lock_file(tmp_path / "model"):
        assert "Waiting" not in capsys.readouterr().err
