"""The check for the libraries of an optional extra."""

from importlib.util import find_spec

from cuvee.errors import CuveeError


def require_extra(extra: str, *modules: str) -> None:
    """Raise CuveeError, with the command that installs `extra`, if one of the top-level `modules` is missing."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise CuveeError(
            f"This feature needs {' and '.join(missing)}, from the {extra} extra. "
            f'In cuvee\'s source directory, run: pip install ".[{extra}]"'
        )
