"""Turns a JSON object into flat fields, with the same names and meanings as Parquet's nested types have."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from evenkeel.jobs.data.parsing import MISSING_WORDS
from evenkeel.jobs.data.readers import nested
from evenkeel.jobs.data.readers.chunk import UnreadableType, describe_struct, normalize_name
from evenkeel.jobs.data.readers.records import WeightedIds

_Fields = dict[str, Any]
_VECTOR_TYPES = ("0", "1", "0.0", "1.0")


class _InvalidVector(Exception):
    pass


class FieldFlattener:
    """JSON does not tell a map from a struct, so an object of numbers is a map only if it is wanted as a whole."""

    def __init__(self, wanted: Sequence[str]) -> None:
        self._wanted = set(map(normalize_name, wanted))

    def flatten(self, record: _Fields) -> _Fields | str:
        """Return the record's fields, or the reason why it is malformed. Raises `UnreadableType`."""
        try:
            return dict(self._fields(record, ""))
        except _InvalidVector as error:
            return f"has an invalid vector in column {error}"

    def _fields(self, value: _Fields, prefix: str) -> Iterator[tuple[str, Any]]:
        for key, item in value.items():
            if item is None or isinstance(item, str):
                yield prefix + key, item
            elif isinstance(item, dict):
                yield from self._object_fields(prefix + key, item)
            elif isinstance(item, list):
                yield from self._list_fields(prefix + key, item)
            else:
                yield prefix + key, _to_text(item)

    def _object_fields(self, name: str, value: _Fields) -> Iterator[tuple[str, Any]]:
        fields = list(self._fields(value, f"{name}."))
        if value.keys() <= nested.VECTOR_FIELDS and value.get("type") in _VECTOR_TYPES and "values" in value:
            yield name, _densify(name, value) if self._is_wanted(name) else value["values"]
            fields = [field for field in fields if self._is_wanted(field[0])]
        elif self._is_wanted(name):
            if (weighted := _to_weighted_ids(list(value.items()))) is None:
                raise _struct_error(name, [field for field, _ in fields])
            yield name, weighted or None
        yield from fields

    def _list_fields(self, name: str, items: list[Any]) -> Iterator[tuple[str, Any]]:
        kinds = set(map(type, items))
        if dict in kinds and kinds <= {dict, type(None)}:
            yield from self._list_of_objects(name, [item or {} for item in items])
        elif not kinds.isdisjoint((dict, list)) and self._is_wanted(name):
            raise _nesting_error(name)
        else:
            yield name, items if kinds == {str} else list(map(_to_text, items))

    def _list_of_objects(self, name: str, items: list[_Fields]) -> Iterator[tuple[str, Any]]:
        rows = [dict(self._fields(item, f"{name}.")) for item in items]
        fields = list(dict.fromkeys(field for row in rows for field in row))
        keys, weighted = {key for item in items for key in item}, None
        if weight := nested.find_weight_field(keys):
            (key,) = keys - {weight}
            weighted = _to_weighted_ids([(item.get(key), item.get(weight)) for item in items])
        if weighted is not None:
            yield name, weighted
            fields = list(filter(self._is_wanted, fields))
        elif self._is_wanted(name):
            raise _struct_error(name, fields)
        for field in fields:
            values = [row.get(field) for row in rows]
            if self._is_wanted(field) and any(isinstance(value, list) for value in values):
                raise _nesting_error(field)
            yield field, values

    def _is_wanted(self, name: str) -> bool:
        return normalize_name(name) in self._wanted


def flatten_as_legacy(record: _Fields, prefix: str = "") -> _Fields:
    """Flatten as `legacy_types` asks: an object within a list is its JSON text, and no object is read as a whole."""
    fields: _Fields = {}
    for key, item in record.items():
        if isinstance(item, dict):
            fields |= flatten_as_legacy(item, f"{prefix}{key}.")
        else:
            fields[prefix + key] = list(map(_to_text, item)) if isinstance(item, list) else _to_text(item)
    return fields


def _to_weighted_ids(pairs: list[tuple[Any, Any]]) -> WeightedIds | None:
    """Return None unless each id is a plain value, and each weight a number or missing."""
    if not all(key is None or isinstance(key, str) for key, _ in pairs):
        return None
    try:
        return WeightedIds((key, _to_weight(weight)) for key, weight in pairs if key is not None)
    except (ValueError, TypeError):
        return None


def _to_weight(value: Any) -> float | None:
    is_missing = value is None or (isinstance(value, str) and value.strip().lower() in MISSING_WORDS)
    return None if is_missing else float(value)


def _to_integer(text: str) -> int:
    return int(text.removesuffix(".0"))


def _densify(name: str, vector: _Fields) -> list[str | None]:
    values = vector["values"]
    if not isinstance(values, list):
        raise _InvalidVector(name)
    if _to_integer(vector["type"]) == nested.DENSE:
        return list(map(_to_text, values))
    try:
        size, indices = _to_integer(vector["size"]), list(map(_to_integer, vector["indices"]))
    except (KeyError, ValueError, TypeError, AttributeError):
        raise _InvalidVector(name) from None
    nested.check_vector_size(size, name)
    bounded = [-1, *indices, size]
    if len(indices) != len(values) or bounded != sorted(set(bounded)):
        raise _InvalidVector(name)
    numbers: list[str | None] = ["0"] * size
    for index, value in zip(indices, values, strict=True):
        numbers[index] = _to_text(value)
    return numbers


def _struct_error(name: str, fields: list[str]) -> UnreadableType:
    return UnreadableType("", name, f"cannot be read as a whole. {describe_struct(fields)}")


def _nesting_error(name: str) -> UnreadableType:
    return UnreadableType("", name, "holds nested lists, and only values and flat lists can be read.")


def _to_text(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value)
