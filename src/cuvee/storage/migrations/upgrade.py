"""The description of how one stored type changed between two format versions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

type Fields = dict[str, Any]
type ObjectBuilder = Callable[[str, Fields], Any]
"""Creates a stored object from its current tag and fields."""


@dataclass(frozen=True)
class Upgrade:
    """The steps, in this order, that give an object of an earlier format its current form."""

    tag: str
    """The current tag."""
    renamed: Mapping[str, str] = field(default_factory=dict)
    """The current name of each renamed field."""
    added: Mapping[str, Any] = field(default_factory=dict)
    """For each new field, the value that keeps the earlier behavior."""
    convert: Callable[[Fields, ObjectBuilder], Fields] | None = None
    """Any further change. Objects within the fields already have their current form."""

    def apply(self, values: Fields, build_object: ObjectBuilder) -> Fields:
        """Return the current fields of an object that was stored with the fields `values`."""
        values = {self.renamed.get(name, name): value for name, value in values.items()} | dict(self.added)
        return self.convert(values, build_object) if self.convert else values
