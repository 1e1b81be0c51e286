"""Nested types as flat columns: structs by dotted name, weighted id lists as maps, and Spark's vectors as lists."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenkeel.jobs.data.arrow import flatten_lists, is_list, list_lengths, to_lists, to_mask, to_offsets
from evenkeel.jobs.data.readers.chunk import UnreadableType, normalize_name
from evenkeel.jobs.spec.features import MAX_LIST_WIDTH
from evenkeel.monitor.common.arrays import Array

VECTOR_FIELDS = frozenset(("type", "size", "indices", "values"))
SPARSE, DENSE = 0, 1
# Spark names the fields of a tuple `_1` and `_2`.
_WEIGHT_NAMES = frozenset(("weight", "weights", "w", "score", "scores", "value", "values", "count", "_2"))


@dataclass(frozen=True)
class NestedColumn:
    """A column of a schema, or a field of one at any depth."""

    name: str
    path: tuple[str, ...]
    leaves: range
    """The numbers of the Parquet columns that store it."""
    is_listed: bool = True
    """False for the parts of a vector or of a weighted id list, which are read only when they are named."""


def check_vector_size(size: int, name: str, place: str = "") -> None:
    """Raise `UnreadableType` if a sparse vector is too wide to be read as a dense one."""
    if size > MAX_LIST_WIDTH:
        problem = (
            f"holds sparse vectors of {size:,} numbers, and the limit is {MAX_LIST_WIDTH:,}. "
            f"Read them as weighted ids: {{kind: ids, column: {name}.indices, weights: {name}.values, pooling: sum}}"
        )
        raise UnreadableType(place, name, problem, is_wide_vector=True)


def nested_columns(schema: pa.Schema) -> list[NestedColumn]:
    """Return all that can be read, in the schema's order.

    If a struct's field has the same dotted name as a column, the field is named with backticks, as in Spark.
    """
    columns = list(_columns_of(list(schema), (), 0, is_listed=True))
    return [
        replace(own, name=".".join(f"`{part}`" for part in own.path))
        if len(own.path) > 1 and own.name in schema.names
        else own
        for own in columns
    ]


def find_weight_field(names: Collection[str]) -> str | None:
    """Return the weight of an (id, weight) struct. Only its name tells it from a time or a price."""
    weights = [name for name in names if normalize_name(name) in _WEIGHT_NAMES]
    return weights[0] if len(names) == 2 and len(weights) == 1 else None


def is_vector(kind: pa.DataType) -> bool:
    """Return whether this is the struct in which Spark ML stores dense and sparse vectors."""
    if not pa.types.is_struct(kind) or {field.name for field in kind} != VECTOR_FIELDS:
        return False
    return all(pa.types.is_integer(kind[name].type) for name in ("type", "size")) and all(
        is_list(kind[name].type) for name in ("indices", "values")
    )


def select_field(cells: pa.Array, path: Sequence[str]) -> pa.Array:
    """Follow the names of struct fields. A null struct gives null, and a list of structs gives a list."""
    if not path:
        return cells
    if is_list(cells.type):
        return to_lists(select_field(cells.flatten(), path), list_lengths(cells))
    return select_field(pc.struct_field(cells, [path[0]]), path[1:])


def sparse_width(cells: pa.Array) -> int:
    """Return the size of the widest sparse vector, or 0 if the cells hold none."""
    return max(pc.max(pc.struct_field(cells, "size")).as_py() or 0, 0) if is_vector(cells.type) else 0


def to_plain(cells: pa.Array) -> tuple[pa.Array, Array]:
    """Turn vectors into lists and weighted id lists into maps. Also return the rows whose vector is invalid."""
    if is_vector(cells.type):
        return _densify(cells)
    if weight := _weight_of(cells.type):
        pairs = cells.flatten()
        key = next(field.name for field in pairs.type if field.name != weight)
        ids, weights = (pc.struct_field(pairs, [name]) for name in (key, weight))
        # A map has no null key, and a missing id would be dropped anyway.
        rows = np.repeat(np.arange(len(cells)), list_lengths(cells))[is_present := to_mask(ids.is_valid())]
        offsets = to_offsets(np.bincount(rows, minlength=len(cells)))
        cells = pa.MapArray.from_arrays(offsets, ids.filter(is_present), weights.filter(is_present))
    return cells, np.empty(0, np.int64)


def _columns_of(
    fields: list[pa.Field], path: tuple[str, ...], first_leaf: int, *, is_listed: bool
) -> Iterator[NestedColumn]:
    for field in fields:
        own, inner = (*path, field.name), field.type
        leaves = range(first_leaf, first_leaf + _count_leaves(field.type))
        while is_list(inner):
            inner = inner.value_type
        is_whole = not pa.types.is_struct(inner) or is_vector(field.type) or bool(_weight_of(field.type))
        if is_whole:
            yield NestedColumn(".".join(own), own, leaves, is_listed)
        if pa.types.is_struct(inner):
            yield from _columns_of(list(inner), own, first_leaf, is_listed=is_listed and not is_whole)
        first_leaf = leaves.stop


def _count_leaves(kind: pa.DataType) -> int:
    kind = getattr(kind, "storage_type", kind)
    return sum(_count_leaves(kind.field(number).type) for number in range(kind.num_fields)) or 1


def _weight_of(kind: pa.DataType) -> str | None:
    """Return the name of the weights, if this is a list of (id, weight) structs."""
    if not (is_list(kind) and pa.types.is_struct(pair := kind.value_type)):
        return None
    weight = find_weight_field([field.name for field in pair])
    if not weight or any(field.type.num_fields for field in pair):
        return None
    is_number = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
    return weight if any(test(pair[weight].type) for test in is_number) else None


def _densify(vectors: pa.Array) -> tuple[pa.Array, Array]:
    kinds, sizes = (pc.struct_field(vectors, name).fill_null(-1).to_numpy() for name in ("type", "size"))
    index_lists, value_lists = (pc.struct_field(vectors, name) for name in ("indices", "values"))
    (indices, index_rows), (values, value_rows) = flatten_lists(index_lists), flatten_lists(value_lists)
    indices, counts = indices.fill_null(-1).to_numpy(), list_lengths(value_lists)
    is_sparse = (kinds == SPARSE) & (sizes >= 0) & (list_lengths(index_lists) == counts)
    is_sparse[index_rows[(indices < 0) | (indices >= sizes[index_rows])]] = False
    # Spark requires rising indices. A repeated one would lose a value.
    is_sparse[index_rows[1:][(index_rows[1:] == index_rows[:-1]) & (indices[1:] <= indices[:-1])]] = False
    is_dense = kinds == DENSE
    offsets = to_offsets(np.where(is_sparse, sizes, np.where(is_dense, counts, 0)))
    positions = np.arange(len(values)) - to_offsets(counts)[value_rows]
    positions[is_sparse[value_rows]] = indices[is_sparse[index_rows]]
    is_kept, numbers = (is_sparse | is_dense)[value_rows], np.zeros(offsets[-1])
    values = values.cast(pa.float64()).to_numpy(zero_copy_only=False)
    numbers[(offsets[value_rows] + positions)[is_kept]] = values[is_kept]
    is_invalid = to_mask(vectors.is_valid()) & ~is_sparse & ~is_dense
    return pa.ListArray.from_arrays(offsets, numbers), np.flatnonzero(is_invalid)
