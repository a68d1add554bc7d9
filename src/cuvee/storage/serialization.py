"""Conversion of stored objects to JSON values and a list of arrays, and back.

The recursion is in methods, not in closures: a recursive closure is a reference cycle, which would keep a model's
arrays in memory until the next garbage collection.
"""

import math
from dataclasses import fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuvee.errors import ModelFileError
from cuvee.storage.container import PLAIN_DTYPE, VERSION
from cuvee.storage.migrations import migrate_object
from cuvee.storage.type_checks import describe_type, verify_fields
from cuvee.stored import STORED_TYPES, require


def serialize(root: object) -> tuple[dict[str, Any], list[NDArray[Any]]]:
    """Return the JSON description of `root` and its arrays. Each object is listed once, after those it refers to."""
    encoder = _Encoder()
    return {"root": encoder.encode_value(root, "the model"), "objects": encoder.objects}, encoder.arrays


def deserialize(description: dict[str, Any], arrays: list[NDArray[Any]], version: int = VERSION) -> Any:
    """Return the root value of `description`. An object can refer only to earlier ones, which are already verified."""
    decoder = _Decoder(arrays)
    for entry in description["objects"]:
        values = decoder.decode_value({"dict": entry["fields"]})
        decoder.objects.append(build_object(*migrate_object(version, entry["type"], values, build_object)))
    return decoder.decode_value(description["root"])


def build_object(tag: str, values: dict[str, Any]) -> Any:
    """Return the stored object of type `tag` with the fields `values`, after verifying their types and invariants."""
    if tag not in STORED_TYPES:
        raise ModelFileError(
            f"it holds the unknown type {tag!r:.80}. Import the module that defines it first, "
            "or upgrade cuvee if the file comes from a newer version"
        )
    cls = STORED_TYPES[tag]
    field_names = _get_field_names(cls)
    require(values.keys() == set(field_names), f"{cls.__name__} must have the fields {field_names}, got {list(values)}")
    verify_fields(cls, values)
    instance = cls(**values)
    _check_invariants(instance)
    return instance


class _Encoder:
    def __init__(self) -> None:
        self.objects: list[dict[str, Any]] = []
        self.arrays: list[NDArray[Any]] = []
        self._tags = {cls: tag for tag, cls in STORED_TYPES.items()}
        self._references: dict[int, dict[str, int]] = {}

    def encode_value(self, value: Any, location: str) -> Any:
        """Return the JSON form of `value`. `location` names it in error messages."""
        cls = type(value)
        if value is None or cls in (bool, int, str):
            return value
        if cls is float:
            return value if math.isfinite(value) else {"float": repr(value)}
        if cls is tuple:
            return [self.encode_value(element, f"{location}[{index}]") for index, element in enumerate(value)]
        if cls is dict and all(isinstance(key, str) for key in value):
            return {"dict": {key: self.encode_value(entry, f"{location}[{key!r}]") for key, entry in value.items()}}
        if isinstance(value, np.str_):
            return str(value)
        if id(value) not in self._references:
            self._references[id(value)] = self._add_entry(value, location)
        return self._references[id(value)]

    def _add_entry(self, value: Any, location: str) -> dict[str, int]:
        """Append `value` to `arrays` or `objects`, and return a reference to it."""
        cls, is_scalar = type(value), isinstance(value, np.generic)
        if (is_scalar or cls in (np.ndarray, np.memmap)) and PLAIN_DTYPE.fullmatch(value.dtype.str):
            self.arrays.append(np.asarray(value))
            return {"scalar" if is_scalar else "array": len(self.arrays) - 1}
        if cls not in self._tags:
            raise ModelFileError(
                f"{location} is {describe_type(value)}, which a model file cannot hold. Use None, numbers, strings, "
                "plain NumPy arrays, tuples, dicts with string keys, and classes marked with @cuvee.storable(name)"
            )
        values = {name: getattr(value, name) for name in _get_field_names(cls)}
        encoded = {name: self.encode_value(entry, f"{cls.__name__}.{name}") for name, entry in values.items()}
        verify_fields(cls, values)
        _check_invariants(value)
        self.objects.append({"type": self._tags[cls], "fields": encoded})
        return {"object": len(self.objects) - 1}


class _Decoder:
    def __init__(self, arrays: list[NDArray[Any]]) -> None:
        self.objects: list[Any] = []
        self.arrays = arrays

    def decode_value(self, value: Any) -> Any:
        """Return the Python value of the JSON form `value`."""
        match value:
            case list():
                return tuple(map(self.decode_value, value))
            case {"dict": entries}:
                return {key: self.decode_value(entry) for key, entry in entries.items()}
            case {"float": str(text)}:
                return float(text)
            case {"array": int(index)}:
                return self.arrays[index]
            case {"scalar": int(index)}:
                return self.arrays[index].reshape(())[()]
            case {"object": int(index)}:
                return self.objects[index]
        require(not isinstance(value, dict), "a JSON object must have the key dict, float, array, scalar or object")
        return value


def _get_field_names(cls: type) -> list[str]:
    return [field.name for field in fields(cls) if field.init]


def _check_invariants(instance: object) -> None:
    if hasattr(instance, "check"):
        instance.check()
