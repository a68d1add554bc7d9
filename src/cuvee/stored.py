"""The registry of types that a model file may hold, and the function that their checks call."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import dataclass_transform

from cuvee.errors import ModelFileError, SettingError

BUILT_IN_PREFIX = "cuvee."
STORED_TYPES: dict[str, type] = {}


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(field,))
def stored[T](name: str) -> Callable[[type[T]], type[T]]:
    """Make a class a frozen, keyword-only dataclass that a model file can hold.

    Its fields may hold None, booleans, numbers, strings, NumPy arrays, other stored types, and tuples and
    string-keyed dicts of these. If it has a method `check()`, saving and loading call it. Kernels do not check
    bounds, so that method must `require` every invariant that they assume.

    Parameters
    ----------
    name : str
        The tag that identifies the class in a model file.

    Returns
    -------
    callable
        The class decorator.

    Raises
    ------
    SettingError
        If `name` is registered for another class, or starts with the reserved prefix "cuvee.".
    """

    def register_class(cls: type[T]) -> type[T]:
        if name.startswith(BUILT_IN_PREFIX) and not cls.__module__.startswith(BUILT_IN_PREFIX):
            raise SettingError(f"name must not start with {BUILT_IN_PREFIX!r}, which is reserved, got {name!r}.")
        # A notebook cell or a reloaded module defines the same class again.
        if (existing := STORED_TYPES.get(name)) and _get_full_name(existing) != _get_full_name(cls):
            raise SettingError(f"name={name!r} is already registered for {_get_full_name(existing)}.")
        STORED_TYPES[name] = dataclass(frozen=True, kw_only=True, eq=False)(cls)
        return cls

    return register_class


def _get_full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def replace_keeping[T](instance: T, cached_name: str, **changes: object) -> T:
    """Return `replace(instance, **changes)`, with the cached property `cached_name` carried over."""
    result: T = replace(instance, **changes)  # type: ignore[type-var]
    vars(result)[cached_name] = getattr(instance, cached_name)
    return result


def require(condition: object, what: str) -> None:
    """Raise ModelFileError unless `condition` is true. The `check()` method of a stored class calls this.

    Parameters
    ----------
    condition : object
        Whether an invariant holds.
    what : str
        The invariant, or the fields that it concerns, for the error message.
    """
    if not condition:
        raise ModelFileError(f"a consistency check failed: {what.removesuffix('.')}")


storable = stored
"""The name under which users mark their own predictors."""
