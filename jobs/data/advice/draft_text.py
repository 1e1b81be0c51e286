"""A drafted job as a commented job file."""

import json
import re
from typing import Any

from evenkeel.jobs.data.advice.drafting import Draft, Guess, words_of
from evenkeel.jobs.data.sources.wide import MAX_FEATURES
from evenkeel.jobs.spec.patterns import is_pattern

_USER_WORDS = {"user", "uid", "userid", "customer", "query", "qtext", "question", "history", "age", "gender"}


def job_text(draft: Draft, name: str, files: str) -> str:
    used = [column for column, guess in draft.columns.items() if guess.options][:MAX_FEATURES]
    time = next((column for column, guess in draft.columns.items() if guess.is_time), None)
    lines = [
        "# Drafted by `evenkeel init` from the first rows of the data. These are guesses: read them over.",
        f"name: {_flow(name)}",
        "ranks: 1",
        "",
        "data:",
        "  # Paths are relative to this file. A glob, a folder or a list works too.",
        *_source_and_label(draft, files),
        "  # A random tenth is held out.",
        "  validation: 0.1",
        *[f"  # Or the latest rows: validation: {_flow({'share': 0.1, 'by_time': time})}"] * bool(time),
        "",
        "model:",
        "  # Remove any column that is only known after the label is.",
        *(_classifier(draft, used) if draft.has_many_classes or len(used) == 1 else _towers(draft, used)),
        *(
            f"  # Left out: {_flow(column)} ({guess.note})"
            for column, guess in draft.columns.items()
            if column not in used
        ),
        "  embedding_dim: 16",
        "  layers: [64, 32]",
        "",
        "train:",
        "  epochs: 3",
        "  batch_size: 256",
        "  optimizer: {kind: adam, learning_rate: 2e-3}",
    ]
    return "\n".join(lines) + "\n"


def _classifier(draft: Draft, used: list[str]) -> list[str]:
    return [
        "  kind: classifier",
        "  features:",
        *(_feature(column, draft.columns[column]) for column in used),
    ]


def _towers(draft: Draft, used: list[str]) -> list[str]:
    user = [column for column in used if set(words_of(column)) & _USER_WORDS]
    if not user or user == used:
        user = used[: len(used) // 2]
    return [
        "  # Two towers. One describes who asks, the other what is offered: move the features to where they belong.",
        "  kind: dssm",
        "  user:",
        *(_feature(column, draft.columns[column]) for column in user),
        "  item:",
        *(_feature(column, draft.columns[column]) for column in used if column not in user),
    ]


def _source_and_label(draft: Draft, files: str) -> list[str]:
    source = {"files": files, **draft.source}
    lines = ["  # The file seems to have no header, so its columns are named here."] * ("columns" in source)
    if not draft.label:
        return [
            *lines,
            "  # No column looks like a label, so all these rows count as positive. Add the negative ones:",
            "  train:",
            f"    - {_flow(source | {'label': 1})}",
            f"    # - {_flow(source | {'files': 'NEGATIVES', 'label': 0})}",
        ]
    return [
        *lines,
        f"  train: {_flow(source if draft.source else files)}",
        "  # What the model predicts."
        + " `at_least` or `positive` says which values count as positive." * (not draft.has_many_classes),
        f"  label: {_flow(draft.label if len(draft.label) > 1 else draft.label['column'])}",
    ]


def _feature(column: str, guess: Guess) -> str:
    is_plain = not is_pattern(column) and column != "<<"
    options = guess.options | ({} if is_plain else {"column": column})
    key = _quoted(column if column != "<<" else "_<<")
    return f"    {key}: {_flow(options if len(options) > 1 else options['kind'])}  # {guess.note}"


def _flow(value: Any) -> str:
    """On one line, and so that it reads back as the same value."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_flow, value)) + "]"
    if isinstance(value, str):
        return _quoted(re.sub(r"\$(?=\{\w+\})", "$$", value))
    return repr(value).removesuffix(".0")


def _quoted(text: str) -> str:
    if re.fullmatch(r"(\.\./|[A-Za-z_/])[\w./-]*", text, re.ASCII) and text.lower() not in (
        "null",
        "true",
        "false",
    ):
        return text
    quoted = json.dumps(text, ensure_ascii=False)
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in quoted)
