"""The request body of each route, generated from the model method's signature and `cuvee.options.OPTIONS`.

The library reads a string or a list of strings as paths, so neither is ever passed to it as a table.
"""

import inspect
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, create_model

from cuvee.options import Option, get_option

SERVED_METHODS = ("predict", "recommend", "recommend_users", "similar", "explain", "top_labels", "predict_label_sets")
"""A model has a route for each of these that it defines."""

MAX_QUERIES = 1000
MAX_ROWS = {"history": 10_000, "recent": 10_000, "allow": 100_000, "deny": 100_000}
"""The maximum length of each table that may be longer than `MAX_QUERIES`."""
MAX_INTEGER = 1000
"""The maximum of an integer option that has none in the library, such as `k`."""
MAX_ID_LENGTH = 1024
MAX_COLUMNS = 2000
MAX_CELLS = 500_000
"""The maximum of rows × distinct keys. Rows with different keys make a table far larger than the request."""

_LOCAL_OPTIONS = {"output", "client", "threads", "quiet", "encoding", "delimiter", "has_header", "layout"}
"""The options that concern the server's files and resources, which a client must not set."""
_ID_PARAMETERS = ("users", "items", "ids")
"""As a method's first parameter, these accept IDs as well as rows."""

type ShortString = Annotated[str, Field(max_length=MAX_ID_LENGTH)]
type Integer = Annotated[int, Field(ge=-(2**63), lt=2**64)]
type Id = Integer | ShortString
type Scalar = Id | float | bool | None
type Cell = Integer | str | float | bool | None
type Row = dict[ShortString, Cell | list[Cell]]
type MappingValue = Scalar | list[Scalar] | dict[ShortString, Scalar]


class RequestBody(BaseModel):
    """The base class of the generated request bodies."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)


@cache
def get_body_classes(model_class: type) -> dict[str, type[RequestBody]]:
    """Return the request body class of each served method of `model_class`. Its first field holds the queries."""
    return {
        name: _create_body_class(getattr(model_class, name)) for name in SERVED_METHODS if hasattr(model_class, name)
    }


def _create_body_class(method: Any) -> type[RequestBody]:
    _, queries, *parameters = inspect.signature(method).parameters.values()
    query_option = get_option(method.__name__, queries.name)
    query_type = _create_table_type(queries.name, accepts_ids=queries.name in _ID_PARAMETERS, min_length=1)
    fields = {queries.name: _create_field(queries, query_type, query_option)}
    for parameter in parameters:
        option = get_option(method.__name__, parameter.name)
        if option and parameter.name not in _LOCAL_OPTIONS:
            fields[parameter.name] = _create_field(parameter, _create_option_type(parameter.name, option), option)
    summary = (inspect.getdoc(method) or "").partition("\n\n")[0]
    return create_model(f"{method.__name__}_request", __base__=RequestBody, __doc__=summary, **fields)


def _create_field(parameter: inspect.Parameter, field_type: Any, option: Option | None) -> Any:
    default = ... if parameter.default is parameter.empty else parameter.default
    description = option.description if option else None
    return field_type | None if default is None else field_type, Field(default, description=description)


def _create_option_type(name: str, option: Option) -> Any:
    if option.choices:
        return Literal[option.choices]
    match option.kind:
        case "integer":
            return Annotated[int, Field(ge=option.minimum, le=option.maximum or MAX_INTEGER)]
        case "number":
            return Annotated[float, Field(gt=option.minimum, lt=option.maximum)]
        case "boolean":
            return bool
        case "table":
            return _create_table_type(name, accepts_ids=option.is_repeatable)
        case "mapping":
            return Annotated[dict[ShortString, MappingValue], Field(max_length=MAX_COLUMNS)]
        case "string":
            # A name must be a string. A value or a time is one on the command line, and may be a number here.
            element_type: Any = ShortString if option.metavar in ("COLUMN", "NAME", "FORMAT") else Id | float
            list_type = Annotated[list[element_type], Field(max_length=MAX_COLUMNS, fail_fast=True)]
            return list_type if option.is_repeatable else element_type


def _create_table_type(name: str, accepts_ids: bool, min_length: int = 0) -> Any:
    row_type: Any = Id | Row if accepts_ids else Row
    length = Field(min_length=min_length, max_length=MAX_ROWS.get(name, MAX_QUERIES), fail_fast=True)
    return Annotated[list[row_type], length, AfterValidator(_check_table_shape)]


def _check_table_shape(rows: list[Any]) -> list[Any]:
    dicts = [row for row in rows if isinstance(row, dict)]
    if dicts and len(dicts) < len(rows):
        raise ValueError("a table must hold either IDs or rows, not both")
    column_count = len(set().union(*dicts))
    if column_count > MAX_COLUMNS or column_count * len(rows) > MAX_CELLS:
        raise ValueError(f"a table must have at most {MAX_COLUMNS:,} columns and {MAX_CELLS:,} cells")
    return rows
