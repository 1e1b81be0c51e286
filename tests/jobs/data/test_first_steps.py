"""What a new user meets first: a draft that suits the data, and a next step after a mistake."""

import io
import re
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import pytest

from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.data.findings.report import DataReport
from evenkeel.jobs.data.inspect.overview import describe_data
from evenkeel.jobs.job_file import load_job
from evenkeel.jobs.spec.accept import AcceptSpec
from evenkeel.launcher.cli import main
from evenkeel.launcher.commands.data import init
from evenkeel.launcher.runs.gates import _check_metric_gates
from evenkeel.monitor.common.errors import InputError
from support.common import ROOT, evenkeel
from support.data import write_csv

ROWS = np.arange(180)
SIZES = {"length": ROWS // 60 + ROWS % 7 / 10, "has_spots": ROWS % 2, "width": ROWS % 11 / 4}
PURCHASES = {"customer": ROWS % 13, "product": ROWS % 17}


def drafted(folder, columns):
    write_csv(
        folder / "rows.csv", {name: list(np.asarray(cells).tolist()) for name, cells in columns.items()}
    )
    init(str(folder / "rows.csv"), folder / "job.yaml")
    return load_job(folder / "job.yaml")


@pytest.mark.parametrize(
    ("name", "values"), [("target", [0, 1, 2]), ("digit", [3, 5, 8]), ("species", ["a", "b", "c"])]
)
def test_a_table_with_classes_gets_a_classifier_and_enough_steps(tmp_path, name, values):
    job = drafted(tmp_path, SIZES | {name: np.repeat(values, 60)})
    data = Dataset(job)
    assert (job.model.kind, job.data.label.column, data.classes) == ("classifier", name, [*map(str, values)])
    assert data.last_step > 300


def test_a_table_of_customers_is_no_log(tmp_path):
    columns = {"customer_id": ROWS, "customer_type": ROWS % 3, "plan": ["a", "b", "c"] * 60, "left": ROWS % 2}
    job = drafted(tmp_path, columns)
    assert (job.model.kind, job.data.label.column) == ("classifier", "left")


def test_a_threshold_on_a_numeric_label_is_announced(tmp_path, capsys):
    drafted(tmp_path, SIZES | {"target": ROWS % 45 + 0.5})
    assert "predicts whether target is at least 22.5" in capsys.readouterr().out


@pytest.mark.parametrize("label", [{}, {"clicked": [1] * 180}])
def test_clicks_alone_get_a_ranking_loss(tmp_path, label):
    others = {"gender": ROWS % 13 % 2, "shop": ["north", "south"] * 90, "product_price": ROWS % 17 + 5}
    job = drafted(tmp_path, others | PURCHASES | label)
    assert (job.model.loss, list(job.model.user)) == ("softmax", ["customer", "gender", "shop"])
    assert [(name, feature.kind) for name, feature in job.model.item.items()] == [
        ("product", "id"),
        ("product_price", "number"),
    ]
    assert job.train.early_stopping
    data = Dataset(job)
    report = "\n".join(describe_data(job, data, DataReport(job, data)))
    assert "100.0% positive" in report
    assert not re.search("undefined|little to learn", report)


def test_a_log_with_an_outcome_predicts_it(tmp_path):
    job = drafted(tmp_path, PURCHASES | {"returned": ROWS % 2})
    assert (job.model.loss, job.data.label.column) == ("logistic", "returned")


@pytest.mark.parametrize(
    ("given", "advice"),
    [
        ("rows.csv", "evenkeel init rows.csv"),
        ("jobs", "Did you mean jobs/job.yaml?"),
        ("jobs/job.yml", "Did you mean jobs/job.yaml?"),
        ("job.yaml", "evenkeel init DATA_FILE"),
    ],
)
def test_what_is_no_job_file_gets_a_next_step(tmp_path, monkeypatch, given, advice):
    monkeypatch.chdir(tmp_path)
    Path("rows.csv").write_text("a,b\n1,2\n")
    Path("jobs").mkdir()
    Path("jobs/job.yaml").touch()
    with pytest.raises(InputError, match=re.escape(advice)):
        load_job(Path(given))


def test_a_gate_may_name_a_metric_as_it_is_printed():
    accept = AcceptSpec(at_least={"recall@10": 0.2, "validation/AUC": 0.9}, max_drop={"Log Loss": 0.1})
    own = {"validation": {"recall_at_10": 0.3, "auc": 0.8, "logloss": 0.75}}
    gates = _check_metric_gates(accept, own, {"validation": {"logloss": 0.5}})
    assert [(gate.value, gate.passed) for gate in gates] == [(0.3, True), (0.8, False), (0.25, False)]


def test_a_picture_is_no_data(tmp_path):
    with pytest.raises(InputError, match="is an image, which Evenkeel does not read"):
        init(str(ROOT / "docs" / "live-page.png"), tmp_path / "job.yaml")


def test_a_full_disk_is_no_traceback(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["evenkeel", "--version"])
    full = io.TextIOWrapper(io.FileIO("/dev/full", "w"), write_through=True)
    with full, redirect_stdout(full), pytest.raises(SystemExit, match="4"):
        main()
    assert "The output cannot be written: No space left" in capsys.readouterr().err


@pytest.mark.long
def test_a_draft_trains_into_the_folder_that_the_readme_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_csv(Path("clicks.csv"), {name: cells.tolist() for name, cells in PURCHASES.items()})
    init("clicks.csv")
    last = evenkeel("run", "job.yaml", "--set", "train.max_steps=2").stdout.splitlines()[-1]
    assert last == "To use the model: evenkeel recommend runs/clicks --users FILE"
    assert "evenkeel predict runs/clicks " in (ROOT / "README.md").read_text()
