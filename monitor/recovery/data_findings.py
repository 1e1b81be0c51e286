"""Picks the findings about the data that can explain a diagnosed fault. They are evidence, and decide nothing."""

from collections.abc import Iterable, Sequence

from evenkeel.monitor.common.formatting import EMPTY_CELL
from evenkeel.monitor.journal.events import DataFinding
from evenkeel.monitor.recovery.diagnosis import Diagnosis
from evenkeel.monitor.recovery.protocols import BadRow, DataShift

_MAX_CITED = 3
# A model that has trained for longer has shown that it can take what all files have in common.
_FIRST_STEPS = 50
_LARGE_VALUES = {"scale", "outlier"}
_DEGENERATE_VALUES = {"missing", "constant"}
_OTHER_LOSS = {"distribution", "unknown_ids", "label_rate"}


def cite_findings(
    findings: Iterable[DataFinding], diagnosis: Diagnosis, step_files: Sequence[str]
) -> list[str]:
    """Return a sentence of evidence for each finding whose kind, column and files all fit the diagnosis.

    `step_files` are the files that the failing step's rows come from, over all ranks.
    """
    cited = [finding for finding in findings if _can_explain(finding, diagnosis, step_files)]
    return [
        f"A finding from before training can explain it ({finding.kind}{', waived' if finding.waived else ''}): "
        f"{finding.message.removesuffix('.')}."
        for finding in cited[:_MAX_CITED]
    ]


def _can_explain(finding: DataFinding, diagnosis: Diagnosis, step_files: Sequence[str]) -> bool:
    if diagnosis.shift:
        return _explains_shift(finding, diagnosis.shift)
    kinds, is_early = _kinds_that_can_cause(diagnosis), diagnosis.step <= _FIRST_STEPS
    rows = diagnosis.named_rows
    if rows:
        return any(_explains_row(finding, row, kinds, is_early=is_early) for row in rows)
    is_in_place = not set(finding.files).isdisjoint(step_files) if finding.files else is_early
    return finding.kind in kinds and is_in_place


def _kinds_that_can_cause(diagnosis: Diagnosis) -> set[str]:
    fault = diagnosis.fault
    match diagnosis.cause:
        case "data" if diagnosis.bad_rows and not diagnosis.bad_range:
            return _LARGE_VALUES
        case "data":
            return _LARGE_VALUES | _DEGENERATE_VALUES | (set() if fault.is_fatal else _OTHER_LOSS)
        case "model" if fault.kind != "out_of_range":
            return _LARGE_VALUES | _DEGENERATE_VALUES
        case "divergence" if fault.detector == "collapse":
            return _LARGE_VALUES | {"label_rate", "sorted"}
        case "divergence":
            return _LARGE_VALUES
    return set()


def _explains_row(finding: DataFinding, row: BadRow, kinds: set[str], *, is_early: bool) -> bool:
    if not _concerns(finding, row.file):
        return False
    if row.column is None:
        return finding.kind in kinds and (bool(finding.files) or is_early)
    # The experiments have found the column at fault, which rules out the others.
    if finding.column != row.column:
        return False
    if row.value == EMPTY_CELL:
        return finding.kind == "missing"
    return finding.kind in kinds - {"missing"}


def _explains_shift(finding: DataFinding, shift: DataShift) -> bool:
    """A finding explains a shift if it begins or ends there, or is about the same column in the same file."""
    if finding.kind == "sorted":
        return _concerns(finding, shift.file) and finding.column in (None, shift.column)
    if finding.kind not in _LARGE_VALUES | _DEGENERATE_VALUES | _OTHER_LOSS | {"leak"}:
        return False
    is_here, was_before = shift.file in finding.files, shift.previous_file in finding.files
    return is_here != was_before or (is_here and finding.column == shift.column)


def _concerns(finding: DataFinding, file: str) -> bool:
    return not finding.files or file in finding.files
