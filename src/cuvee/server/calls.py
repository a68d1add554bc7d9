"""A validated request as a call of a model's method, with limits on the size of its result."""

import json
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import polars as pl

from cuvee.data.io import Table, open_table
from cuvee.data.io.dataframes import as_series
from cuvee.errors import CuveeError
from cuvee.models.base import use_polars_results
from cuvee.models.recommender.model import Model
from cuvee.options import get_option
from cuvee.server.model_reloader import ServedModel
from cuvee.server.schemas import MAX_QUERIES, RequestBody
from cuvee.utils.progress import quietly

MAX_RESULT_ROWS = 100_000
MAX_RESPONSE_BYTES = 2**26
_EXPLANATION_ROW_COUNT = 20
"""A generous estimate of the rows that `explain` gives for one query, apart from those of `because`."""
_EVENT_TABLES = ("history", "recent")
"""The tables that supply the users of `recommend` if `users` is omitted."""


class RequestError(Exception):
    """A request that the model or a limit rejects, and the field that causes it."""

    def __init__(self, field_name: str, message: str) -> None:
        super().__init__(message)
        self.field_name = field_name


@dataclass(frozen=True)
class MethodCall:
    """One call of the method `method_name` of a served model."""

    served: ServedModel
    method_name: str
    body: RequestBody
    body_size: int

    @cached_property
    def query_field(self) -> str:
        """The name of the method's first parameter."""
        return next(iter(type(self.body).model_fields))

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """The JSON values of the fields that the request sets. The method supplies the other defaults."""
        names = self.body.model_fields_set
        return {name: value for name, value in vars(self.body).items() if name in names}

    def execute(self) -> pl.DataFrame:
        """Return the method's result, or raise RequestError."""
        try:
            return self.invoke_method(self.arguments)
        except CuveeError as error:
            raise RequestError(self._find_invalid_field(error), str(error)) from None

    def invoke_method(self, arguments: dict[str, Any]) -> pl.DataFrame:
        """Return the method's result for the JSON values `arguments`. The library's errors are not converted."""
        with quietly(), use_polars_results():
            converted = {name: self._convert_argument(name, value) for name, value in arguments.items()}
            self._check_expected_size(converted)
            table: pl.DataFrame = getattr(self.served.model, self.method_name)(**converted, threads=1)
        # JSON repeats the column names in each row.
        self._check_response_size(table.estimated_size() + table.height * sum(map(len, table.columns)))
        return table

    def _convert_argument(self, name: str, value: Any) -> Any:
        option = get_option(self.method_name, name)
        if not value or not (name == self.query_field or (option and option.kind == "table")):
            return value
        # The library's error messages use the table's name.
        return replace(open_table(value), name=name) if isinstance(value[0], dict) else as_series(name, value)

    def _check_expected_size(self, arguments: dict[str, Any]) -> None:
        """Reject a request whose result would be too large, before it takes any memory."""
        query_count = self._count_queries(arguments)
        rows_per_query = getattr(self.body, "k", None) or 1
        if query_count * rows_per_query > MAX_RESULT_ROWS:
            message = f"{query_count:,} lists with k={rows_per_query:,} exceed the limit of {MAX_RESULT_ROWS:,} rows."
            raise RequestError("k", message)
        if self.method_name == "explain":
            rows_per_query = _EXPLANATION_ROW_COUNT
        copy_count = rows_per_query * (1 + getattr(self.body, "because", 0))
        # A result row can repeat a row of each table in the request.
        if copy_count > 1 and query_count * copy_count * self.body_size > MAX_RESPONSE_BYTES:
            tables = [value for value in self.arguments.values() if isinstance(value, list) and value]
            widest_row = sum(max(len(json.dumps(row)) for row in rows) for rows in tables)
            self._check_response_size(query_count * copy_count * widest_row)

    def _count_queries(self, arguments: dict[str, Any]) -> int:
        if (queries := getattr(self.body, self.query_field)) is not None:
            return len(queries)
        # Without any of these, the library would return a list for every ID in the model.
        event_tables = [name for name in _EVENT_TABLES if arguments.get(name) is not None]
        if not (self.method_name == "recommend" and event_tables and self.served.recommenders):
            raise RequestError(self.query_field, f"{self.query_field} is required.")
        return sum(_count_users(name, arguments[name], self.served.recommenders[0]) for name in event_tables)

    def _check_response_size(self, byte_count: float) -> None:
        if byte_count > MAX_RESPONSE_BYTES:
            message = f"The response could exceed {MAX_RESPONSE_BYTES:,} bytes. Send several smaller requests."
            raise RequestError(self.query_field, message)

    def _find_invalid_field(self, error: CuveeError) -> str:
        """Return the first field whose removal removes or changes `error`, or else the field of the queries."""
        arguments = self.arguments
        query_field = next(name for name in (self.query_field, *_EVENT_TABLES) if arguments.get(name) is not None)
        for name in arguments:
            if name == query_field:
                continue
            try:
                self.invoke_method({key: value for key, value in arguments.items() if key != name})
            except (CuveeError, RequestError) as other_error:
                if str(other_error) == str(error):
                    continue
            return name
        return query_field


def _count_users(name: str, events: Any, model: Model) -> int:
    column = model.schema.roles.match_table(events).user if isinstance(events, Table) else None
    user_count = events[column].n_unique() if column else 1
    if user_count > MAX_QUERIES:
        raise RequestError(name, f"{name} must have at most {MAX_QUERIES:,} users, got {user_count:,}.")
    return user_count
