"""Faults that raise no NaN, each of a drawn column and size, from a drawn hour to the end of the day."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from benchmarks.data_checks.site import Hour

_NUMBERS = ["age", "dwell", "spend", "price", "score"]
_IDS = ["user", "item", "category", "device"]
_LAST_START = 20

Change = Callable[[Hour], Hour]


@dataclass(frozen=True)
class Fault:
    kind: str
    column: str | None
    size: str
    first_hour: int


def plant_fault(rng: Generator, hours: list[Hour], kind: str | None = None) -> tuple[Fault, list[Hour]]:
    kind = kind or str(rng.choice(list(PLANTERS)))
    column, size, change = PLANTERS[kind](rng)
    # The order of a whole day's rows is one property.
    first = 0 if kind == "sorted" else int(rng.integers(_LAST_START + 1))
    return Fault(kind, column, size, first), [*hours[:first], *map(change, hours[first:])]


def _missing(rng: Generator) -> tuple[str, str, Change]:
    column, share = str(rng.choice([*_NUMBERS, *_IDS, "tags"])), rng.choice([0.4, 0.7, 1])

    def change(hour: Hour) -> Hour:
        values = hour[column] if column in _NUMBERS else hour[column].astype(object)
        return hour | {column: np.where(rng.random(len(values)) < share, np.nan, values)}

    return column, f"{share:.0%} of the rows", change


def _constant(rng: Generator) -> tuple[str, str, Change]:
    column = str(rng.choice([*_NUMBERS, *_IDS]))
    value = rng.choice([0, -1, 9.99]) if column in _NUMBERS else "default"
    return column, str(value), lambda hour: hour | {column: np.full(len(hour[column]), value)}


def _scale(rng: Generator) -> tuple[str, str, Change]:
    column, factor = str(rng.choice(_NUMBERS)), rng.choice([0.001, 0.01, 0.1, 4, 10, 100, 1000])
    return column, f"times {factor:g}", lambda hour: hour | {column: hour[column] * factor}


def _distribution(rng: Generator) -> tuple[str, str, Change]:
    column = str(rng.choice(["age", "dwell", "score", "device"]))
    if column == "device":
        return (
            column,
            "phones as tablets",
            lambda hour: hour | {column: np.char.replace(hour[column], "phone", "tablet")},
        )
    shift = rng.uniform(1.5, 4) * {"age": 10, "dwell": 5, "score": 1}[column]
    return column, f"plus {shift:.3g}", lambda hour: hour | {column: hour[column] + shift}


def _unknown_ids(rng: Generator) -> tuple[str, str, Change]:
    column = str(rng.choice(_IDS))
    return column, "a prefix", lambda hour: hour | {column: np.char.add("v2-", hour[column])}


def _outlier(rng: Generator) -> tuple[str, str, Change]:
    column, value = str(rng.choice(_NUMBERS)), rng.choice([1e7, 2**31 - 1, -1e9, 1e15])

    def change(hour: Hour) -> Hour:
        values = hour[column].copy()
        values[rng.integers(len(values))] = value
        return hour | {column: values}

    return column, f"{value:g} once an hour", change


def _duplicates(rng: Generator) -> tuple[None, str, Change]:
    share = rng.choice([0.3, 0.6, 1])

    def change(hour: Hour) -> Hour:
        rows = np.arange(len(hour["click"]))
        rows = np.concatenate([rows, rows[rng.random(len(rows)) < share]])
        return {name: values[rows] for name, values in hour.items()}

    return None, f"{share:.0%} of the rows", change


def _leak(rng: Generator) -> tuple[str, str, Change]:
    column = str(rng.choice(["age", "dwell", "score", "device"]))
    if column == "device":
        return (
            column,
            "a value for clicks",
            lambda hour: hour | {column: np.where(hour["click"], "app", hour[column])},
        )
    shift = rng.uniform(3, 8) * {"age": 10, "dwell": 5, "score": 1}[column]
    return (
        column,
        f"plus {shift:.3g} if clicked",
        lambda hour: hour | {column: hour[column] + shift * hour["click"]},
    )


def _label_rate(rng: Generator) -> tuple[str, str, Change]:
    factor = rng.choice([0, 0.1, 0.25, 3, 5])

    def change(hour: Hour) -> Hour:
        clicks, draws = hour["click"], rng.random(len(hour["click"]))
        added = (factor - 1) * clicks.mean() / max(1 - clicks.mean(), 0.01)
        return hour | {"click": clicks * (draws < factor) if factor < 1 else clicks | (draws < added)}

    return "click", f"times {factor:g}", change


def _row_count(rng: Generator) -> tuple[None, str, Change]:
    share = rng.choice([0.02, 0.1])

    def change(hour: Hour) -> Hour:
        return {name: values[: 1 + int(share * len(values))] for name, values in hour.items()}

    return None, f"{share:.0%} of the rows", change


def _sorted(rng: Generator) -> tuple[str, str, Change]:
    def change(hour: Hour) -> Hour:
        return {name: values[np.argsort(hour["click"], kind="stable")] for name, values in hour.items()}

    return "click", "each file", change


PLANTERS: dict[str, Callable[[Generator], tuple[str | None, str, Change]]] = {
    "missing": _missing,
    "constant": _constant,
    "scale": _scale,
    "distribution": _distribution,
    "unknown_ids": _unknown_ids,
    "outlier": _outlier,
    "duplicates": _duplicates,
    "leak": _leak,
    "label_rate": _label_rate,
    "row_count": _row_count,
    "sorted": _sorted,
}
