"""Decides what job a table calls for: its label, its layout and its features."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from evenkeel.jobs.data.files import DataFile
from evenkeel.jobs.data.inspect.drafting import names
from evenkeel.jobs.data.inspect.drafting.checks import check_draft
from evenkeel.jobs.data.inspect.drafting.columns import guess_column
from evenkeel.jobs.data.inspect.drafting.draft import Draft
from evenkeel.jobs.data.inspect.drafting.label import (
    Label,
    LabelNeeded,
    find_given_label,
    find_named_label,
    guess_label_of_pairs,
    guess_label_of_table,
    read_label,
)
from evenkeel.jobs.data.inspect.drafting.pairs import find_pair
from evenkeel.jobs.data.inspect.drafting.sample import ColumnSample, TableSample
from evenkeel.jobs.data.inspect.drafting.sampling import take_sample
from evenkeel.jobs.data.inspect.drafting.text_layout import guess_text_options
from evenkeel.jobs.data.readers.chunk import has_column
from evenkeel.jobs.spec.data import Files
from evenkeel.monitor.common.errors import InputError


@dataclass(frozen=True)
class Request:
    """What the user said about the label. At most one field is set."""

    label: str | None = None
    label_by_file: bool = False
    no_label: bool = False


def draft_job(files: list[DataFile], options: Files, request: Request) -> Draft:
    """Draft a job for the files of the source `options`. Raise `InputError` rather than guess between labels."""
    source = guess_text_options(files, options, request.label)
    options = options.model_copy(update=source)
    try:
        found = _decide(files, take_sample(files, options, request.label), source, request)
        if found.label and len(found.label.class_sizes) < 2 and not found.table.is_whole:
            # The table may be sorted by its label.
            found = _decide(
                files, take_sample(files, options, request.label, is_thorough=True), source, request
            )
        check_draft(found)
    except LabelNeeded as error:
        advice = ["--label COLUMN", "--no-label if each row is a user and an item, or a good pair"]
        if len(files) > 1:
            advice.append("--label-by-file if each file holds one class")
        unnamed = (
            " The file has no header, so its columns are c1, c2 and so on." if "columns" in source else ""
        )
        raise InputError(f"{options.files[0]}: {error}.{unnamed}\nAdd {'; or '.join(advice)}.") from None
    splits = [path.name for path in files if names.is_split_name(path.name)]
    kinds = {own for own in names.name_classes(splits) if not own.isdecimal()} if splits else set()
    if len(kinds) > 1 and not request.label_by_file:
        found.doubts.append("Files named like training and test sets are all read as training rows.")
    return found


def _decide(files: list[DataFile], table: TableSample, source: dict[str, Any], request: Request) -> Draft:
    found = Draft(table, source, {name: guess_column(own, table) for name, own in table.columns.items()})
    if request.label_by_file:
        found.file_classes = names.name_classes([path.name for path in files])
        classes = np.unique(found.file_classes, return_inverse=True)[1]
        found.label = Label({}, np.unique(classes[table.files], return_inverse=True)[1])
        return found
    column = find_given_label(table, request.label) if request.label else None
    if request.no_label and has_column(table.columns, "label"):
        raise InputError("A run takes the column named `label` for the label. Rename it, or drop --no-label.")
    if not (column or request.no_label):
        column = find_named_label(table, found.columns)
    if column:
        del found.columns[column.name]
    found.pair = find_pair(table, found.columns, column, is_asked_for=request.no_label)
    if request.no_label and not found.pair:
        raise InputError("Without a label, a row must pair a user with an item, two texts or two vectors.")
    is_one_text = source.get("format") == "text" and len(files) == 1
    if not (column or request.no_label or is_one_text) and (column := _guess_label(found)):
        del found.columns[column.name]
        if not names.is_called(column.name, names.RATINGS):
            found.guesses.append(f"The label {column.name} is a guess from its position and values.")
    if column:
        found.label = read_label(column, is_of_pairs=bool(found.pair and not found.pair.content))
    return found


def _guess_label(found: Draft) -> ColumnSample | None:
    has_header, pair = "columns" not in found.source, found.pair
    if not pair:
        return guess_label_of_table(found.table, found.columns, has_header=has_header)
    column = guess_label_of_pairs(found.table, found.columns, pair)
    sides = [found.table.columns[name] for name in (pair.user, pair.item)]
    are_plain_numbers = all(
        own.numbers is not None and not names.mentions(own.name, names.KEYS) for own in sides
    )
    has_time = any(guess.is_time for guess in found.columns.values())
    if has_header and are_plain_numbers and not (pair.is_named or has_time):
        raise LabelNeeded(f"{pair.user} and {pair.item} may be ids or amounts", [column] if column else [])
    return column
