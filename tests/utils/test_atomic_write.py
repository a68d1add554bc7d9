import errno
import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from cuvee.errors import CuveeError
from cuvee.utils.atomic_write import check_output, write_atomically


@pytest.fixture
def existing_path(tmp_path):
    path = tmp_path / "out.csv"
    path.write_text("old")
    return path


def write_output(path, text="new"):
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text)


def test_file_is_replaced_only_after_the_block(existing_path):
    with write_atomically(existing_path) as temporary_path:
        temporary_path.write_text("new")
        assert (temporary_path.suffix, existing_path.read_text()) == (".csv", "old")
    assert existing_path.read_text() == "new"
    assert list(existing_path.parent.iterdir()) == [existing_path]


@pytest.mark.parametrize(
    ("failure", "error_type", "message"),
    [
        (KeyboardInterrupt("stop"), KeyboardInterrupt, "stop"),
        (KeyError("key"), KeyError, "key"),
        (OSError(errno.ENOSPC, "Full"), CuveeError, "Cannot write .*: Full"),
    ],
)
def test_failure_keeps_the_existing_file_and_removes_the_temporary_file(existing_path, failure, error_type, message):
    with pytest.raises(error_type, match=message), write_atomically(existing_path) as temporary_path:
        temporary_path.write_text("ne")
        raise failure
    assert existing_path.read_text() == "old"
    assert list(existing_path.parent.iterdir()) == [existing_path]


def test_permissions_are_preserved_and_the_temporary_file_is_private(existing_path, tmp_path):
    default_mode = existing_path.stat().st_mode
    existing_path.chmod(0o640)
    with write_atomically(existing_path) as temporary_path:
        assert stat.S_IMODE(temporary_path.stat().st_mode) == 0o600
    assert stat.S_IMODE(existing_path.stat().st_mode) == 0o640
    write_output(tmp_path / "fresh")
    assert (tmp_path / "fresh").stat().st_mode == default_mode


def test_symlink_is_followed(existing_path, tmp_path):
    link = tmp_path / "link"
    link.symlink_to(existing_path)
    write_output(link)
    assert link.is_symlink() and existing_path.read_text() == "new"


def test_named_pipe_is_written_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor() as pool:
        reader = pool.submit(pipe.read_text)
        write_output(pipe)
    assert reader.result() == "new" and pipe.is_fifo()


def test_redirected_standard_output_is_appended_to(existing_path):
    script = (
        "from cuvee.utils.atomic_write import *\nwith write_atomically('/dev/stdout') as path: path.write_text('new')"
    )
    with existing_path.open("a") as output:
        subprocess.run([sys.executable, "-c", script], stdout=output, check=True)
    assert existing_path.read_text() == "oldnew"


def test_input_is_rejected_as_output_under_any_name(existing_path, tmp_path):
    (tmp_path / "soft").symlink_to(existing_path)
    (tmp_path / "hard").hardlink_to(existing_path)
    for name in ("out.csv", "soft", "hard", f"../{tmp_path.name}/out.csv"):
        with pytest.raises(CuveeError, match="also an input"):
            check_output(tmp_path / name, [None, [str(existing_path)]])
    check_output(tmp_path / "other.csv", [existing_path, None, "-", object()])


def test_invalid_outputs_are_rejected(tmp_path):
    for output, message in {
        tmp_path: "is a directory",
        f"{tmp_path}/new/": "is a directory",
        tmp_path / "no" / "out": "does not exist",
        tmp_path / "out": "inside the input directory",
    }.items():
        with pytest.raises(CuveeError, match=message):
            check_output(output, [tmp_path])


@pytest.mark.parametrize("is_directory_writable", [True, False])
def test_bind_mounted_file_is_written_in_place(existing_path, monkeypatch, is_directory_writable):
    def rename_onto_mount_point(*_):
        raise OSError(errno.EBUSY, "Device or resource busy")

    monkeypatch.setattr(Path, "replace", rename_onto_mount_point)
    monkeypatch.setattr(os, "access", lambda path, _: is_directory_writable or path != existing_path.parent)
    inode = existing_path.stat().st_ino
    write_output(existing_path, "x")
    assert (existing_path.read_text(), existing_path.stat().st_ino) == ("x", inode)
    assert list(existing_path.parent.iterdir()) == [existing_path]
