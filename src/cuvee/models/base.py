"""The interface that every model has."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from importlib.util import find_spec
from typing import Any, ClassVar, cast

import polars as pl

from cuvee import storage
from cuvee.data.io import Source
from cuvee.data.io.conversion import convert_table
from cuvee.errors import SettingError
from cuvee.utils.entry_points import entry_point

_returns_polars: ContextVar[bool] = ContextVar("returns_polars", default=False)


class BaseModel(ABC):
    """A fitted model. It is immutable, so any number of threads may use it at once."""

    description: ClassVar[str]
    """What kind of model this is, as in "a model of labels"."""

    @abstractmethod
    def predict(self, *arguments: Any, **options: Any) -> Any:
        """Return the rows of a table with predictions added."""

    @abstractmethod
    def evaluate(self, *arguments: Any, **options: Any) -> Any:
        """Return the metrics of the model, its predictors and the baselines on a table of test rows."""

    def evaluate_all(self, test: Source = None, **options: Any) -> dict[str, pl.DataFrame]:
        """Return the result of `evaluate`, and any breakdowns of it, as Polars tables by title."""
        with use_polars_results():
            return {"predictors": self.evaluate(test, **options)}

    def save(self, path: storage.PathOrFile) -> None:
        """Write the model atomically to one file. The file holds training rows, so protect it as you do them.

        Parameters
        ----------
        path
            A path or a binary file object.

        Raises
        ------
        ModelFileError
            If the model holds a predictor or combiner that is not marked with `cuvee.storable`.
        """
        storage.save(self._prepare_for_saving(), path)

    def get_method(self, name: str) -> Callable[..., Any]:
        """Return the method `name`, or raise SettingError if this kind of model does not have it."""
        if not callable(method := getattr(type(self), name, None)):
            raise SettingError(f"This is {self.description}, which does not support {name}.")
        return cast(Callable[..., Any], method.__get__(self))

    def _get_library(self) -> str:
        """Return the library of the training table: "polars", "pandas" or "arrow"."""
        return "polars"

    def _prepare_for_saving(self) -> BaseModel:
        return self


@contextmanager
def use_polars_results() -> Iterator[None]:
    """Make a model that was fitted on pandas return Polars tables, except for a query that is a pandas table."""
    with _returns_polars.set(True):
        yield


def model_method[Method: Callable[..., Any]](*, solving: bool = True) -> Callable[[Method], Method]:
    """Make a method an `entry_point` that returns pandas if the model was fitted on it and no argument is Polars."""

    def decorate(method: Method) -> Method:
        @wraps(method)
        def wrapper(self: BaseModel, *arguments: Any, **keywords: Any) -> Any:
            if _returns_polars.get() or self._get_library() != "pandas" or find_spec("pandas") is None:
                return method(self, *arguments, **keywords)
            with use_polars_results():
                result = method(self, *arguments, **keywords)
            if any(isinstance(value, pl.DataFrame | pl.LazyFrame) for value in (*arguments, *keywords.values())):
                return result
            if isinstance(result, tuple):  # a named tuple of tables
                return type(result)(*(convert_table(table, "pandas") for table in result))
            return convert_table(result, "pandas") if isinstance(result, pl.DataFrame) else result

        return entry_point(solving=solving)(cast(Method, wrapper))

    return decorate
