"""Predict ratings, clicks and top-N lists from a table."""

import ast
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cuvee.version import __version__ as __version__

if TYPE_CHECKING:
    from cuvee.api import *  # noqa: F403
else:
    # NumPy, Polars and Numba are imported on first use, so that `cuvee --help` does not wait for them.

    def __getattr__(name: str) -> Any:
        if name == "__all__":
            return __dir__()
        if name in __dir__():
            return getattr(import_module("cuvee.api"), name)
        if name.isidentifier() and not name.startswith("_") and find_spec(f"cuvee.{name}"):
            return import_module(f"cuvee.{name}")
        raise AttributeError(f"module 'cuvee' has no attribute {name!r}")

    @cache
    def __dir__() -> list[str]:
        """Return the names in `cuvee.api`. It is not imported, since the caller may be one of its modules."""
        statements = ast.parse(Path(__file__).with_name("api.py").read_bytes()).body
        return [alias.name for node in statements if isinstance(node, ast.ImportFrom) for alias in node.names]
