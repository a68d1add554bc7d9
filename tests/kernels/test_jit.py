"""The kernel decorator and its disk cache, in a temporary package."""

import importlib
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numba
import numpy as np
import pytest
from numba.core import event

import cuvee.kernels
from cuvee.kernels import cache
from cuvee.kernels.compile_events import defer_interrupts

KERNEL_DIRECTORY = Path(cuvee.kernels.__file__).parent
CALLEE = "from cuvee.kernels.jit import inline\n@inline\ndef get_constant(): return {}\n"
CALLER = """
import numpy as np
from cuvee.kernels.callee import get_constant
from cuvee.kernels.jit import kernel
@kernel
def add_constant(value): return value + get_constant()
@kernel
def allocate_array(): return np.zeros(3)
"""


@pytest.fixture
def directory(tmp_path, monkeypatch):
    """Return a directory that extends `cuvee.kernels` by two modules, one of which calls the other."""
    shutil.copy(KERNEL_DIRECTORY / "jit.py", tmp_path)
    (tmp_path / "callee.py").write_text(CALLEE.format(1))
    (tmp_path / "caller.py").write_text(CALLER)
    monkeypatch.setattr(cuvee.kernels, "__path__", [*cuvee.kernels.__path__, str(tmp_path)])
    monkeypatch.setattr(cache, "_KERNEL_DIRECTORY", tmp_path)
    monkeypatch.setattr(cache, "user_cache_path", lambda _: tmp_path / "user")
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield tmp_path
    unload_modules()


@pytest.fixture
def default_sigint_handler():
    # A process that a shell starts in the background ignores SIGINT.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


def unload_modules():
    cache._hash_source.cache_clear()
    for name in ("callee", "caller"):
        sys.modules.pop(f"cuvee.kernels.{name}", None)


def import_caller():
    unload_modules()
    return importlib.import_module("cuvee.kernels.caller")


def get_result_and_hit_count(value=10):
    add_constant = import_caller().add_constant
    return add_constant(value), len(add_constant.stats.cache_hits)


def test_cache_is_used_until_a_callee_changes(directory):
    assert [get_result_and_hit_count() for _ in range(2)] == [(11, 0), (11, 1)]
    assert get_result_and_hit_count(0.5) == (1.5, 0)
    (directory / "callee.py").write_text(CALLEE.format(2))
    assert [get_result_and_hit_count() for _ in range(2)] == [(12, 0), (12, 1)]
    assert len(list(directory.rglob("*.nbc"))) == 1


def test_another_process_uses_the_cache():
    script = """
import numpy as np
from cuvee.kernels.random import fill_normal
fill_normal(1, np.zeros(2, np.float32))
print(len(fill_normal.stats.cache_hits))
"""
    from cuvee.kernels.random import fill_normal

    fill_normal(1, np.zeros(2, np.float32))
    assert subprocess.check_output([sys.executable, "-c", script]).strip() == b"1"


@pytest.mark.parametrize("size", [0, 100])
def test_truncated_entry_is_recompiled_and_replaced(directory, size):
    get_result_and_hit_count()
    (entry,) = directory.rglob("*.nbc")
    os.truncate(entry, size)
    assert [get_result_and_hit_count() for _ in range(2)] == [(11, 0), (11, 1)]


def test_read_only_cache_is_used_and_new_kernels_go_to_the_user_directory(directory, monkeypatch):
    get_result_and_hit_count()
    write_entry = cache._write_entry

    def write_outside_package(path, contents):
        if path.parent.name == "__pycache__":
            raise PermissionError
        write_entry(path, contents)

    monkeypatch.setattr(cache, "_write_entry", write_outside_package)
    assert get_result_and_hit_count() == (11, 1)
    assert [get_result_and_hit_count(0.5) for _ in range(2)] == [(1.5, 0), (1.5, 1)]
    assert len(list((directory / "user").rglob("*.nbc"))) == 1


def test_kernels_run_if_no_directory_is_writable(directory):
    for name in ("__pycache__", "user"):
        (directory / name).touch()  # Unlike permissions, a file at the directory's path also stops root.
    assert [get_result_and_hit_count() for _ in range(2)] == [(11, 0), (11, 0)]


def test_kernel_cannot_allocate(directory):
    with pytest.raises(numba.TypingError, match="zeros"):
        import_caller().allocate_array()


def test_interrupt_in_a_callback_that_discards_exceptions_stops_compilation(directory, default_sigint_handler):
    class Finalizer:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    class Interrupter(event.RecordingListener):
        def on_end(self, _):
            Finalizer()

    add_constant = import_caller().add_constant
    with event.install_listener("numba:run_pass", Interrupter()), pytest.raises(KeyboardInterrupt):
        add_constant(10)
    assert not add_constant.signatures
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert add_constant(10) == 11


def test_interrupt_after_the_last_pass_is_raised_at_the_end(default_sigint_handler):
    completed_steps = []
    with pytest.raises(KeyboardInterrupt), defer_interrupts():
        signal.raise_signal(signal.SIGINT)
        completed_steps.append("callback")
    assert completed_steps == ["callback"]


def test_kernel_modules_use_only_the_import_form_that_the_cache_follows():
    sources = {path.name: path.read_text("utf-8") for path in KERNEL_DIRECTORY.rglob("*.py")}
    other_import = re.compile(r"^(from cuvee\.kernels import|import cuvee|from \.)", re.MULTILINE)
    assert sources and not [name for name, source in sources.items() if other_import.search(source)]
