"""Renders a drafted job as a commented job file."""

import json
import math
import re
from typing import Any

from evenkeel.jobs.data.inspect.draft import Draft, Guess
from evenkeel.jobs.data.sources.column_patterns import MAX_FEATURES
from evenkeel.jobs.spec.features import is_pattern

_SMALL_TABLE_ROWS, _ENOUGH_STEPS = 10_000, 400
_LAYERS = ["  embedding_dim: 16", "  layers: [64, 32]"]
_RANKING = [
    "  # No row is negative, so each row's item learns to outrank the other items of its batch.",
    "  loss: softmax",
    *_LAYERS,
]


def render_job(draft: Draft, name: str, files: str) -> str:
    used = [column for column, guess in draft.columns.items() if guess.options][:MAX_FEATURES]
    time = next((column for column, guess in draft.columns.items() if guess.is_time), None)
    by_time = {"share": 0.1, "by_time": time}
    left_out = {column: guess.note for column, guess in draft.columns.items() if column not in used}
    lines = [
        "# Drafted by `evenkeel init` from the first rows of the data. These are guesses: read them over.",
        f"name: {_to_yaml(name)}",
        "ranks: 1",
        "",
        "data:",
        "  # Paths are relative to this file. A glob, a folder or a list works too.",
        *_data_lines(draft, files),
        "  # A random tenth is held out.",
        "  validation: 0.1",
        *([f"  # Or the latest rows: validation: {_to_yaml(by_time)}"] if time else []),
        "",
        "model:",
        "  # Remove any column that is only known after the label is.",
        *(_dssm_lines(draft, used) if draft.user else _classifier_lines(draft, used)),
        *(f"  # Left out: {_to_yaml(column)} ({note})" for column, note in left_out.items()),
        *(_RANKING if draft.ranks_items else _LAYERS),
        "",
        "train:",
        *_train_lines(draft),
        "",
        "accept:",
        "  # A finding in the data, such as a file in another unit, rejects the run. `waive` lists intended ones.",
        "  data: true",
    ]
    return "\n".join(lines) + "\n"


def describe_draft(draft: Draft) -> str:
    """Say what was drafted, and how to get something else."""
    if draft.ranks_items:
        advice = "" if draft.label else " If a column holds the outcome, draft it anew with --label COLUMN."
        return f"a recommender that ranks items, with every row as a click.{advice}"
    model = "a recommender" if draft.user else "a classifier"
    if not draft.label:
        return (
            f"{model}, but no column looks like a label. "
            "Add a file of negative rows to it, or draft it anew with --label COLUMN."
        )
    target = draft.label["column"]
    if "at_least" in draft.label:
        target = f"whether {target} is at least {_to_yaml(draft.label['at_least'])}"
    elif "positive" in draft.label:
        target = f"whether {target} is {draft.label['positive']}"
    return f"{model} that predicts {target}."


def _train_lines(draft: Draft) -> list[str]:
    """Choose the train section. A small table needs small batches and many epochs, which would overfit a log's ids."""
    batch = 32 if not draft.user and draft.rows < _SMALL_TABLE_ROWS else 256
    max_epochs = 10 if draft.ranks_items else 3 if draft.user else 100
    epochs = min(max(math.ceil(_ENOUGH_STEPS * batch / draft.rows), 3), max_epochs)
    learning_rate = "1e-2" if draft.ranks_items else "2e-3"
    return [
        f"  epochs: {epochs}",
        f"  batch_size: {batch}",
        f"  optimizer: {{kind: adam, learning_rate: {learning_rate}}}",
        *(["  early_stopping: {patience: 2}"] if draft.ranks_items else []),
    ]


def _classifier_lines(draft: Draft, used: list[str]) -> list[str]:
    features = [_feature_line(column, draft.columns[column]) for column in used]
    return ["  kind: classifier", "  features:", *features]


def _dssm_lines(draft: Draft, used: list[str]) -> list[str]:
    user = [column for column in draft.user if column in used]
    # A tower's first id names its items, so a category must not come before the item itself.
    item = sorted((name for name in used if name not in user), key=lambda name: -draft.columns[name].ids)
    return [
        "  # Two towers. One describes the user or query, the other the item: move the features to where they belong.",
        "  kind: dssm",
        "  user:",
        *(_feature_line(column, draft.columns[column]) for column in user),
        "  item:",
        *(_feature_line(column, draft.columns[column]) for column in item),
    ]


def _data_lines(draft: Draft, files: str) -> list[str]:
    source = {"files": files, **draft.source}
    lines = []
    if "columns" in source:
        lines.append("  # The file seems to have no header, so its columns are named here.")
    train = f"  train: {_to_yaml(source if draft.source else files)}"
    if draft.ranks_items and not draft.label:
        return [*lines, "  # No column looks like a label, so every row counts as a click.", train]
    if not draft.label:
        return [
            *lines,
            "  # No column looks like a label, so all these rows count as positive. Add the negative ones:",
            "  train:",
            f"    - {_to_yaml(source | {'label': 1})}",
            f"    # - {_to_yaml(source | {'files': 'NEGATIVES', 'label': 0})}",
        ]
    hint = "" if draft.has_many_classes else " `at_least` or `positive` says which values count as positive."
    label = draft.label if len(draft.label) > 1 else draft.label["column"]
    return [*lines, train, f"  # What the model predicts.{hint}", f"  label: {_to_yaml(label)}"]


def _feature_line(column: str, guess: Guess) -> str:
    is_plain = not is_pattern(column) and column != "<<"
    options = guess.options | ({} if is_plain else {"column": column})
    key = _quote(column if column != "<<" else "_<<")
    return f"    {key}: {_to_yaml(options if len(options) > 1 else options['kind'])}  # {guess.note}"


def _to_yaml(value: Any) -> str:
    """Format a value as YAML on one line, so that it reads back as the same value."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_to_yaml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_to_yaml, value)) + "]"
    if isinstance(value, str):
        return _quote(re.sub(r"\$(?=\{\w+\})", "$$", value))
    return repr(value).removesuffix(".0")


def _quote(text: str) -> str:
    is_keyword = text.lower() in ("null", "true", "false")
    if re.fullmatch(r"(\.\./|[A-Za-z_/])[\w./-]*", text, re.ASCII) and not is_keyword:
        return text
    quoted = json.dumps(text, ensure_ascii=False)
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in quoted)
