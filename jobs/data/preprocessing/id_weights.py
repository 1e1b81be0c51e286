"""Decides whether a list of ids is pooled by weight, and refuses the files that do not fit that."""

from collections.abc import Iterable

import numpy as np

from evenkeel.jobs.data.cache.tables import Table
from evenkeel.jobs.data.features import Feature
from evenkeel.monitor.common.errors import InputError


def has_id_weights(name: str, tables: Iterable[Table]) -> bool:
    """Return whether any file gives weights with the ids of this feature."""
    return any(
        part.has(table.columns[name].item_weights)
        for table in tables
        if name in table.columns
        for part in table.parts
    )


def check_id_weights(feature: Feature, tables: Iterable[Table]) -> None:
    """Raise `InputError` if the feature would ignore the weights of a file, or needs some that a file lacks."""
    if feature.is_weighted and (feature.pooling == "none" or not feature.dim):
        raise InputError(
            f"The ids of {feature.name} have weights, so they need a `dim`, and `pooling: mean` or `sum`. "
            "A sequence of ids, as for `encoder: lstm`, has no weights."
        )
    for table in (table for table in tables if feature.kind == "ids" and feature.name in table.columns):
        column = table.columns[feature.name]
        for part in table.parts:
            if part.has(column.item_weights) == feature.is_weighted or not len(part.values(column)):
                continue
            place = f"{part.place(int(np.diff(part.offsets(column)).nonzero()[0][0]))}, column {column.name}"
            if feature.is_weighted:
                raise InputError(
                    f"{place}: the ids have no weights, but {feature.name} is pooled by weight. "
                    "Give it a map, or a list of (id, weight) structs, in every file."
                )
            raise InputError(
                f"{place}: the ids have weights, but {feature.name} was trained without any. "
                "Give it a plain list, or train a new model from scratch."
            )
