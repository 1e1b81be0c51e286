"""The generator and the scoring of the benchmark of judgement. Nothing here trains."""

import csv

import numpy as np
import pytest

from benchmarks.judgement import datasets, private_api
from benchmarks.judgement.cases import draw_case, kind_of
from benchmarks.judgement.faults import KINDS, Fault
from benchmarks.judgement.jobs import FAMILIES, MAX_STEPS, MIN_STEPS, SCRIPTS
from benchmarks.judgement.report import print_report
from benchmarks.judgement.scoring import Outcome
from evenkeel.jobs.job_file import load_job

BAD_ROW = Fault("one row", ("data",), {"train-03.csv": frozenset({7})})


@pytest.fixture
def stand_ins(monkeypatch, tmp_path):
    """Generated rows take the place of the real data sets, which need not be at hand."""
    population = datasets.Population(np.random.default_rng(0), "normal")
    monkeypatch.setattr(datasets, "read_movielens", lambda: population.draw_clicks(100_836, 0.5))
    monkeypatch.setattr(datasets, "read_magic", lambda: population.draw_clicks(19_020, 0.35))
    monkeypatch.setattr(datasets, "SHAKESPEARE", tmp_path / "input.txt")


def summary(*incidents, state="finished", **metrics):
    return {"state": state, "metrics": {"validation": metrics or {"auc": 0.8}}, "incidents": list(incidents)}


def incident(cause, action, rank=None, line=None):
    rows = [{"file": "logs/train-03.csv", "line": line, "column": "x"}] if line else []
    return {"cause": cause, "action": action, "rank": rank, "rows": rows}


def healthy(guarded, off=None):
    return Outcome(0, "mlp", "a job", None, guarded, off or summary())


def faulty(guarded, fault=BAD_ROW):
    return Outcome(1, "nan-rows", "a job", fault, guarded, summary(), summary())


def changed_lines(path, twin):
    with path.open() as own, twin.open() as other:
        pairs = zip(csv.reader(own), csv.reader(other), strict=True)
        return {line for line, (left, right) in enumerate(pairs, 1) if left != right}


def test_forty_seeds_hold_every_kind_and_a_tenth_of_the_faults_need_two_ranks():
    assert {kind_of(seed) for seed in range(0, 40, 2)} == set(FAMILIES)
    faults = [kind_of(seed) for seed in range(1, 40, 2)]
    assert set(faults) == set(KINDS)
    assert faults.count("wrong-rank") == 2


@pytest.mark.parametrize("seed", range(40))
def test_a_job_is_valid_and_differs_from_its_twin_in_the_guilty_lines_alone(seed, stand_ins, tmp_path):
    case = draw_case(seed)
    digest = case.job.write(tmp_path / "job")
    assert MIN_STEPS <= case.job.steps <= MAX_STEPS
    if case.job.traits.family not in SCRIPTS:
        assert load_job(tmp_path / "job" / "job.yaml", []).seed == case.job.config["seed"]
    assert (case.fault is not None) == (seed % 2 == 1)
    if case.fault:
        assert case.clean_twin.write(tmp_path / "twin") != digest
        for path in (tmp_path / "job").glob("*.csv"):
            twin, guilty = tmp_path / "twin" / path.name, case.fault.lines.get(path.name, set())
            if not guilty:
                assert path.read_bytes() == twin.read_bytes()
                continue
            changed = changed_lines(path, twin)
            # A value of zero survives a change of unit.
            assert changed <= guilty
            assert len(changed) > 0.99 * len(guilty)


def test_a_seed_gives_the_same_files_each_time(tmp_path):
    assert draw_case(1).job.write(tmp_path / "first") == draw_case(1).job.write(tmp_path / "second")


def test_every_detector_is_off():
    assert set(private_api.detectors_off()["detectors"].values()) == {"off"}


@pytest.mark.parametrize(
    ("guarded", "misses"),
    [
        (summary(), []),
        (summary(incident("shift", "notice")), []),
        (summary(incident("divergence", "rollback"), auc=0.81), []),
        (summary(incident("divergence", "rollback")), ["needless action"]),
        (summary(auc=0.794), ["worse than with the detectors off"]),
        (summary(incident("divergence", "stop"), state="failed"), ["lost", "needless action"]),
    ],
)
def test_a_healthy_job_is_set_against_the_detectors_off(guarded, misses):
    assert healthy(guarded).misses == misses


def test_without_an_auc_one_percent_of_the_loss_is_tolerated():
    assert not healthy(summary(auc=None, logloss=2.019), summary(logloss=2.0)).is_worse
    assert healthy(summary(mse=2.021), summary(mse=2.0)).is_worse


@pytest.mark.parametrize(
    ("guarded", "misses"),
    [
        (summary(incident("data", "quarantine", line=7), incident("shift", "notice")), []),
        (summary(incident("data", "quarantine", line=8)), ["innocent rows"]),
        (summary(incident("data", "quarantine"), incident("divergence", "rollback")), ["wrong cause"]),
        (summary(incident("shift", "notice")), ["wrong cause"]),
        (summary(auc=0.79), ["silent"]),
        (summary(auc=0.77), ["silent", "damaged"]),
        (summary(auc=float("nan")), ["silent", "damaged"]),
    ],
)
def test_a_faulty_job_needs_the_right_cause_and_guilty_rows(guarded, misses):
    assert faulty(guarded).misses == misses


def test_a_hardware_fault_needs_the_right_rank():
    fault = Fault("a rank", ("hardware",), rank=1)
    assert faulty(summary(incident("hardware", "restart", rank=1)), fault).has_right_cause
    assert not faulty(summary(incident("hardware", "restart", rank=0)), fault).has_right_cause


def test_the_report_counts_harmless_silence_apart_and_not_as_right(capsys):
    print_report([healthy(summary(auc=0.79)), faulty(summary())])
    report, harmless = capsys.readouterr().out.split("Silent, but within 0.005")
    assert "| mlp | 1 | 0 | 1 | 0 | 0 |" in report
    assert "-0.0100 (seed 0)" in report
    assert "| nan-rows | 1 | 0 | 1 | 0 | 0 | 0 | 0 |" in report
    assert "seed 1" in harmless
    assert "seed 1" not in report
