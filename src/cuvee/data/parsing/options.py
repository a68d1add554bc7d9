"""Options for parsing values that have more than one reading."""

from collections.abc import Iterable
from dataclasses import fields, replace
from typing import Any, Literal, get_args

from cuvee.errors import SettingError
from cuvee.options import format_option, get_read_options
from cuvee.stored import stored
from cuvee.utils.validation import check_choice

type DateOrder = Literal["dmy", "mdy"]
type DecimalSeparator = Literal[".", ","]
type TimeUnit = Literal["s", "ms", "us", "ns", "days"]


@stored("cuvee.parse_options")
class ParseOptions:
    """How to parse ambiguous numbers and timestamps. An option that is None is inferred from the column."""

    date_order: DateOrder | None = None
    decimal: DecimalSeparator | None = None
    time_unit: TimeUnit | None = None
    time_format: str | None = None
    missing_values: tuple[str, ...] | None = None
    """The values that stand for a missing value, as strings. An empty tuple declares that there are none."""

    def __post_init__(self) -> None:
        for name, choices in (("date_order", DateOrder), ("decimal", DecimalSeparator), ("time_unit", TimeUnit)):
            if (value := getattr(self, name)) is not None:
                check_choice(name, value, get_args(choices.__value__))
        if self.time_format is not None and not (isinstance(self.time_format, str) and "%" in self.time_format):
            raise SettingError(
                f"{format_option('time_format')} must be a strftime format such as '%d/%m/%Y', "
                f"got {self.time_format!r}."
            )
        if self.missing_values is not None:
            object.__setattr__(self, "missing_values", _convert_to_strings(self.missing_values))

    def with_read_options(self) -> ParseOptions:
        """Return a copy in which the read options of the current call override these options."""
        read_options: dict[str, Any] = dict(get_read_options())
        overrides = {field.name: read_options.get(field.name) for field in fields(self)}
        overrides = {name: value for name, value in overrides.items() if value is not None}
        return replace(self, **overrides) if overrides else self


def _convert_to_strings(values: Any) -> tuple[str, ...]:
    """Return one value or several as a tuple of non-empty strings."""
    if isinstance(values, str) or not isinstance(values, Iterable):
        values = [values]
    return tuple(filter(None, (str(value).strip() for value in values)))
