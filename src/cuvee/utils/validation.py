"""Validation of option values. Each function raises SettingError with the option's name and the value."""

from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

from cuvee.errors import SettingError
from cuvee.options import Option, format_option


def check_integer(name: str, value: Any, minimum: float | None = 1, maximum: float | None = None) -> int:
    """Return `value` as an int if it is an integer from `minimum` to `maximum` inclusive. NumPy integers count."""
    is_integer = isinstance(value, Integral) and not isinstance(value, bool)
    if is_integer and (minimum is None or value >= minimum) and (maximum is None or value <= maximum):
        return int(value)
    bounds = f"of at least {minimum:,}" if maximum is None else f"from {minimum:,} to {maximum:,}"
    raise SettingError(f"{format_option(name)} must be an integer {bounds}, got {value!r}.")


def check_range(
    name: str, value: Any, minimum: float = 0, maximum: float = float("inf"), *, is_inclusive: bool = False
) -> float:
    """Return `value` as a float if it is finite and between the bounds, which count only if `is_inclusive`."""
    if isinstance(value, Real) and abs(number := float(value)) < float("inf"):  # noqa: SIM102
        if minimum < number < maximum or (is_inclusive and number in (minimum, maximum)):
            return number
    lower, upper = ("at least", "at most") if is_inclusive else ("greater than", "less than")
    bounds = f"{lower} {minimum:g}" + (f" and {upper} {maximum:g}" if maximum < float("inf") else "")
    raise SettingError(f"{format_option(name)} must be a number {bounds}, got {value!r}.")


def check_choice[Value](name: str, value: Value, choices: Collection[Any]) -> Value:
    """Return `value` if it is one of `choices`."""
    if not any(type(choice) is type(value) and choice == value for choice in choices):
        raise SettingError(f"{format_option(name)} must be one of {', '.join(map(repr, choices))}, got {value!r}.")
    return value


def check_option(name: str, value: Any, option: Option) -> Any:
    """Return `value` in its canonical type if it satisfies the choices or bounds of `option`."""
    if option.choices:
        return check_choice(name, str(value) if isinstance(value, str) else value, option.choices)
    if option.kind == "integer":
        return check_integer(name, value, option.minimum, option.maximum)
    if option.kind == "number":
        return check_range(name, value, option.minimum or 0, option.maximum or float("inf"))
    return value
