"""Brings the Arrow types of a reader's cells down to those that are parsed, and names the types that cannot be."""

import re
from collections.abc import Callable
from typing import Any
from uuid import UUID

import pyarrow as pa
import pyarrow.compute as pc

from evenkeel.jobs.data.arrow import is_list, list_lengths, to_lists

CONTROL_CHARACTERS = r"\x00-\x1f\x7f"
UUID_BYTES = 16

_CONTROL = re.compile(f"[{CONTROL_CHARACTERS}]")
_LISTED_KEYS = 20


class UnreadableColumn(pa.ArrowTypeError):  # type: ignore[misc]
    """The message says what the column holds and what to do, and follows the column's name."""


def is_binary(kind: pa.DataType) -> bool:
    """Return whether the values, the items of the lists or the keys of the maps are bytes."""
    if is_list(kind) or pa.types.is_dictionary(kind):
        return is_binary(kind.value_type)
    if pa.types.is_map(kind):
        return is_binary(kind.key_type)
    tests = (
        pa.types.is_binary,
        pa.types.is_large_binary,
        pa.types.is_fixed_size_binary,
        pa.types.is_binary_view,
    )
    return _is_uuid(kind) or any(test(kind) for test in tests)


def decode(cells: pa.Array, *, as_ids: bool, is_legacy: bool) -> pa.Array:
    """Undo dictionaries and extension types, and spell bytes and decimal ids as text, also within lists and maps."""
    kind = cells.type
    if pa.types.is_dictionary(kind):
        return decode(cells.dictionary_decode(), as_ids=as_ids, is_legacy=is_legacy)
    if pa.types.is_map(kind):
        entries = cells.cast(pa.list_(pa.struct([kind.key_field, kind.item_field])))
        keys, weights = entries.flatten().flatten()
        lists = to_lists(decode(keys, as_ids=as_ids, is_legacy=is_legacy), list_lengths(entries))
        return pa.MapArray.from_arrays(lists.offsets, lists.values, weights)
    if is_list(kind):
        items = cells.flatten()
        decoded = decode(items, as_ids=as_ids, is_legacy=is_legacy)
        return cells if decoded is items else to_lists(decoded, list_lengths(cells))
    if _is_uuid(kind) and not is_legacy:
        return _spell(cells.storage, lambda value: str(UUID(bytes=value)))
    if isinstance(cells, pa.ExtensionArray):
        return decode(cells.storage, as_ids=as_ids, is_legacy=is_legacy)
    if is_binary(kind):
        is_id = as_ids and not is_legacy
        return _spell(
            cells, spell_binary_id if is_id else lambda value: value.decode(errors="backslashreplace")
        )
    if pa.types.is_decimal(kind) and as_ids and not is_legacy and kind.scale:
        # Arrow would write a small decimal with an exponent, and zero as 0E-18.
        return _spell(cells, lambda value: f"{value:f}")
    return cells


def spell_binary_id(value: bytes) -> str:
    """Return bytes that are printable UTF-8 as that text, 16 others as a UUID, and any others in hexadecimal."""
    try:
        if not _CONTROL.search(text := value.decode()):
            return text
    except UnicodeDecodeError:
        pass
    return str(UUID(bytes=value)) if len(value) == UUID_BYTES else f"0x{value.hex()}"


def check_readable(cells: pa.Array, *, takes_maps: bool) -> None:
    """Raise `UnreadableColumn` unless the cells are values or lists of values, or maps of ids to numbers."""
    kind = cells.type
    if pa.types.is_map(kind):
        if kind.key_type.num_fields or not _is_number(kind.item_type):
            raise UnreadableColumn(f"holds {kind}, and only a map of ids to numbers can be read.")
        if not takes_maps:
            keys = pc.unique(cells.keys)
            listed = ", ".join(f"{key!r:.40}" for key in keys[:_LISTED_KEYS].to_pylist())
            raise UnreadableColumn(
                f"has the keys {listed}{', ...' if len(keys) > _LISTED_KEYS else ''}. Only a feature of kind "
                "`ids` reads ids with their weights. A field of a JSON object is named `outer.inner`."
            )
    elif (kind.value_type if is_list(kind) else kind).num_fields:
        raise UnreadableColumn(f"holds {kind}, and only values and flat lists of values can be read.")


def _is_uuid(kind: pa.DataType) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.uuid"


def _is_number(kind: pa.DataType) -> bool:
    tests = (
        pa.types.is_integer,
        pa.types.is_floating,
        pa.types.is_decimal,
        pa.types.is_boolean,
        pa.types.is_null,
    )
    return any(test(kind) for test in tests)


def _spell(cells: pa.Array, to_text: Callable[[Any], str]) -> pa.Array:
    encoded = pc.dictionary_encode(cells)
    return pa.array(map(to_text, encoded.dictionary.to_pylist()), pa.string()).take(encoded.indices)
