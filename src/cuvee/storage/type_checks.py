"""Verification of a stored object's fields against its annotations, which `check()` and the kernels rely on."""

from annotationlib import Format, ForwardRef, call_evaluate_function
from functools import cache
from typing import (
    Any,
    Literal,
    TypeAliasType,
    Union,
    get_args,
    get_origin,
    get_protocol_members,
    get_type_hints,
    is_protocol,
)

import numpy as np

from cuvee import arrays
from cuvee.errors import ModelFileError
from cuvee.stored import STORED_TYPES

_SCALAR_TYPES: dict[Any, tuple[type, ...]] = {
    bool: (bool, np.bool_),
    int: (int, np.integer),
    float: (float, int, np.floating, np.integer),
}


def verify_fields(cls: type, values: dict[str, Any]) -> None:
    """Raise ModelFileError if one of `values` does not have the type that `cls` declares for it."""
    for name, value in values.items():
        hint = _get_hints(cls)[name]
        if not _matches_hint(value, hint):
            declared = getattr(hint, "__name__", hint) if get_origin(hint) is None else hint
            raise ModelFileError(f"{cls.__name__}.{name} is declared as {declared}, but is {describe_type(value)}")


def describe_type(value: object) -> str:
    """Return a phrase that names the type of `value`, and the dtype of an array."""
    if isinstance(value, np.ndarray):
        return f"an array of {value.dtype} ({type(value).__name__})"
    return f"of type {type(value).__module__}.{type(value).__qualname__}".replace("builtins.", "")


@cache
def _get_hints(cls: type) -> dict[str, Any]:
    return get_type_hints(cls, format=Format.FORWARDREF)


def _matches_hint(value: Any, hint: Any) -> bool:
    """Return whether `value` has the type `hint`. `Any` and type variables match every value."""
    if isinstance(hint, ForwardRef):  # The name is imported only for type checking.
        namespace = vars(arrays) | {cls.__name__: cls for cls in STORED_TYPES.values()}
        hint = hint.evaluate(locals=namespace, format=Format.FORWARDREF)
    origin, arguments = get_origin(hint) or hint, get_args(hint)
    if isinstance(origin, TypeAliasType):
        return _matches_hint(value, call_evaluate_function(origin.evaluate_value, Format.FORWARDREF))
    if origin is Union:
        return any(_matches_hint(value, member) for member in arguments)
    if origin is Literal:
        return isinstance(value, str | int | None) and value in arguments
    if origin is None:
        return value is None
    if origin is Any or not isinstance(origin, type):
        return True
    if is_protocol(origin):
        return type(value) in STORED_TYPES.values() and all(
            hasattr(value, name) for name in get_protocol_members(origin)
        )
    return isinstance(value, _SCALAR_TYPES.get(origin, origin)) and (
        not arguments or _elements_match_hint(value, origin, arguments)
    )


def _elements_match_hint(value: Any, origin: type, arguments: tuple[Any, ...]) -> bool:
    if origin is np.ndarray:
        # `dtype.str` unifies C's two 64-bit integer types, which NumPy distinguishes.
        sample = np.zeros((), value.dtype.str)[()]
        return all(_matches_hint(sample, element) for element in get_args(arguments[-1]))
    if origin is tuple and arguments[-1] is not ...:
        return len(value) == len(arguments) and all(map(_matches_hint, value, arguments, strict=True))
    if isinstance(value, tuple):
        return all(_matches_hint(element, arguments[0]) for element in value)
    if isinstance(value, dict):
        return all(
            _matches_hint(key, arguments[0]) and _matches_hint(element, arguments[-1]) for key, element in value.items()
        )
    return True
