"""Which findings about the data a diagnosis cites."""

from dataclasses import replace
from typing import get_args

import pytest

from evenkeel.monitor.health.faults import Fault
from evenkeel.monitor.journal.events import FindingKind
from evenkeel.monitor.recovery.data_findings import cite_findings
from evenkeel.monitor.recovery.diagnosis import Diagnosis
from evenkeel.monitor.recovery.protocols import BadRange, BadRow, DataShift
from support.monitoring import finding

NAN = Fault(kind="nonfinite", tensor="loss", what="produced NaN")
SPIKE = Fault(kind="spike", tensor="loss", what="the loss jumped")
WHOLE_DAY = {"file": None, "files": []}


def diagnosed(cause, step=300, fault=NAN, **fields):
    return Diagnosis(step=step, fault=fault, cause=cause, **fields)


def bad_row(file="12.csv", column="price", value="1e+30"):
    return diagnosed("data", bad_rows=(BadRow(7, file, 9, column, value),))


def bad_file(fault):
    return diagnosed(
        "data", fault=fault, bad_range=BadRange(range(99), BadRow(0, "12.csv", 2), (2, 100), True, "")
    )


def shift(previous_file, file, column):
    return diagnosed("shift", fault=SPIKE, shift=DataShift(file, 2, column, "", previous_file))


def cited_kinds(diagnosis, step_file="12.csv", **place):
    """By default the findings are about `price` in 12.csv and 13.csv."""
    kinds = get_args(FindingKind)
    return {kind for kind in kinds if cite_findings([finding(kind, **place)], diagnosis, [step_file])}


LARGE = {"scale", "outlier"}
ANY_CHANGE = LARGE | {"missing", "constant", "distribution", "unknown_ids", "label_rate", "leak"}


@pytest.mark.parametrize(
    ("diagnosis", "place", "expected"),
    [
        (bad_row(), {}, LARGE),
        (bad_row(), WHOLE_DAY, LARGE),
        (bad_row(value="(empty)"), {}, {"missing"}),
        (bad_row(column="age"), {}, set()),
        (bad_row(file="03.csv"), {}, set()),
        (bad_row(column=None, value=None), {}, LARGE),
        (bad_row(column=None, value=None), WHOLE_DAY, set()),
        (bad_file(NAN), {}, LARGE | {"missing", "constant"}),
        (bad_file(SPIKE), {}, ANY_CHANGE - {"leak"}),
        (diagnosed("divergence"), {}, LARGE),
        (diagnosed("divergence"), {"step_file": "03.csv"}, set()),
        (diagnosed("divergence", step=3), {"step_file": "03.csv"}, set()),
        (diagnosed("divergence", step=3), WHOLE_DAY, LARGE),
        (diagnosed("divergence"), WHOLE_DAY, set()),
        (
            diagnosed("divergence", fault=replace(SPIKE, detector="collapse")),
            {},
            LARGE | {"label_rate", "sorted"},
        ),
        (diagnosed("model", step=1), WHOLE_DAY, LARGE | {"missing", "constant"}),
        (diagnosed("model", step=1, fault=replace(NAN, kind="out_of_range")), WHOLE_DAY, set()),
        (shift("11.csv", "12.csv", "click"), {}, ANY_CHANGE),
        (shift("13.csv", "14.csv", "price"), {}, ANY_CHANGE),
        (shift("12.csv", "12.csv", "price"), {}, ANY_CHANGE | {"sorted"}),
        (shift("12.csv", "13.csv", "click"), {}, set()),
        (shift("02.csv", "03.csv", "price"), {}, set()),
        (shift("11.csv", "12.csv", "price"), WHOLE_DAY, {"sorted"}),
    ],
)
def test_a_finding_is_cited_only_if_its_kind_column_and_files_fit(diagnosis, place, expected):
    assert cited_kinds(diagnosis, **place) == expected


@pytest.mark.parametrize("cause", ["transient", "hardware", "corruption"])
def test_no_finding_explains_a_fault_of_a_rank(cause):
    assert (
        cited_kinds(diagnosed(cause, step=1)) == cited_kinds(diagnosed(cause, step=1), **WHOLE_DAY) == set()
    )


def test_a_waived_finding_is_cited_as_such_and_no_more_than_three_are():
    findings = [finding(message=f"{number} times.", waived=not number) for number in range(5)]
    first, *others = cite_findings(findings, bad_row(), [])
    assert first == "A finding from before training can explain it (scale, waived): 0 times."
    assert len(others) == 2
