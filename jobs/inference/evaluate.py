"""`evenkeel evaluate`: the scores of training's own evaluation, on any labelled files."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from evenkeel.jobs.data.dataset import Dataset, ValidationSet
from evenkeel.jobs.data.run_dataset import dataset_of_run
from evenkeel.jobs.inference.reading import has_column, header_of, only_column, reason, rows_of, source_of
from evenkeel.jobs.inference.trained_run import TrainedRun
from evenkeel.jobs.spec.data import Source
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.formatting import counted, list_rows
from evenkeel.monitor.common.metric_names import COUNTS, display_name
from evenkeel.monitor.distributed.communicator import SingleProcess

EVALUATION_FORMAT = 1
_MOST_SHOWN_CLASSES = 30


def evaluate(run: TrainedRun, files: Sequence[Path], settings: Sequence[str] = ()) -> dict[str, Any]:
    """What `--json` prints."""
    only = None if run.job.model.windowed() else only_column(run, run.layout.features)
    sources = [_weighted(run, source_of(run, file, settings, only)) for file in files]
    with rows_of(run, sources, labels=True) as rows:
        if unusable := len(rows.set_aside):
            places = [reason(rows.row_errors[key], names_file=True) for key in rows.set_aside[:5].tolist()]
            listed = list_rows(places, unusable)
            if unusable == rows.size:
                raise InputError("\n".join(["No row can be used:", *listed]))
            run.say(
                "\n".join([f"{counted(unusable, 'row')} cannot be used, and count in no score:", *listed])
            )
        predictor = run.model.predictor
        from evenkeel.jobs.evaluation.evaluator import evaluate as evaluate_set

        validation = ValidationSet(rows, rows.size, lambda positions: positions)
        report = evaluate_set(predictor, validation, SingleProcess(), partial(_training_data, run))
        if report.fault:
            raise InputError(f"The model {report.fault.what}.")
        if left_out := int(report.values["left_out_rows"] or 0):
            places = ["{}, line {}".format(*rows.place(key)) for key in report.left_out_keys[:5]]
            heading = (
                f"The model gives NaN or infinity for {counted(left_out, 'row')}, which count in no score:"
            )
            run.say("\n".join([heading, *list_rows(places, left_out)]))
    return {
        "format": EVALUATION_FORMAT,
        "step": run.choice.step,
        "metrics": report.values,
        "unusable_rows": unusable,
        "classes": report.classes,
        "confusion": report.confusion,
    }


def in_words(evaluation: dict[str, Any]) -> list[str]:
    scores = [
        [
            display_name(name),
            "undefined" if value is None else format(value, ",.0f" if name in COUNTS else ".4f"),
        ]
        for name, value in sorted(evaluation["metrics"].items(), key=lambda score: score[0] in COUNTS)
        if value or name != "left_out_rows"
    ]
    classes, confusion = evaluation["classes"], evaluation["confusion"]
    if not confusion:
        return _aligned(scores)
    if len(classes) > _MOST_SHOWN_CLASSES:
        return [*_aligned(scores), "", f"For the confusion matrix of {len(classes)} classes, pass --json."]
    form = ",.0f" if all(float(weight).is_integer() for row in confusion for weight in row) else ",.2f"
    matrix = [
        [name, *(format(weight, form) for weight in row)]
        for name, row in zip(classes, confusion, strict=True)
    ]
    return [*_aligned(scores), "", *_aligned([["true \\ predicted", *classes], *matrix])]


def _aligned(table: list[list[str]]) -> list[str]:
    first, *others = (max(map(len, column)) for column in zip(*table, strict=True))
    return ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], others)]) for row in table]


def _weighted(run: TrainedRun, source: Source) -> Source:
    """A file that is no source of the job, and has the training rows' column of weights, is weighed by it."""
    column = run.job.data.train[0].weight_column
    if not column or "weight_column" in source.model_fields_set or run.job.model.windowed():
        return source
    if not has_column(header_of(run, source), column):
        return source
    run.say(f"The rows of {source.files[0]} are weighed by their column {column}, as in training.")
    return source.model_copy(update={"weight_column": column})


def _training_data(run: TrainedRun) -> Dataset:
    """With the run's own vocabularies, so that its rows mean to the model what they did in training."""
    need = "Recall, NDCG and MRR rank the items of the training files, so restore those as they were."
    try:
        data = dataset_of_run(run.job, run.folder, inherit_from=run.folder.features)
    except InputError as error:
        raise InputError(f"{error} {need}") from None
    if data.layout.features != run.layout.features:
        raise InputError(f"The training files have changed since the run read them. {need}")
    return data
