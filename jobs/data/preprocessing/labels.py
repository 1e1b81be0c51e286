"""Encodes a label column, or a source's constant label, as class numbers."""

import unicodedata
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenkeel.jobs.data import parsing
from evenkeel.jobs.data.arrow import to_mask
from evenkeel.jobs.data.cache.cells import convert_column
from evenkeel.jobs.data.cache.column import Column
from evenkeel.jobs.data.cache.parts import MAX_INVALID_SHARE, Part
from evenkeel.jobs.data.cache.tables import Table, Tables, source_of
from evenkeel.jobs.data.parsing import NumberFormat
from evenkeel.jobs.spec.data import Source
from evenkeel.jobs.spec.job import Job
from evenkeel.jobs.spec.models.classifier import DOMAIN
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.formatting import counted

MAX_CLASSES = 1000
NO_LABEL = -1
_MANY_CLASSES = 20

RowCheck = tuple[Column, Array, str]


@dataclass(frozen=True)
class LabelEncoder:
    column: Column | None
    """The label column, or None if the model has no labels. Its kind is `id` if it may hold any classes."""
    at_least: float | None = None
    negative: float = 0.0
    """The value of the negative class, 0 or -1, if there is no threshold."""
    names: tuple[str, ...] = ()
    """The class names. They are empty for binary labels."""
    absent: float = 1.0
    """The label of rows whose file has no label column."""
    task: str | None = None
    """The name of the task, if the label is a task's. A row may then lack it."""

    @property
    def classes(self) -> list[str]:
        if self.column is None or self.names:
            return list(self.names)
        return [f"not {self.column.positive}", self.column.positive] if self.column.positive else ["0", "1"]

    def encode(self, part: Part, rows: Array | slice = slice(None)) -> Array:
        """Return the class number of each row. An invalid label reads as class 0, and `checks` reports it."""
        if self.column and part.has(self.column):
            classes = self._to_classes(self._read_numbers(part, rows))
            return np.asarray(np.nan_to_num(classes, nan=NO_LABEL if self.task else 0), np.float32)
        return np.full(len(part.lines[rows]), self.encode_constant(source_of(part)), np.float32)

    def encode_constant(self, source: Source) -> float:
        """Return the class number of a source's constant label, or NaN if that is no class."""
        if self.column is None:
            return 0.0
        if source.label is None:
            return self.absent if source.labelled else NO_LABEL
        if self.names:
            name = _class_name(source.label)
            return self.names.index(name) if name in self.names else np.nan
        if source.label in (0, 1, "0", "1"):
            return float(source.label)
        as_cell = Column("", "label", positive=self.column.positive)
        raw = convert_column({"": pa.array([str(source.label)])}, as_cell, NumberFormat())[0].to_numpy()
        return float(self._to_classes(raw)[0])

    def encode_names(self, names: list[str]) -> Array:
        """Return the class number of each label as a profile names it, or NaN if it is no class."""
        if not self.column or self.column.kind != "id":
            return np.array(names, float)
        return self._to_classes(self._parse_names(pa.array(names, pa.string())))

    def checks(self, part: Part) -> list[RowCheck]:
        if not (self.column and part.has(self.column)):
            return []
        raw = self._read_numbers(part, slice(None))
        invalid = "is no class of the training rows" if self.names else f"is neither {self.negative:g} nor 1"
        is_invalid = np.isnan(self._to_classes(raw)) & ~np.isnan(raw)
        if self.task:
            return [(self.column, is_invalid, f"the label {invalid}")]
        return [
            (self.column, np.isnan(raw), "the label is missing"),
            (self.column, is_invalid, f"the label {invalid}"),
        ]

    def _to_classes(self, raw: Array) -> Array:
        if self.names:
            return np.where(np.isinf(raw), np.nan, raw)
        if self.at_least is not None:
            return np.where(np.isnan(raw), np.nan, raw >= np.float32(self.at_least))
        return np.where((raw == 1) | (raw == self.negative), raw == 1, np.nan)

    def _read_numbers(self, part: Part, rows: Array | slice) -> Array:
        """Return the labels as numbers, with NaN for a missing one and infinity for an unknown name."""
        assert self.column
        values: Array = part.values(self.column)[rows]
        if self.column.kind != "id":
            return values
        if part not in self._numbers_by_part:
            self._numbers_by_part[part] = self._parse_names(part.dictionary(self.column))
        return np.asarray(self._numbers_by_part[part][values])

    def _parse_names(self, names: pa.Array) -> Array:
        known = pa.array(self.names, pa.string())
        numbers = pc.index_in(names, known).to_numpy(False) if self.names else _parse_as_numbers(names)
        return np.where(np.isnan(numbers) & to_mask(names.is_valid()), np.inf, numbers)

    @cached_property
    def _numbers_by_part(self) -> dict[Part, Array]:
        return {}


def check_label_keys(job: Job) -> None:
    """Raise `InputError` for keys of the data section that this kind of model has no use for."""
    data, labels, kind = job.data, job.model.labels(), job.model.kind
    sources = data.labelled_sources
    constant = {"a source's `label`": any(source.label is not None for source in sources)}
    if labels == "tasks" and (key := _first_set({"data.label": not data.has_default_label} | constant)):
        raise InputError(f"Remove {key}: each of model.tasks names its own label.")
    has_binary_task = any(task.is_binary for task in job.model.task_specs().values())
    if labels == "none" or (labels == "tasks" and not has_binary_task):
        corrections = {
            "data.balance": data.balance,
            "data.downsample": data.downsample.drops_rows,
            "data.reweight": bool(data.reweight),
        }
        if key := _first_set(corrections | constant):
            reason = f"a {kind} model has no labels" if labels == "none" else "no task is binary"
            raise InputError(f"Remove {key}: it is about classes, and {reason}.")
    if labels == "tasks" and not has_binary_task:
        for name, feature in job.model.inputs().items():
            if feature.history and feature.history.rows == "positive":
                raise InputError(
                    f"{name}: no task is binary, so no row is positive. Set `history.rows: all`."
                )
    if labels != "classes" and not all(source.labelled for source in sources):
        raise InputError(f"`labelled: false` is for a classifier's domain head, and this is a {kind} model.")
    if DOMAIN not in job.model.inputs() and any(source.domain for source in sources):
        raise InputError(
            "A source sets `domain`, but the model has no domain head. Add one, or remove the key."
        )


def _first_set(keys: dict[str, bool]) -> str | None:
    return next((key for key, is_set in keys.items() if is_set), None)


def fit_label_encoder(tables: Tables, inherited: LabelEncoder | None = None) -> LabelEncoder:
    rule = tables.labels.main
    if rule is None:
        return LabelEncoder(None)
    if rule.column.kind == "id":
        encoder = _fit_classes(tables.train, rule.column, inherited.names if inherited else ())
    else:
        task = next((name for name, own in tables.labels.tasks.items() if own is rule), None)
        encoder = fit_binary(tables.train, rule.column, rule.at_least, task)
    for table in tables.labelled:
        check_source_labels(table, encoder)
    return encoder


def check_source_labels(table: Table, encoder: LabelEncoder) -> None:
    for file in table.files:
        if isinstance(file.options, Source) and np.isnan(encoder.encode_constant(file.options)):
            raise InputError(
                f"{file.path} has the label {file.options.label}, "
                f"and the classes are {format_classes(encoder.classes)}."
            )


def describe_doubtful_classes(encoder: LabelEncoder) -> list[str]:
    """Return a remark if the classes look like amounts, or on the first two that may be spellings of one class."""
    classes = encoder.classes
    if encoder.column and len(classes) > _MANY_CLASSES:
        numbers = np.sort(_parse_as_numbers(pa.array(classes, pa.string())))
        # Classes that are numbered have no gaps.
        if np.isfinite(numbers).all() and (np.diff(numbers) != 1).any():
            return [
                f"{encoder.column.name} holds numbers from {numbers[0]:g} to {numbers[-1]:g}, and each of the "
                f"{len(classes):,} counts as a class, in no order. {_regression_advice(encoder.column)}"
            ]
    seen: dict[str, str] = {}
    for name in classes:
        first = seen.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name)
        if first != name:
            return [f"{first!r} and {name!r} count as two classes. If they are one, spell them alike."]
    return []


def format_classes(classes: list[str]) -> str:
    return ", ".join(name[:40] for name in classes[:10]) + (", ..." if len(classes) > 10 else "")


def _regression_advice(column: Column) -> str:
    return (
        "To predict the number itself, use `model.kind: ranker` with "
        f"`tasks: {{amount: {{label: {column.name}, loss: mse}}}}`."
    )


def fit_binary(
    table: Table,
    column: Column,
    at_least: float | None,
    task: str | None,
    is_used: Callable[[Part], Array] | None = None,
) -> LabelEncoder:
    """Raise `InputError` if the column does not hold a binary label, in the rows that `is_used` picks."""
    parts = [part for part in table.parts if part.has(column)]
    raws = [
        np.where(is_used(part), part.values(column), np.nan) if is_used else part.values(column)
        for part in parts
    ]
    zeros, minus_ones = (sum(int((raw == value).sum()) for raw in raws) for value in (0, -1))
    encoder = LabelEncoder(column, at_least, -1.0 if minus_ones > zeros else 0.0, task=task)
    others, first = 0, ""
    for part, raw in zip(parts, raws, strict=True):
        rows = np.flatnonzero(encoder.checks(part)[-1][1] & ~np.isnan(raw))
        others += len(rows)
        if len(rows) and not first:
            first = f"{part.place(rows[0])}: the label is {raw[rows[0]]:g}"
    labelled = sum(np.count_nonzero(~np.isnan(raw)) for raw in raws) if task else table.rows
    if others > MAX_INVALID_SHARE * labelled:
        advice = f"If they are classes, use `model.kind: classifier`. {_regression_advice(column)}"
        if task:
            advice = (
                f"If a value means that the label is unknown, list it in model.tasks.{task}.missing. "
                f"To predict the number itself, give the task {task} `loss: mse`."
            )
        low, high = (extreme.reduce([extreme.reduce(raw) for raw in raws]) for extreme in (np.fmin, np.fmax))
        raise InputError(
            f"{first}. A binary label is 0 or 1, or -1 or 1, but the column {column.name} has another value in "
            f"{counted(others, 'row')}, and ranges from {low:g} to {high:g}. "
            f"Say which values are positive: label: {{column: {column.name}, at_least: {high:g}}}\n" + advice
        )
    return encoder


def _fit_classes(table: Table, column: Column, inherited: tuple[str, ...]) -> LabelEncoder:
    counts = _count_classes(table, column)
    if inherited and counts.keys() <= set(inherited):
        return LabelEncoder(column, names=inherited)
    names = sorted(counts)
    numbers = _parse_as_numbers(pa.array(names, pa.string()))
    rows = np.array([counts[name] for name in names])
    found = set(numbers[~np.isnan(numbers)].tolist())
    is_binary = found <= {0, 1} or found <= {-1, 1}
    if is_binary and rows[np.isnan(numbers)].sum() <= MAX_INVALID_SHARE * rows.sum():
        return LabelEncoder(column, negative=-1.0 if -1 in found else 0.0)
    if len(names) < 2:
        raise InputError(f"All training rows are of the class {names[0]}. Add rows of another.")
    if not np.isnan(numbers).any():
        names = [names[place] for place in np.argsort(numbers, kind="stable")]
    return LabelEncoder(column, names=tuple(names))


def _count_classes(table: Table, column: Column) -> Counter[str]:
    counts: Counter[str] = Counter()
    for part in table.parts:
        if part.has(column):
            names = part.dictionary(column)
            rows = np.bincount(part.values(column)[~part.is_bad], minlength=len(names))
            for name, count in zip(names.to_pylist(), rows.tolist(), strict=True):
                if name is not None and count:
                    counts[name] += count
        elif (label := source_of(part).label) is not None:
            counts[_class_name(label)] += part.rows
        if len(counts) > MAX_CLASSES:
            raise InputError(
                f"{part.file.path}: column {column.name} has over {MAX_CLASSES:,} classes, which is the limit. "
                "Check data.label, or set its `at_least` to make two classes of a number. "
                + _regression_advice(column)
            )
    return counts


def _class_name(label: int | str) -> str:
    """Return a constant label's class name, as if it were read from a cell."""
    return str(parsing.canonicalize_ids(pa.array([str(label)]), strip_zeros=False)[0][0].as_py() or label)


def _parse_as_numbers(names: pa.Array) -> Array:
    return parsing.parse_numbers(names, NumberFormat(), (), is_label=True).values
