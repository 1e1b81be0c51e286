"""Checks a draft against its sample, and corrects the guesses that the rows contradict."""

import numpy as np
import pyarrow as pa

from evenkeel.jobs.data.inspect.drafting import evidence, names
from evenkeel.jobs.data.inspect.drafting.columns import guess_id
from evenkeel.jobs.data.inspect.drafting.draft import ENOUGH_ROWS, LITTLE_OVERLAP, Draft
from evenkeel.jobs.data.inspect.drafting.label import Label, LabelNeeded
from evenkeel.jobs.data.inspect.drafting.pairs import Pair, is_determined_by
from evenkeel.jobs.data.inspect.drafting.sample import MAX_CLASSES
from evenkeel.jobs.data.sources.column_patterns import MAX_FEATURES
from evenkeel.monitor.common.errors import InputError

# Just below the AUC at which the data checks report a leak, so that a draft is not rejected by its own gate.
_LEAK_AUC = 0.985
_LEAK_AUC_OF_FEW_ROWS, _FEW_ROWS, _MIN_LEAK_ROWS = 0.998, 100, 10
# With so many rows, a baseline that learns nothing overrules a guess.
_ROWS_TO_OVERRULE = 1000


def check_draft(found: Draft) -> None:
    """Drop the features that leak the label, choose between the models that fit the layout, and measure a baseline."""
    label = found.label
    is_one_class = label is not None and len(label.class_sizes) < 2
    if label and is_one_class and not (found.pair and label.classes.max() == 1):
        raise LabelNeeded(f"{label.options.get('column', 'the label')} is the same in all rows", [])
    for name in found.used:
        if found.table.columns[name].is_yes_or_no and names.is_called(name, names.EVENTS | names.LABELS):
            found.drop_column(name, "another outcome, which is not known in advance")
    if label and not is_one_class:
        _find_coded_ids(found, label)
        _drop_leaks(found, label)
        _check_later_outcomes(found, label)
    for name in found.used:
        column = found.table.columns[name]
        if pa.types.is_map(column.cells.type) and not column.has_small_weights:
            found.guesses.append(
                f"The weights of {name} are large, so its ids are pooled by a weighted mean."
            )
    for name in found.used[MAX_FEATURES:]:
        found.drop_column(name, f"beyond the first {MAX_FEATURES:,} features")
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
        found.doubts.append("All rows are of one class. Add the other class, or the run is rejected.")
    if pair := found.pair:
        if not pair.is_named:
            found.guesses.append(
                f"{pair.user} and {pair.item} are taken for the user and the item. This is a guess from their values."
            )
        for name in set(found.used) - {pair.user, pair.item} if pair.content else ():
            found.drop_column(
                name, f"{found.columns[name].note}; only {pair.user} and {pair.item} are matched"
            )
    if found.baseline and not found.baseline.has_learned:
        is_small = found.table.size < ENOUGH_ROWS
        found.doubts.append(
            "There are too few rows to check the draft."
            if is_small
            else "The baseline does no better than chance."
        )


def _drop_leaks(found: Draft, label: Label) -> None:
    rows = np.sort(label.class_sizes)[-5:].min()
    if rows < _MIN_LEAK_ROWS:
        return
    for name in found.used:
        column, guess = found.table.columns[name], found.columns[name]
        # One item is no reason to drop a whole vector, or a list that may be all that there is to learn from.
        if guess.kind == "numbers" or (guess.kind == "ids" and _holds_measurements(found, name)):
            continue
        if evidence.label_aucs(column, guess, label.classes, 1)[0] < _LEAK_AUC:
            continue
        auc = min(evidence.label_aucs(column, guess, label.classes))
        if auc >= (_LEAK_AUC if rows >= _FEW_ROWS else _LEAK_AUC_OF_FEW_ROWS):
            found.drop_column(name, f"leaks the label: alone it has an AUC of {auc:.3f}")


def _holds_measurements(found: Draft, name: str) -> bool:
    column = found.table.columns[name]
    is_map = pa.types.is_map(column.cells.type)
    return (is_map and bool((column.weights % 1 > 0).any())) or (not column.ids and len(found.used) == 1)


def _check_later_outcomes(found: Draft, label: Label) -> None:
    """Find columns that follow from the label, as a purchase follows a click. In a plain table they may be causes."""
    for name in found.used:
        if evidence.implies_positive(found.table.columns[name], label.classes):
            if found.pair:
                found.drop_column(name, "set only in positive rows, so it may follow from the label")
            else:
                found.doubts.append(
                    f"{name} is set only in positive rows. Remove it if it follows from the label."
                )


def _find_coded_ids(found: Draft, label: Label) -> None:
    """Turn whole numbers into ids where the exact value predicts the label and its size does not."""
    noise = 1 / np.sqrt(min(label.class_sizes.min(), 2048))
    for name in found.used:
        column, guess = found.table.columns[name], found.columns[name]
        may_be_id = guess.kind == "number" and column.is_whole and column.reads_as_ids
        if (
            may_be_id
            and len(column.ids) > MAX_CLASSES
            and evidence.gain_as_ids(column, label.classes) > noise
        ):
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
        if overlap.has_learned:
            is_matched = pair.is_named or overlap.value > baseline.value
        else:
            is_matched = pair.is_named and not baseline.has_learned
        if is_matched:
            found.baseline = overlap
        else:
            found.pair = None
    elif pair and label.is_rating and not baseline.has_learned and table.size >= _ROWS_TO_OVERRULE:
        found.doubts.append(
            "The ids do not predict the rating, so the draft ranks the well-rated items instead."
        )
        _check_ranking(found, pair)
    elif not pair and found.guesses and not baseline.has_learned and table.size >= _ROWS_TO_OVERRULE:
        column = table.columns[label.options["column"]]
        raise LabelNeeded("the other columns do not predict the one that looks like the label", [column])
    is_cut = "at_least" in label.options and len(table.columns[label.options["column"]].ids) > 2
    if is_cut and not label.is_rating:
        found.guesses.append(
            "The label is made binary at its median. For a regression, see docs/how-to/ranking.md."
        )
    is_near_perfect = baseline.metric == "auc" and baseline.has_learned and baseline.value >= _LEAK_AUC
    if is_near_perfect and len(features) > 1:
        aucs = {own.name: evidence.label_aucs(own, guess, label.classes)[0] for own, guess in features}
        strongest = ", ".join(sorted(aucs, key=lambda name: -aucs[name])[:3])
        found.doubts.append(f"Together the features may leak the label. The strongest are {strongest}.")


def _check_ranking(found: Draft, pair: Pair) -> None:
    found.ranks_items = True
    user, item = (found.table.columns[name] for name in (pair.user, pair.item))
    if not pair.content:
        for name in found.used:
            column = found.table.columns[name]
            if column in (user, item) or is_determined_by(column, user) or is_determined_by(column, item):
                continue
            if found.columns[name].kind == "number":
                found.drop_column(name, "describes neither the user nor the item, so it may be an outcome")
            elif column.holds_classes and not found.label:
                found.guesses.append(f"Every row counts as a click. If {name} is the outcome, add --label.")
        found.baseline = evidence.popularity(item)
        return
    found.baseline = evidence.overlap_ranking(user, item, pair.content)
    if pair.content == "text" and found.baseline.value < LITTLE_OVERLAP:
        found.doubts.append("The texts share few tokens. To write one from the other, use a seq2seq model.")
