"""One module for each way to weight the predictors. A new module is found without being listed anywhere."""

import pkgutil
from functools import cache
from importlib import import_module

from cuvee.blending.combiners.base import COMBINERS, Combiner
from cuvee.errors import SettingError
from cuvee.options import format_option
from cuvee.utils.validation import check_choice


@cache
def _import_modules() -> None:
    for module in pkgutil.iter_modules(__path__):
        import_module(f"{__name__}.{module.name}")


def list_combiner_names() -> list[str]:
    """Return the names that `combiner=` accepts."""
    _import_modules()
    return sorted(COMBINERS)


def resolve_combiner(combiner: Combiner | str) -> Combiner:
    """Return `combiner`, or the default settings of the combiner of that name."""
    if isinstance(combiner, str):
        return COMBINERS[check_choice("combiner", combiner, list_combiner_names())]()
    if isinstance(combiner, type) or not isinstance(combiner, Combiner):
        raise SettingError(f"{format_option('combiner')} must be a name or an object with `fit`, got {combiner!r}.")
    return combiner
