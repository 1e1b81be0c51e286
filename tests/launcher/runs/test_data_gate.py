"""Data findings in whole runs and commands: rejecting, waiving, and the inputs of a trained model."""

import json

import numpy as np
import pytest
import tensorflow as tf
import yaml

from evenkeel.jobs.job_file import load_job
from evenkeel.monitor.common.errors import InputError
from support.common import events_of, summary_of, train_here
from support.daily import launch_without_ranks
from support.findings import FEATURES, changed, day, log, write_files
from support.inference import command

CENTS = changed("price", lambda prices: 100 * prices)
WAIVER = "accept.waive=[{kind: scale, column: price}]"


def with_promo(columns, promo=0):
    return columns | {"promo": np.full(len(columns["label"]), promo)}


def write_job(folder, files, promo=0, **train):
    job = {
        "data": {"train": write_files(folder / "logs", [with_promo(own, promo) for own in files])},
        "model": {"kind": "classifier", "features": FEATURES | {"promo": "number"}, "layers": [8]},
        "train": {"batch_size": 256, "optimizer": {"kind": "adam", "learning_rate": 0.02}, **train},
        "accept": {"data": True, "at_least": {"auc": 0.6}},
    }
    (folder / "job.yaml").write_text(yaml.safe_dump(job, sort_keys=False))
    return folder / "job.yaml"


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parent")
    summary = train_here(write_job(folder, day(1)), folder / "run")
    assert (summary["state"], summary["data_findings"], summary["gates"][0]["name"]) == (
        "finished",
        [],
        "accept.data",
    )
    return folder / "run"


def test_a_finding_rejects_the_run_untrained_and_a_waiver_lets_it_train(tmp_path, parent):
    job, run = write_job(tmp_path, day(2, CENTS, [5]), init_from=str(parent)), tmp_path / "run"
    for _ in range(2):
        status, output = launch_without_ranks(job, run)
        summary = summary_of(run)
        assert (status, summary["state"], summary["step"]) == (5, "rejected", 0) and not events_of(
            run, "training"
        )
    (finding,) = summary["data_findings"]
    assert finding["file"] == str(tmp_path / "logs" / "05.parquet") and finding["message"] in output
    with pytest.raises(InputError, match="was rejected"):
        train_here(job, tmp_path / "child", f"train.init_from={run}")

    advice = summary["gates"][0]["message"].split("`")[1].replace(": ", "=", 1)
    summary = train_here(job, run, advice, "accept.at_least={}")
    assert (summary["state"], summary["step"], summary["waived_data_findings"]) == ("finished", 32, [finding])


def test_a_run_that_a_finding_rejected_halfway_is_not_finished_by_a_waiver(tmp_path):
    job, run = write_job(tmp_path, day(1, CENTS, [5])), tmp_path / "run"
    assert (
        train_here(job, run, "accept.data=[leak]", "accept.at_least={}", "train.max_steps=5")["state"]
        == "finished"
    )
    assert launch_without_ranks(job, run, "accept.at_least={}", "train.max_steps=5")[0] == 5
    assert launch_without_ranks(job, run, "train.max_steps=9")[0] == 5
    summary = train_here(job, run, WAIVER, "accept.at_least={}", "train.max_steps=9")
    assert (summary["state"], summary["step"]) == ("finished", 9)


def test_excluding_the_file_ends_the_finding(tmp_path):
    job, run = write_job(tmp_path, day(1, CENTS, [2])), tmp_path / "run"
    assert launch_without_ranks(job, run)[0] == 5
    summary = train_here(job, run, exclude=["02.parquet"])
    assert (summary["state"], summary["data_findings"]) == ("finished", [])


def test_check_gives_todays_numbers_and_the_findings(tmp_path, parent):
    job = write_job(tmp_path, day(2, CENTS), init_from=str(parent))
    printed = command("check", job, status=5).out
    mean = 100 * np.mean([own["price"] for own in day(2)])
    assert f"price   number   mean {mean:.4g}," in printed and "as in the parent" in printed
    assert "scale: price: median" in printed and "would be rejected" in printed
    result = json.loads(command("check", job, "--json", "--set", "accept.data=false").out)
    assert [(own["kind"], own["column"]) for own in result["data_findings"]] == [("scale", "price")]
    assert result["rows"] == {"train": 8100, "validation": 900}
    assert result["profile"]["train"]["columns"]["price"]["mean"] == pytest.approx(mean)


def test_new_inputs_are_compared_with_training(tmp_path, parent):
    one_user = log(5) | {"user": np.full(1500, "u1"), "age": np.full(1500, 30.0)}
    for name, columns in {"sound": log(5), "request": one_user}.items():
        assert (
            "finding"
            not in command("predict", parent, write_files(tmp_path / name, [with_promo(columns)])).err
        )
    cents = write_files(tmp_path / "cents", [with_promo(CENTS(log(5)))])
    assert "scale: price: median" in command("predict", parent, cents).err
    (finding,) = json.loads(command("evaluate", parent, cents, "--json").out)["data_findings"]
    assert (finding["kind"], finding["column"]) == ("scale", "price") and "in training" in finding["message"]


def test_a_column_that_was_constant_changes_no_prediction(tmp_path, parent):
    same, other = (
        command("predict", parent, write_files(tmp_path / str(n), [with_promo(log(5), n)])) for n in (0, 500)
    )
    assert same.out == other.out and "constant: promo: 0 in every row in training, 500" in other.err
    command("export", parent, "-o", tmp_path / "model")
    serve = tf.saved_model.load(str(tmp_path / "model")).signatures["serving_default"]
    specs = serve.structured_input_signature[1]
    same, other = (
        serve(
            **{
                name: tf.constant(with_promo(log(5, 9), n)[name].tolist(), own.dtype)
                for name, own in specs.items()
            }
        )
        for n in (0, 500)
    )
    assert same and all(np.array_equal(same[name], other[name]) for name in same)


def test_a_warm_start_learns_on_where_a_constant_column_changes(tmp_path, parent):
    job = write_job(tmp_path, day(2), promo=500, init_from=str(parent))
    summary = train_here(job, tmp_path / "run", "accept.data=false")
    assert [(own["kind"], own["column"]) for own in summary["data_findings"]] == [("constant", "promo")]
    assert not summary["incidents"] and summary["metrics"]["validation"]["auc"] > 0.7
    promo = json.loads((tmp_path / "run" / "features" / "features.json").read_text())["features"][-1]
    assert (promo["center"], promo["scale"], promo["constants"]) == ([0], [500], [])


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("accept.data=[leaks]", "'leaks' is not true, false or a kind of finding"),
        ("accept.waive=[{}]", "say which findings are intended"),
        ("accept.waive=[{colum: price}]", "column"),
    ],
)
def test_a_wrong_gate_is_refused(tmp_path, setting, message):
    with pytest.raises(InputError, match=message):
        load_job(write_job(tmp_path, day(1, size=1)), [setting])
