"""Renders a draft as a commented job file, and says in words what was drafted and how sure that is."""

import json
import re
from typing import Any

from evenkeel.jobs.data.inspect.drafting.draft import Draft
from evenkeel.jobs.data.inspect.drafting.pairs import divide_columns
from evenkeel.jobs.data.inspect.drafting.settings import Settings, choose_settings
from evenkeel.jobs.spec.features import is_pattern


def render_job(draft: Draft, name: str, files: list[str]) -> str:
    """Return the job file. `files` holds the source's one path, or each file's if the files are the classes."""
    settings = choose_settings(draft)
    unused = {column: guess.note for column, guess in draft.columns.items() if not guess.options}
    lines = [
        "# Drafted by `evenkeel init`. Review it before you run it.",
        *(f"# {line}" for line in describe_confidence(draft)),
        f"name: {_to_yaml(name)}",
        "ranks: 1",
        "",
        "data:",
        "  # Paths are relative to this file. A glob, a folder or a list works too.",
        *_source_lines(draft, files),
        *_validation_lines(draft, settings),
        "",
        "model:",
        "  # Remove any feature that is not known at prediction time, since it would leak the label.",
        *_feature_sections(draft, settings),
        *(
            f"  # Not used: {_to_yaml(column)} ({_printable(note)})"
            for column, note in (unused | draft.table.unusable).items()
        ),
        *_key_lines(settings.model),
        "",
        "train:",
        "  # Early stopping ends the run when the validation metric stops improving. `predict` uses the best step.",
        *_key_lines(settings.train),
        "",
        "accept:",
        "  # Reject the run on a data finding, such as a file in another unit. List expected findings under `waive`.",
        "  data: true",
    ]
    if settings.at_least:
        lines.append("  # Reject the run if the model is hardly better than chance.")
        lines += _key_lines({"at_least": settings.at_least})
    return "\n".join(lines) + "\n"


def describe_draft(draft: Draft) -> str:
    """Say what model was drafted."""
    pair, options = draft.pair, draft.label.options if draft.label else {}
    model = "a classifier" if not pair else "a matcher" if pair.content else "a recommender"
    target = options.get("column")
    if "at_least" in options:
        target = f"{target} is at least {_to_yaml(options['at_least'])}"
    elif "positive" in options:
        target = f"{target} is {options['positive']}"
    if pair and draft.ranks_items:
        rows = f"the rows where {target}" if len(options) > 1 else "every row"
        text = f"{model} that ranks {pair.item} for each {pair.user}, with {rows} as positive."
    elif draft.file_classes:
        text = f"{model} of the classes {', '.join(dict.fromkeys(draft.file_classes))}."
    elif target:
        text = f"{model} that predicts {'whether ' if len(options) > 1 else ''}{target}."
    else:
        text = f"{model}, but no column looks like a label."
    return _printable(text)


def describe_confidence(draft: Draft) -> list[str]:
    """Say how sure the draft is and why, one sentence a line."""
    level = "low" if draft.doubts else "medium" if draft.guesses else "high"
    table, lines = draft.table, [*draft.doubts, *draft.guesses]
    if baseline := draft.baseline:
        rows = f"all {table.size:,} rows" if table.is_whole else f"a sample of {table.size:,} rows"
        metric = baseline.metric.replace("_at_", "@").replace("auc", "AUC")
        lines.append(
            f"Checked on {rows}: {baseline.name} reaches {metric} {baseline.value:.3f}, "
            f"and chance {baseline.chance:.3f}."
        )
    return [f"Confidence: {level}.", *(f"  {_printable(line)}" for line in lines)]


def _key_lines(keys: dict[str, Any]) -> list[str]:
    return [f"  {key}: {_to_yaml(value)}" for key, value in keys.items()]


def _source_lines(draft: Draft, files: list[str]) -> list[str]:
    sources = [{"files": path, **draft.source} for path in files]
    lines = []
    if "columns" in draft.source:
        lines.append("  # The file seems to have no header, so its columns are named here.")
    if draft.file_classes:
        labelled = (own | {"label": name} for own, name in zip(sources, draft.file_classes, strict=True))
        return [*lines, "  train:", *(f"    - {_to_yaml(source)}" for source in labelled)]
    train = f"  train: {_to_yaml(sources[0] if draft.source else files[0])}"
    if draft.label:
        options = draft.label.options
        hint = " `at_least` or `positive` says which values count as positive." if len(options) > 1 else ""
        label = options if len(options) > 1 else options["column"]
        return [*lines, train, f"  # What the model predicts.{hint}", f"  label: {_to_yaml(label)}"]
    if draft.ranks_items:
        return [*lines, "  # There is no label, so every row counts as positive.", train]
    return [
        *lines,
        "  # No column looks like a label, so these rows count as positive. Add a file of negative rows below.",
        "  train:",
        f"    - {_to_yaml(sources[0] | {'label': 1})}",
        f"    # - {_to_yaml(sources[0] | {'files': 'NEGATIVES', 'label': 0})}",
    ]


def _validation_lines(draft: Draft, settings: Settings) -> list[str]:
    lines = [
        "  # The share of the rows that is held out for validation.",
        *_key_lines({"validation": settings.validation}),
    ]
    if time := next((column for column, guess in draft.columns.items() if guess.is_time), None):
        lines.append(
            f"  # To hold out the latest rows instead, use validation: {_to_yaml({'share': 0.1, 'by_time': time})}"
        )
        if draft.ranks_items:
            recency = _to_yaml({"time": time, "half_life": "30d"})
            lines.append(
                f"  # To follow what is popular now, weight rows by their age with recency: {recency}"
            )
    return lines


def _feature_sections(draft: Draft, settings: Settings) -> list[str]:
    def feature_lines(columns: list[str]) -> list[str]:
        return [_feature_line(own, settings.features[own], draft.columns[own].note) for own in columns]

    if not draft.pair:
        return ["  kind: classifier", "  features:", *feature_lines(draft.used)]
    user, item = divide_columns(draft.table, draft.pair, draft.used, ranks_items=draft.ranks_items)
    return [
        "  # A two-tower model. Check that `user` describes the user or query, and `item` the item.",
        "  kind: dssm",
        "  user:",
        *feature_lines(user),
        "  item:",
        *feature_lines(item),
    ]


def _feature_line(column: str, options: dict[str, Any], note: str) -> str:
    is_plain = not is_pattern(column) and column != "<<"
    options = options | ({} if is_plain or "column" in options else {"column": column})
    key = _quote(column if column != "<<" else "_<<")
    return f"    {key}: {_to_yaml(options if len(options) > 1 else options['kind'])}  # {note}"


def _to_yaml(value: Any) -> str:
    """Format a value as YAML on one line, so that it reads back as the same value."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_to_yaml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_to_yaml, value)) + "]"
    if isinstance(value, str):
        return _quote(re.sub(r"\$(?=\{\w+\})", "$$", value))
    return str(value).lower().removesuffix(".0")


def _quote(text: str) -> str:
    is_keyword = text.lower() in ("null", "true", "false")
    if re.fullmatch(r"(\.\./|[A-Za-z_/])[\w./-]*", text, re.ASCII) and not is_keyword:
        return text
    return _printable(json.dumps(text, ensure_ascii=False))


def _printable(text: str) -> str:
    """Escape line breaks and control characters, with which a name could end a comment or drive a terminal."""
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in text)
