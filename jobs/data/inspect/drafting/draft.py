"""Decides what job a table calls for, and checks that decision against a sample of the rows."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from evenkeel.jobs.data.inspect.drafting import evidence, names
from evenkeel.jobs.data.inspect.drafting.columns import Guess, guess_column, guess_id
from evenkeel.jobs.data.inspect.drafting.evidence import Baseline
from evenkeel.jobs.data.inspect.drafting.label import (
    Label,
    LabelNeeded,
    find_given_label,
    find_named_label,
    guess_label_of_pairs,
    guess_label_of_table,
    read_label,
)
from evenkeel.jobs.data.inspect.drafting.pairs import Pair, find_pair, is_determined_by
from evenkeel.jobs.data.inspect.drafting.sample import MAX_CLASSES, ColumnSample, TableSample, take_sample
from evenkeel.jobs.data.inspect.drafting.text_layout import guess_text_options
from evenkeel.jobs.data.sources.column_patterns import MAX_FEATURES
from evenkeel.jobs.spec.data import Files
from evenkeel.monitor.common.errors import InputError

ENOUGH_ROWS = 200
"""With fewer rows, that a baseline finds nothing says little."""
LITTLE_OVERLAP = 0.1
"""Below this recall of token overlap, a matcher must learn which tokens go together."""

# Just below the AUC at which the data checks report a leak, so that a draft is not rejected by its own gate.
_LEAK_AUC = 0.985
_LEAK_AUC_OF_FEW_ROWS, _FEW_ROWS, _MIN_LEAK_ROWS = 0.998, 100, 10


@dataclass(frozen=True)
class Request:
    """What the user said about the label. At most one field is set."""

    label: str | None = None
    label_by_file: bool = False
    no_label: bool = False


@dataclass
class Draft:
    table: TableSample
    source: dict[str, Any]
    """The source's options other than its files."""
    columns: dict[str, Guess]
    """Every column but the label's."""
    label: Label | None = None
    file_classes: list[str] = field(default_factory=list)
    """The class of each file, if the files are the label."""
    pair: Pair | None = None
    """The two sides of a `dssm`. Without them the model is a classifier."""
    ranks_items: bool = False
    baseline: Baseline | None = None
    guesses: list[str] = field(default_factory=list)
    """What was decided by position or by values alone, in sentences."""
    doubts: list[str] = field(default_factory=list)
    """What speaks against the draft, in sentences."""

    @property
    def used(self) -> list[str]:
        return [name for name, guess in self.columns.items() if guess.options]

    def leave_out(self, name: str, reason: str) -> None:
        self.columns[name] = Guess({}, reason)


def draft(files: list[Path], options: Files, request: Request) -> Draft:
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
        _check(found)
    except LabelNeeded as error:
        advice = ["--label COLUMN", "--no-label if each row is a user and an item, or a good pair"]
        if len(files) > 1:
            advice.append("--label-by-file if each file holds one class")
        unnamed = (
            " The file has no header, so its columns are c1, c2 and so on." if "columns" in source else ""
        )
        raise InputError(f"{options.files[0]}: {error}.{unnamed}\nAdd {'; or '.join(advice)}.") from None
    if not request.label_by_file and len({path.name for path in files if names.is_split_name(path.name)}) > 1:
        if len(set(names.name_classes([path.name for path in files]))) > 1:
            found.doubts.append("Files named like training and test sets are all read as training rows.")
    return found


def _decide(files: list[Path], table: TableSample, source: dict[str, Any], request: Request) -> Draft:
    found = Draft(table, source, {name: guess_column(own, table) for name, own in table.columns.items()})
    if request.label_by_file:
        found.file_classes = names.name_classes([path.name for path in files])
        classes = np.unique(found.file_classes, return_inverse=True)[1]
        found.label = Label({}, np.unique(classes[table.files], return_inverse=True)[1])
        return found
    column = find_given_label(table, request.label) if request.label else None
    if not (column or request.no_label):
        column = find_named_label(table, found.columns)
    if column:
        del found.columns[column.name]
    found.pair = find_pair(table, found.columns, is_asked_for=request.no_label)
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


def _check(found: Draft) -> None:
    """Leave out what gives the label away, choose between the models that fit the layout, and measure a baseline."""
    label = found.label
    is_one_class = label is not None and len(label.class_sizes) < 2
    if label and is_one_class and not (found.pair and label.classes.max() == 1):
        raise LabelNeeded(f"{label.options.get('column', 'the label')} is the same in all rows", [])
    for name in found.used:
        if found.table.columns[name].is_yes_or_no and names.is_called(name, names.EVENTS | names.LABELS):
            found.leave_out(name, "another outcome, which is not known in advance")
    if label and not is_one_class:
        _leave_out_leaks(found, label)
        _find_coded_ids(found, label)
    for name in found.used[MAX_FEATURES:]:
        found.leave_out(name, f"beyond the first {MAX_FEATURES:,} features")
    if not found.used:
        listed = "; ".join(f"{name}: {guess.note}" for name, guess in list(found.columns.items())[:5])
        raise InputError(f"No column could be a feature. {listed}".strip())
    if found.pair and not {found.pair.user, found.pair.item} <= set(found.used):
        found.pair = None
    if label and not is_one_class:
        _check_prediction(found, label)
    elif found.pair:
        _check_ranking(found, found.pair)
    else:
        found.doubts.append("All rows are of one class, so a run is rejected until you add the other's file.")
    if pair := found.pair:
        if not pair.is_named:
            found.guesses.append(
                f"That a row pairs {pair.user} with {pair.item} is a guess from their values."
            )
        for name in set(found.used) - {pair.user, pair.item} if pair.content else ():
            found.leave_out(name, f"{found.columns[name].note}; only {pair.user} and {pair.item} are matched")
    if found.baseline and not found.baseline.has_learned:
        is_small = found.table.size < ENOUGH_ROWS
        found.doubts.append(
            "There are too few rows to check the draft."
            if is_small
            else "The baseline does no better than chance."
        )


def _leave_out_leaks(found: Draft, label: Label) -> None:
    rows = np.sort(label.class_sizes)[-5:].min()
    if rows < _MIN_LEAK_ROWS:
        return
    for name in found.used:
        if found.columns[name].kind == "numbers":
            continue
        column, guess = found.table.columns[name], found.columns[name]
        if evidence.label_aucs(column, guess, label.classes, 1)[0] < _LEAK_AUC:
            continue
        auc = min(evidence.label_aucs(column, guess, label.classes))
        if auc >= (_LEAK_AUC if rows >= _FEW_ROWS else _LEAK_AUC_OF_FEW_ROWS):
            found.leave_out(name, f"gives the label away: alone it has an AUC of {auc:.3f}")


def _find_coded_ids(found: Draft, label: Label) -> None:
    """Turn whole numbers into ids where the exact value predicts the label and its size does not."""
    noise = 1 / np.sqrt(min(label.class_sizes.min(), 2048))
    for name in found.used:
        column, guess = found.table.columns[name], found.columns[name]
        if (
            guess.kind == "number"
            and column.is_whole
            and column.reads_as_ids
            and len(column.ids) > MAX_CLASSES
        ):
            if evidence.gain_as_ids(column, label.classes) > noise:
                found.columns[name] = guess_id(column)


def _check_prediction(found: Draft, label: Label) -> None:
    table, pair = found.table, found.pair
    features = [(table.columns[name], found.columns[name]) for name in found.used]
    is_text = pair is not None and pair.content == "text"
    groups = table.columns[pair.user].codes if pair and is_text else np.arange(table.size)
    found.baseline = baseline = evidence.logistic_regression(features, label.classes, groups)
    if pair and len(label.class_sizes) > 2:
        found.pair = None
    elif pair and is_text:
        # Two texts may be a question and an answer, or the title and the body of one review.
        overlap = evidence.overlap_auc(table.columns[pair.user], table.columns[pair.item], label.classes)
        if (overlap.has_learned and overlap.value > baseline.value) or (
            pair.is_named and not baseline.has_learned
        ):
            found.baseline = overlap
        elif not pair.is_named or not overlap.has_learned:
            found.pair = None
    elif pair and label.is_rating and not baseline.has_learned and table.size >= 5 * ENOUGH_ROWS:
        found.doubts.append(
            "The ids do not predict the rating, so the draft ranks the well-rated items instead."
        )
        _check_ranking(found, pair)
    elif not pair and found.guesses and not baseline.has_learned and table.size >= 5 * ENOUGH_ROWS:
        column = table.columns[label.options["column"]]
        raise LabelNeeded("the other columns do not predict the one that looks like the label", [column])
    if (
        "at_least" in label.options
        and not label.is_rating
        and len(table.columns[label.options["column"]].ids) > 2
    ):
        found.guesses.append("Evenkeel has no regression model, so the label is cut in two at its median.")
    if baseline.metric == "auc" and baseline.has_learned and baseline.value >= _LEAK_AUC:
        aucs = {own.name: evidence.label_aucs(own, guess, label.classes)[0] for own, guess in features}
        strongest = ", ".join(sorted(aucs, key=lambda name: -aucs[name])[:3])
        found.doubts.append(f"Together the features may give the label away. The strongest are {strongest}.")


def _may_be_outcome(found: Draft, column: ColumnSample, *sides: ColumnSample) -> bool:
    return (
        not found.label and column.holds_classes and not any(is_determined_by(column, own) for own in sides)
    )


def _check_ranking(found: Draft, pair: Pair) -> None:
    found.ranks_items = True
    user, item = (found.table.columns[name] for name in (pair.user, pair.item))
    if not pair.content:
        for name in found.used:
            column = found.table.columns[name]
            if found.columns[name].kind == "number" and not any(
                is_determined_by(column, own) for own in (user, item)
            ):
                found.leave_out(name, "describes neither the user nor the item, so it may be an outcome")
        if others := [
            name for name in found.used if _may_be_outcome(found, found.table.columns[name], user, item)
        ]:
            found.guesses.append(f"Every row counts as a click. If {others[0]} is the outcome, add --label.")
        found.baseline = evidence.popularity(item)
        return
    found.baseline = evidence.overlap_ranking(user, item, pair.content)
    if pair.content == "text" and found.baseline.value < LITTLE_OVERLAP:
        found.doubts.append("The texts share few tokens. To write one from the other, use a seq2seq model.")
