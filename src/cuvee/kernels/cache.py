"""The disk cache of compiled kernels, and the only module that uses private parts of Numba's dispatcher.

Numba's own cache does not notice a change in a callee's file, ignores a read-only directory, and raises an error on a
truncated file. This one has no index: each file is named by a hash of everything that determines its machine code.
Any failure to load or save an entry, including a change in Numba's private API, only causes a compilation.
"""

import hashlib
import logging
import pickle
import re
import secrets
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core import compiler, runtime, serialize
from platformdirs import user_cache_path

_KERNEL_DIRECTORY = Path(__file__).parent
_KERNEL_IMPORT = re.compile(r"^from cuvee\.kernels\.(\w+)[\w.]* import", re.MULTILINE)
_CHECKSUM_SIZE = hashlib.sha256().digest_size
_logger = logging.getLogger(__name__)


def enable_cache(dispatcher: Any, function: Callable[..., Any]) -> None:
    """Make `dispatcher`, which compiles `function`, load and save its machine code on disk."""
    dispatcher._cache = _KernelCache(function)


def get_cache_directories() -> list[Path]:
    """Return the directories that are searched for kernels. A new kernel is saved in the first writable one."""
    if numba.config.CACHE_DIR:
        return [Path(numba.config.CACHE_DIR) / "cuvee"]
    return [_KERNEL_DIRECTORY / "__pycache__", user_cache_path("cuvee") / "kernels"]


class _KernelCache:
    """The cache of one kernel, with the interface that Numba's dispatcher calls."""

    cache_path = None

    def __init__(self, function: Callable[..., Any]) -> None:
        module_name = function.__module__.removeprefix("cuvee.kernels.")
        self._name = f"{module_name}.{function.__name__}"
        self._source_hash = _hash_source(module_name.partition(".")[0])

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        """Return the compiled kernel for `signature`, or None if no directory has a valid entry."""
        for directory in get_cache_directories():
            try:
                contents = (directory / self._get_file_name(signature, target_context.codegen())).read_bytes()
                checksum, payload = contents[:_CHECKSUM_SIZE], contents[_CHECKSUM_SIZE:]
                if checksum == hashlib.sha256(payload).digest():
                    # This replaces `target_context.refresh()`, which imports the whole compiler.
                    runtime.rtsys.initialize(target_context)
                    return compiler.CompileResult._rebuild(target_context, *pickle.loads(payload))
            except Exception as error:
                _logger.debug("Cannot load the kernel %s from %s: %r", self._name, directory, error)
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        """Save the compilation `result`, unless its code holds addresses that are valid only in this process."""
        for directory in get_cache_directories():
            try:
                if not result.library.has_dynamic_globals:
                    payload = serialize.dumps(result._reduce())
                    path = directory / self._get_file_name(signature, result.codegen)
                    _write_entry(path, hashlib.sha256(payload).digest() + payload)
                    self._remove_stale_entries(directory)
                return
            except Exception as error:
                _logger.debug("Cannot save the kernel %s in %s: %r", self._name, directory, error)

    def _get_file_name(self, signature: Any, code_generator: Any) -> str:
        versions = (sys.implementation.cache_tag, sys.abiflags if sys.platform != "win32" else "", numba.__version__)
        key = (tuple(map(str, signature)), code_generator.magic_tuple(), versions, numba.config.BOUNDSCHECK)
        return f"{self._name}-{self._source_hash}-{_hash_text(repr(key))}.nbc"

    def _remove_stale_entries(self, directory: Path) -> None:
        # A directory outside the package can be shared with installations of other versions.
        if directory.parent == _KERNEL_DIRECTORY:
            for path in directory.glob(f"{self._name}-*.nbc"):
                if self._source_hash not in path.name:
                    path.unlink(missing_ok=True)


def _write_entry(path: Path, contents: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_suffix(f".{secrets.token_hex(4)}.tmp")
    try:
        temporary_path.write_bytes(contents)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@cache
def _hash_source(module_name: str) -> str:
    """Return a hash of a kernel module or package and of the kernel modules that it imports."""
    path = _KERNEL_DIRECTORY / module_name
    source_paths = sorted(path.glob("*.py")) if path.is_dir() else [path.with_suffix(".py")]
    source = "".join(source_path.read_text(encoding="utf-8") for source_path in source_paths)
    imported_names = sorted(set(_KERNEL_IMPORT.findall(source)) - {module_name, "cache", "compile_events"})
    return _hash_text("".join([source, *map(_hash_source, imported_names)]))


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
