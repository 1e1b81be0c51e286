"""Checks that a job's features match those of the run that it warm-starts from."""

from typing import Any

from evenkeel.jobs.data.features import FIRST_ID_ROW
from evenkeel.jobs.data.preprocessing.fitted_features import FittedFeatures
from evenkeel.jobs.data.preprocessing.labels import LabelEncoder, format_classes
from evenkeel.jobs.spec.features import FeatureSpec
from evenkeel.jobs.spec.models import ModelSpec
from evenkeel.jobs.spec.tasks import TaskSpec
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.formatting import list_rows


def check_model_matches(parent: FittedFeatures, model: ModelSpec) -> None:
    """Raise `InputError` if a feature or a task is gone or has changed. This runs before any data is read."""
    before, specs = list(parent.layout.features), model.inputs()
    differences = [f"the feature {name} is gone" for name in before if name not in specs]
    if not differences and before != [name for name in specs if name in before]:
        differences.append(f"the order of the features was {', '.join(before)}")
    differences += _changed_tasks(parent, model)
    for name in (name for name in specs if name in before):
        was, now = _stored_options(parent, name), _requested_options(specs, name)
        for option in ("kind",) if was["kind"] != now["kind"] else now:
            if was[option] != now[option]:
                differences.append(
                    f"{name}: `{option}` was {_format_value(was[option])}, and is now {_format_value(now[option])}"
                )
    _raise_if_any(parent, differences)


def _changed_tasks(parent: FittedFeatures, model: ModelSpec) -> list[str]:
    differences, tasks = [], model.task_specs()
    for name, task in parent.layout.tasks.items():
        if name not in tasks:
            differences.append(f"the task {name} is gone")
        elif task.loss != tasks[name].loss and {task.loss, tasks[name].loss} != {"mse", "huber"}:
            differences.append(f"the task {name}: `loss` was {task.loss}, and is now {tasks[name].loss}")
        elif (was := _stored_label(parent, name)) != (now := _requested_label(tasks[name])):
            key = next(key for key in was if was[key] != now[key])
            differences.append(
                f"the task {name}: `{key}` was {_format_value(was[key])}, and is now {_format_value(now[key])}; "
                "add another label as a task of its own"
            )
    if (
        not differences
        and parent.layout.tasks
        and next(iter(tasks)) != (name := next(iter(parent.layout.tasks)))
    ):
        differences.append(f"the first task was {name}, and it must stay the first")
    if model.labels() == "tasks" and not parent.layout.tasks and (label := parent.label_encoder.column):
        name, first = next(iter(tasks.items()))
        if not first.is_binary or first.label.column != label.name:
            differences.append(
                f"the first task, {name}, inherits the parent's output, so it must be binary on {label.name}"
            )
    return differences


def _stored_label(parent: FittedFeatures, task: str) -> dict[str, Any]:
    own = parent.task_labels.tasks[task]
    return {
        "label": own.column.name,
        "at_least": own.at_least,
        "positive": own.column.positive or None,
        "given": own.given,
    }


def _requested_label(task: TaskSpec) -> dict[str, Any]:
    own = task.label
    return {
        "label": own.column,
        "at_least": own.at_least,
        "positive": own.positive or None,
        "given": task.given,
    }


def check_data_matches(parent: FittedFeatures, encoder: LabelEncoder, widths: dict[str, int]) -> None:
    differences = [
        f"{name} had {feature.width:,} numbers a row, and now has {widths[name]:,}"
        for name, feature in parent.layout.features.items()
        if feature.kind == "numbers" and feature.width != widths[name]
    ]
    if encoder.classes != parent.classes and not encoder.task:
        new = format_classes([name for name in encoder.classes if name not in parent.classes])
        now = f"the labels now hold {new}" if new else f"are now {format_classes(encoder.classes) or 'none'}"
        differences.append(f"the classes were {format_classes(parent.classes) or 'none'}, and {now}")
    _raise_if_any(parent, differences)


def _stored_options(parent: FittedFeatures, name: str) -> dict[str, Any]:
    feature, column = parent.layout.features[name], parent.columns[name]
    is_bucketed = feature.boundaries is not None
    return {
        "kind": "text" if column.tokens else "number with buckets" if is_bucketed else column.kind,
        "dim": feature.dim,
        "table": feature.table,
        "hash_buckets": (feature.vocabulary_size or 0) - FIRST_ID_ROW if feature.is_hashed else None,
        "tokens": column.tokens,
        "lowercase": column.lowercase,
        "encoder or pooling": _describe_pooling(feature.pooling),
        "normalize: log": feature.signed_log,
        "buckets": feature.boundaries,
        "history.rows": parent.histories[name].rows if name in parent.histories else None,
    }


def _requested_options(specs: dict[str, FeatureSpec], name: str) -> dict[str, Any]:
    spec = specs[name]
    options: dict[str, Any] = {
        "kind": "number with buckets" if spec.buckets else spec.kind,
        "dim": spec.dim,
        "table": spec.table,
        "hash_buckets": specs[spec.table or name].hash_buckets,
        "encoder or pooling": _describe_pooling("none" if spec.encoder == "lstm" else spec.pooling),
        "normalize: log": spec.normalize == "log",
        "history.rows": spec.history and spec.history.rows,
    }
    if spec.kind == "text":
        options |= {"tokens": spec.tokens, "lowercase": spec.lowercase}
    if isinstance(spec.buckets, list):
        options["buckets"] = spec.buckets
    return options


def _describe_pooling(pooling: str) -> str:
    return "in sequence" if pooling == "none" else pooling


def _format_value(value: Any) -> str:
    return "not set" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _raise_if_any(parent: FittedFeatures, differences: list[str]) -> None:
    if differences:
        heading = f"The job does not fit the features in {parent.folder}, which it starts from:"
        advice = "Undo these changes, or remove train.init_from to train from scratch."
        raise InputError("\n".join([heading, *list_rows(differences), advice]))
