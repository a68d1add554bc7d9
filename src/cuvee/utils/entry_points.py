"""The decorator that gives every public function and method its validation and its common options."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, cast, get_args

from cuvee.errors import UnknownOptionError
from cuvee.options import ReadOptions, format_option, get_option, use_read_options
from cuvee.utils.parallel import limit_threads
from cuvee.utils.progress import quietly, show_progress_bars
from cuvee.utils.validation import check_option


def entry_point[Function: Callable[..., Any]](*, solving: bool = True) -> Callable[[Function], Function]:
    """Validate a function's arguments against `cuvee.options.OPTIONS`, and apply its common options.

    The function declares `**options: Unpack[RunOptions]` or `Unpack[CommonOptions]`. Those keywords are applied here,
    are not passed on, and appear by name in the function's signature. `solving=False` declares that the function does
    not use SciPy's linear algebra, whose import takes longer than a small query.
    """

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        *declared, variadic = signature.parameters.values()
        common_names = tuple(get_args(variadic.annotation)[0].__annotations__)
        parameters = {parameter.name: parameter for parameter in declared} | {
            name: inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=False if name == "quiet" else None)
            for name in common_names
        }

        def validate(name: str, value: Any) -> Any:
            if name not in parameters:
                raise UnknownOptionError(f"{format_option(name)} is not an option of {function.__qualname__}.")
            option = get_option(function.__name__, name)
            is_default = value is None and parameters[name].default is None
            return value if option is None or is_default else check_option(name, value, option)

        @wraps(function)
        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            positional = [*map(validate, parameters, arguments, strict=False), *arguments[len(parameters) :]]
            keywords = {name: validate(name, value) for name, value in keywords.items()}
            common = {name: value for name in common_names if (value := keywords.pop(name, None)) is not None}
            with (
                quietly(common.pop("quiet", False)),
                limit_threads(common.pop("threads", None), solving=solving),
                use_read_options(cast(ReadOptions, common)),
                show_progress_bars(),
            ):
                return function(*positional, **keywords)

        wrapper.__signature__ = signature.replace(parameters=list(parameters.values()))  # type: ignore[attr-defined]
        return cast(Function, wrapper)

    return decorate
