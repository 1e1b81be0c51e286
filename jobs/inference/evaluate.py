"""`evenkeel evaluate`: the metrics of training's own evaluation, on any labelled files."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from evenkeel.jobs.data.artifacts.inputs import Input
from evenkeel.jobs.data.artifacts.new_rows import NewRows
from evenkeel.jobs.data.artifacts.read_options import ReadOptions
from evenkeel.jobs.data.dataset import ValidationSet
from evenkeel.jobs.data.preprocessing.row_checks import describe_row_errors
from evenkeel.jobs.data.readers.chunk import has_column
from evenkeel.jobs.data.retrieval.candidates import ranked_items
from evenkeel.jobs.data.retrieval.entities import Entities, find_last_rows
from evenkeel.jobs.data.retrieval.seen import SeenItems
from evenkeel.jobs.data.storage.locations import Location
from evenkeel.jobs.inference import reading
from evenkeel.jobs.inference.towers import Towers
from evenkeel.jobs.inference.trained_run import TrainedRun
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.formatting import align_columns, counted, list_rows
from evenkeel.monitor.common.metric_names import POPULARITY, brief_metrics, display_name, is_count
from evenkeel.monitor.distributed.communicator import SingleProcess
from evenkeel.monitor.journal.model_warnings import compare_with_baselines

EVALUATION_FORMAT = 1
_MAX_SHOWN_CLASSES = 30
_SHOWN_UNLESS_ZERO = ("left_out_rows", "unreachable_rows")


def evaluate(run: TrainedRun, files: Sequence[Location], settings: Sequence[str] = ()) -> dict[str, Any]:
    """Return what `--json` prints."""
    column = None if run.job.model.windowed() else reading.single_column(run, run.layout.features)
    options = reading.read_options(run, settings, column, labels=True)
    inputs = [each for file in files for each in reading.find_inputs(run, file, options)]
    inputs = [_inherit_weights(run, each, options) for each in inputs]
    with reading.open_rows(run, inputs, labels=True) as rows:
        if unusable := len(rows.masked_keys):
            details = [*describe_row_errors(list(rows.row_errors.values())[:5], unusable), reading.READ_HINT]
            if unusable == rows.size:
                raise InputError("\n".join(["No row can be used:", *details]))
            run.notify(
                "\n".join([f"The metrics do not count {counted(unusable, 'unusable row')}:", *details])
            )
        findings = reading.report_findings(run, rows)
        predictor = run.model.predictor
        # TensorFlow must not be imported before the run has loaded it quietly.
        from evenkeel.jobs.evaluation.evaluator import evaluate as evaluate_set
        from evenkeel.jobs.evaluation.evaluator import slices_of

        validation = ValidationSet(rows, rows.size, lambda positions: positions)
        report = evaluate_set(
            predictor, validation, SingleProcess(), _RunCandidates(run, rows), run.job.data.slices
        )
        for name in slices_of(run.job.data.slices, run.layout, validation).absent:
            run.notify(f"The input has no column {name}, so there are no slices by it.")
        if report.fault:
            raise InputError(f"The model {report.fault.what}.")
        if nonfinite := int(report.values["left_out_rows"] or 0):
            places = ["{}, line {}".format(*rows.place(key)) for key in report.nonfinite_keys[:5]]
            heading = f"The metrics do not count {counted(nonfinite, 'row')} whose prediction is not finite:"
            run.notify("\n".join([heading, *list_rows(places, nonfinite)]))
    warnings = compare_with_baselines({"the input": report.values})
    for warning in warnings:
        run.notify(str(warning))
    return {
        "format": EVALUATION_FORMAT,
        "step": run.choice.step,
        "metrics": report.values,
        "slices": report.slices,
        "unusable_rows": unusable,
        "classes": report.classes,
        "confusion": report.confusion,
        "data_findings": [finding.summary() for finding in findings],
        "warnings": [warning.model_dump() for warning in (*run.warnings, *warnings)],
    }


def format_evaluation(evaluation: dict[str, Any]) -> list[str]:
    lines = _format_whole_set(evaluation)
    if not (slices := evaluation["slices"]):
        return lines
    shown = [*brief_metrics(evaluation["metrics"]), "rows"]
    rows = [
        [name, *(_format_value(own, values.get(own)) for own in shown)] for name, values in slices.items()
    ]
    return [*lines, "", *align_columns([["slice", *map(display_name, shown)], *rows])]


def _format_value(name: str, value: float | None) -> str:
    return "undefined" if value is None else format(value, ",.0f" if is_count(name) else ".4f")


def _format_whole_set(evaluation: dict[str, Any]) -> list[str]:
    values = evaluation["metrics"]
    baselines = {name: values[POPULARITY + name] for name in values if POPULARITY + name in values}
    metrics = [
        [display_name(name), _format_value(name, values[name])]
        + ([_format_value(name, baselines[name]) if name in baselines else ""] if baselines else [])
        for name in sorted(values, key=is_count)
        if (values[name] or name not in _SHOWN_UNLESS_ZERO)
        and name.removeprefix(POPULARITY) not in baselines.keys() - {name}
    ]
    if baselines:
        metrics.insert(0, ["", "model", "popularity"])
    classes, confusion = evaluation["classes"], evaluation["confusion"]
    if not confusion:
        return align_columns(metrics)
    if len(classes) > _MAX_SHOWN_CLASSES:
        return [
            *align_columns(metrics),
            "",
            f"For the confusion matrix of {len(classes)} classes, pass --json.",
        ]
    digits = 0 if all(float(weight).is_integer() for row in confusion for weight in row) else 2
    matrix = [
        [name, *(f"{n:,.{digits}f}" for n in row)] for name, row in zip(classes, confusion, strict=True)
    ]
    return [*align_columns(metrics), "", *align_columns([["true \\ predicted", *classes], *matrix])]


def _inherit_weights(run: TrainedRun, file: Input, options: ReadOptions) -> Input:
    """Weight a new file's rows by the training files' weight column, if it has that column."""
    if not file.is_new or "weight_column" in options.overrides or run.job.model.windowed():
        return file
    named = sorted({source.weight_column for source in run.job.data.train if source.weight_column})
    columns = [name for name in named if has_column(reading.read_header(run, file), name)]
    if len(columns) > 1:
        raise InputError(f"{file.path} has several weight columns. Pass --read weight_column={columns[0]}.")
    if not columns:
        return file
    run.notify(f"The rows of {file.path} are weighted by their column {columns[0]}, as in training.")
    return replace(file, options=file.options.model_copy(update={"weight_column": columns[0]}))


class _RunCandidates:
    """The items that `recommend` ranks. A model that ranks new items also ranks those of the evaluated rows."""

    def __init__(self, run: TrainedRun, rows: NewRows) -> None:
        self._run, self._rows = run, rows

    def items(self) -> Entities:
        return self._items

    def seen(self, validation: ValidationSet) -> SeenItems:
        return self._towers.catalogue.stored.seen

    @cached_property
    def _towers(self) -> Towers:
        return Towers(self._run)

    @cached_property
    def _items(self) -> Entities:
        towers, spec = self._towers, self._towers.spec
        try:
            items = towers.stored_entities("item")
            if differences := towers.catalogue.differences:
                raise InputError(differences[0])
        except InputError as error:
            need = "Recall, NDCG and MRR rank the items of the training files, so restore those as they were."
            raise InputError(f"{error} {need}") from None
        last = find_last_rows(self._rows, self._run.layout, [spec.item_key_feature])
        return ranked_items(
            spec, items.extended_by(Entities.of_rows(towers.complete("item", self._rows), last))
        )
