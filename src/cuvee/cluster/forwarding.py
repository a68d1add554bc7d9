"""The methods of a partitioned model take their parameters from `Model`, and send their values to the workers."""

import inspect
from collections.abc import Callable, Iterator
from functools import wraps
from pathlib import Path
from typing import Any

from cuvee.cluster.shuffle import read_into_memory
from cuvee.data.id_arguments import is_empty_file, is_file_list, is_table
from cuvee.models.base import model_method
from cuvee.models.recommender.model import Model
from cuvee.options import get_option
from cuvee.utils.atomic_write import PathLike, check_outside_inputs

_ID_ARGUMENTS = {("recommend", "users"), ("recommend_users", "items"), ("similar", "ids"), ("update", "delete_users")}
"""In these arguments, and in those of repeatable options, a string is an ID and not a path."""


def inherit_parameters(*, solving: bool = True) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Give a method the parameters, defaults and validation of the method of `Model` that has its name.

    The method receives every argument by keyword. It may declare further keyword-only parameters.
    """

    def decorate(method: Callable[..., Any]) -> Callable[..., Any]:
        signature = inspect.signature(inspect.unwrap(getattr(Model, method.__name__)))
        *declared, common_options = signature.parameters.values()
        added = [
            parameter
            for name, parameter in inspect.signature(method).parameters.items()
            if parameter.kind == parameter.KEYWORD_ONLY and name not in signature.parameters
        ]
        signature = signature.replace(parameters=[*declared, *added])

        @wraps(method)
        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            bound = signature.bind(*arguments, **keywords)
            bound.apply_defaults()
            return method(**bound.arguments)

        wrapper.__signature__ = signature.replace(  # type: ignore[attr-defined]
            parameters=[*declared, *added, common_options], return_annotation=Any
        )
        return model_method(solving=solving)(wrapper)

    return decorate


def prepare_options(method_name: str, output: PathLike | None = None, /, **options: Any) -> dict[str, Any]:
    """Return `options` with their tables read into memory, since the workers may not see this machine's files."""
    if output is not None:
        check_outside_inputs(output, options.values())
    prepared = {}
    for name, value in options.items():
        option = get_option(method_name, name)
        is_table_option = option is not None and option.kind == "table"
        if (method_name, name) in _ID_ARGUMENTS or (option and is_table_option and option.is_repeatable):
            prepared[name] = _read_id_argument(value, as_features=name in ("users", "items"))
        elif is_table_option and value is not None:
            prepared[name] = read_into_memory(value, as_features=name in ("users", "items"))
        else:
            prepared[name] = value
    return prepared


def _read_id_argument(value: Any, as_features: bool) -> Any:
    if is_file_list(value):
        if len(value) > 1:  # The files may have different columns, so the workers read them.
            return [Path(path).absolute() for path in value]
        value = value[0]
    if is_empty_file(value):
        return []
    if is_table(value):
        return read_into_memory(value, as_features)
    return list(value) if isinstance(value, Iterator) else value
