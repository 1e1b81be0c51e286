"""Natural faults and awkward healthy data, with nothing injected: the cause, what is named, and the result."""

import numpy as np
import pytest
import yaml

from evenkeel.jobs.examples.clicks import write_csv
from evenkeel.launcher.runs.open import JobRunOpener
from evenkeel.monitor.common.settings import DetectorSettings
from support.common import events_of, train_here
from support.monitoring import data_checked, finding

OFF = [f"recovery.detectors.{name}=off" for name in DetectorSettings.model_fields]
DSSM = {"kind": "dssm", "user": {"user": "id"}, "item": {"item": "id", "x": "number"}, "layers": [16, 8]}
MODEL = """import keras, tensorflow as tf
class Model(keras.Model):
    def __init__(self):
        super().__init__(name="net")
        self.hidden, self.head = keras.layers.Dense(8, "relu", name="hidden"), keras.layers.Dense(1, name="head")
        self.norm = keras.layers.BatchNormalization()
        self.sharpness = self.add_weight(shape=(), initializer="ones", name="sharpness")
    def call(self, inputs, training=False):
        user, item, x = inputs["user"], inputs["item"], inputs["x"][:, None]
        %s
        return self.head(self.hidden(tf.concat([user, item, x], 1)))[:, 0] + extra
def build(features):
    return Model()
"""
LOG_OF_X = "x, extra = 6 * tf.math.log(1 + x / 6), 0"


def clicks(rows, seed=0, bias=-0.5):
    effects, random = np.random.default_rng(9).normal(size=(2, 50)), np.random.default_rng(seed)
    user, item, x = *random.integers(50, size=(2, rows)), random.normal(size=rows)
    logits = effects[0, user] + effects[1, item] + x + bias
    return {
        "user": user,
        "item": item,
        "x": x.round(4),
        "label": (random.logistic(size=rows) < logits).astype(int),
    }


def write_job(folder, files, *, code=None, validation=None, data=None, **train):
    """Write one CSV file for each table of `files`, and a job: a DSSM, or a model with this line of code."""
    for number, columns in enumerate(files):
        write_csv(columns, folder / f"{number:02}.csv")
    write_csv(validation or clicks(4000, seed=99), folder / "validation.csv")
    model = DSSM
    if code:
        (folder / "model.py").write_text(MODEL % code)
        ids, number = {"kind": "id", "dim": 4}, {"kind": "number", "normalize": "none"}
        model = {"kind": "custom", "file": "model.py", "features": {"user": ids, "item": ids, "x": number}}
    job = {
        "data": {"train": "[0-9]*.csv", "validation": "validation.csv", **(data or {})},
        "model": model,
        "train": {"batch_size": 128, "optimizer": {"learning_rate": 0.01}, **train},
        "checkpoint": {"every_steps": 50},
    }
    (folder / "job.yaml").write_text(yaml.safe_dump(job, sort_keys=False))
    return folder / "job.yaml"


def train(job, *overrides, name="run"):
    summary = train_here(job, job.parent / name, *overrides)
    for incident in summary["incidents"]:
        assert incident["evidence"] and all(line in incident["message"] for line in incident["evidence"])
    return summary


def verdicts(summary):
    return [(found["cause"], found["action"]) for found in summary["incidents"]]


def assert_finding(summary, kind, *phrases):
    (found,) = summary["data_findings"]
    assert (found["kind"], found["column"], summary["incidents"]) == (kind, "x", [])
    assert all(phrase in found["message"] for phrase in phrases), found["message"]


def named(summary):
    rows = (row for found in summary["incidents"] for row in found["rows"])
    return [(row["file"].rpartition("/")[2], row["line"], row["column"]) for row in rows]


def auc(summary):
    assert summary["state"] == "finished"
    return summary["metrics"]["validation"]["auc"]


def assert_as_unguarded(job, summary):
    assert summary["weights_sha256"] == train(job, *OFF, name="off")["weights_sha256"]


def test_rare_heavily_weighted_clicks_are_left_alone(tmp_path):
    job = write_job(tmp_path, [clicks(40_000, bias=-8)], data={"balance": True}, batch_size=64)
    summary = train(job)
    assert verdicts(summary) == []
    assert_as_unguarded(job, summary)


def test_a_jump_in_the_label_rate_gets_a_notice_with_its_file(tmp_path):
    files = [clicks(6000, seed, bias=-6 if seed < 4 else 1) for seed in range(7)]
    job = write_job(tmp_path, files, data={"order": "files"})
    summary = train(job)
    assert (verdicts(summary), named(summary)) == ([("shift", "notice")], [("04.csv", 2, "label")])
    assert "label rate changes" in summary["incidents"][0]["message"]
    assert_as_unguarded(job, summary)


def test_labels_that_stop_following_the_features_get_a_notice_with_their_file(tmp_path):
    files = [clicks(10_000, seed, bias=0) for seed in range(5)]
    for columns in files[3:]:
        np.random.default_rng(0).shuffle(columns["label"])
    summary = train(write_job(tmp_path, files, data={"order": "files"}))
    assert (verdicts(summary), named(summary)) == ([("shift", "notice")], [("03.csv", 2, None)])


def test_a_file_that_is_sorted_by_label_is_said_to_be(tmp_path):
    columns = clicks(40_000)
    order = np.argsort(columns["label"], kind="stable")
    job = write_job(
        tmp_path, [{name: own[order] for name, own in columns.items()}], data={"order": "files"}, epochs=2
    )
    summary = train(job)
    assert set(verdicts(summary)) == {("shift", "notice")}
    assert named(summary)[0] == ("00.csv", 2 + int((columns["label"] == 0).sum()), "label")
    assert "sorted by label" in summary["incidents"][0]["message"]
    assert_as_unguarded(job, summary)


@pytest.mark.parametrize("order", ["files", "shuffled"])
def test_a_file_whose_rows_give_nan_is_left_out_by_name(tmp_path, order):
    files = [clicks(2000, seed) for seed in range(8)]
    files[0 if order == "files" else 5]["x"][::2] = -9
    summary = train(write_job(tmp_path, files, code=LOG_OF_X, data={"order": order}, epochs=2))
    assert verdicts(summary) == [("data", "quarantine")]
    assert named(summary) == [("00.csv" if order == "files" else "05.csv", 2, "x")]
    assert (summary["skipped_rows"], summary["learning_rate"]) == (2000, 0.01) and auc(summary) > 0.8


def test_scattered_bad_rows_are_all_named_and_the_proof_is_not_repeated_for_each(tmp_path):
    columns, lines = clicks(10_000), list(range(500, 9000, 700))
    columns["x"][np.array(lines) - 2] = -9
    summary = train(write_job(tmp_path, [columns], code=LOG_OF_X, data={"order": "files"}))
    assert named(summary) == [("00.csv", line, "x") for line in lines]
    assert summary["quarantined_rows"] == len(lines) == 13
    proven = [n for n, found in enumerate(summary["incidents"], 1) if "On fresh weights" in found["message"]]
    assert proven == [1, 2, 4, 8]


def test_a_stretch_in_another_unit_is_left_out_to_the_line(tmp_path):
    columns = clicks(30_000)
    columns["x"][15_050:17_000] = 1e5 + abs(columns["x"][15_050:17_000])
    summary = train(write_job(tmp_path, [columns], code="extra = 0", data={"order": "files"}))
    assert (verdicts(summary), named(summary)) == ([("data", "quarantine")], [("00.csv", 15_052, "x")])
    assert "lines 15052 to 17001" in summary["incidents"][0]["message"] and auc(summary) > 0.8


def test_a_file_or_a_value_that_spoils_the_normalisation_is_named(tmp_path):
    files = [clicks(1000, seed) for seed in range(6)]
    files[4]["x"] *= 1e6
    assert_finding(train(write_job(tmp_path, files)), "scale", "in 04.csv", "flattens")
    files[4]["x"] /= 1e6
    files[1]["x"][70] = 1e9
    assert_finding(
        train(write_job(tmp_path, files), name="outlier"), "outlier", "01.csv, line 72", "flattens"
    )


def test_a_vast_value_in_the_first_step_is_named(tmp_path):
    columns = clicks(3000)
    columns["x"][5] = 1e8
    summary = train(write_job(tmp_path, [columns], code="extra = 0", data={"order": "files"}))
    assert_finding(summary, "outlier", "00.csv, line 7;")


def test_a_column_that_is_lost_from_some_file_on_is_named(tmp_path):
    files = [clicks(1000, seed) for seed in range(6)]
    for columns in files[4:]:
        columns["x"][:] = 0
    summary = train(write_job(tmp_path, files, data={"order": "files"}))
    assert_finding(summary, "constant", "from 04.csv on")


def test_an_outlier_that_would_poison_batch_norm_is_traced_to_its_line(tmp_path):
    columns = clicks(20_000)
    columns["x"][9000] = 1e6
    summary = train(write_job(tmp_path, [columns], code="x, extra = self.norm(x, training=training), 0"))
    assert (verdicts(summary), named(summary)) == ([("data", "quarantine")], [("00.csv", 9002, "x")])
    assert summary["incidents"][0]["detector"] == "statistics_spike" and auc(summary) > 0.8


def test_a_blown_embedding_row_is_traced_to_the_earlier_step_that_did_it(tmp_path):
    columns = clicks(30_000)
    columns["x"][21_000], columns["label"][21_000] = 3000, 1
    code = "u = user[:, 0]; x, extra = tf.tanh(x), (u - tf.stop_gradient(u)) * abs(x[:, 0]) + tf.exp(u) - 1"
    job = write_job(
        tmp_path,
        [columns],
        code=code,
        data={"order": "files"},
        optimizer={"kind": "sgd", "learning_rate": 1.0},
    )
    summary = train(job, "recovery.detectors.gradient_spike=off")
    assert (verdicts(summary), named(summary)) == ([("data", "rollback")], [("00.csv", 21_002, "x")])
    assert summary["learning_rate"] == 1.0 and auc(summary) > 0.8


def test_weights_that_slowly_overflow_are_blamed_with_their_op_and_no_row_is(tmp_path):
    code = "self.add_loss(-0.01 * self.sharpness); e = tf.exp(tf.stop_gradient(self.sharpness) ** 4 + x)"
    code += "; extra = (e / (1 + e))[:, 0]"
    summary = train(write_job(tmp_path, [clicks(20_000)], code=code, epochs=2))
    assert {cause for cause, _ in verdicts(summary)} == {"divergence"}
    assert (named(summary), summary["quarantined_rows"]) == ([], 0) and auc(summary) > 0.8
    assert "in layer net, at " in summary["incidents"][0]["message"]
    assert "model.py, line 10" in summary["incidents"][0]["message"]


def test_a_model_that_dies_in_its_last_steps_does_not_finish_in_silence(tmp_path):
    code = (
        "self.add_loss(-0.01 * self.sharpness); alive = tf.cast(self.sharpness < 1.7, 'float32'); "
        "user, item, x, extra = user * alive, item * alive, x * alive, 0"
    )
    job = write_job(tmp_path, [clicks(10_000)], code=code)
    assert auc(train(job, *OFF, name="off")) == 0.5
    summary = train(job)
    assert verdicts(summary) == [("divergence", "rollback")] and auc(summary) > 0.75


def test_a_bad_validation_file_is_named_with_its_column_and_training_is_left_alone(tmp_path):
    validation = clicks(4000, seed=99)
    validation["x"][:3000] = -9
    summary = train(write_job(tmp_path, [clicks(10_000)], code=LOG_OF_X, validation=validation, epochs=2))
    assert (verdicts(summary), summary["rollbacks"]) == ([("data", "quarantine")], 0)
    assert {(file, column) for file, _, column in named(summary)} == {("validation.csv", "x")}
    assert max(line for _, line, _ in named(summary)) <= 3001
    assert summary["metrics"]["validation"]["left_out_rows"] == 3000 and auc(summary) > 0.78


def test_the_layer_that_went_first_is_named_and_update_ratios_are_journaled(tmp_path):
    # Once the sharpness has grown, the hidden layer alone gets a vast gradient.
    code = (
        "self.add_loss(-0.1 * self.sharpness); extra = 0; k = self.hidden.built and self.hidden.kernel * 1\n"
        "        if self.hidden.built: extra = 1e4 * tf.cast(self.sharpness > 4, 'float32')"
        " * tf.reduce_sum(k - tf.stop_gradient(k))"
    )
    job = write_job(tmp_path, [clicks(25_000)], code=code, optimizer={"kind": "sgd", "learning_rate": 0.2})
    summary = train(job, "recovery.detectors.gradient_spike=off")
    assert summary["incidents"][0]["cause"] == "divergence"
    assert "The layer net/hidden went first" in summary["incidents"][0]["message"]
    first = next(event.update_ratios for event in events_of(tmp_path / "run", "steps"))
    assert first["net/sharpness"] == pytest.approx(0.2 * 0.1, rel=0.01)
    assert {"net/hidden", "net/head", "table/user", "table/item"} <= first.keys()


def test_an_incident_cites_the_finding_about_its_file_and_column_and_no_other(tmp_path, monkeypatch):
    files = [clicks(1280, seed) for seed in range(3)]
    files[1]["x"] = -100 * np.abs(files[1]["x"])
    job = write_job(tmp_path, files, code=LOG_OF_X, data={"order": "files"})
    fitting, elsewhere = (
        finding(column="x", file=str(path), files=[str(path)], message=f"x: 100 times in {path.name}")
        for path in (tmp_path / "01.csv", tmp_path / "02.csv")
    )
    repeats = finding("duplicates", column=None, files=fitting.files, message="rows come twice")
    check = data_checked(elsewhere, repeats, fitting)
    monkeypatch.setattr(JobRunOpener, "_after_launch", lambda self, journal: journal.publish(check))
    incident, *_ = train(job, "recovery.max_quarantined_share=0.5")["incidents"]
    assert (incident["cause"], incident["rows"][0]["file"]) == ("data", fitting.file)
    cited = [line for line in incident["evidence"] if "finding" in line]
    assert cited == ["A finding from before training can explain it (scale): x: 100 times in 01.csv."]


def test_the_findings_of_the_data_check_name_files_and_columns_as_the_diagnosis_does(tmp_path):
    files = [clicks(1280, seed) for seed in range(6)]
    files[3]["x"] = -1000 * np.abs(files[3]["x"])
    summary = train(write_job(tmp_path, files, code=LOG_OF_X, data={"order": "files"}))
    (found,), (incident, *_) = summary["data_findings"], summary["incidents"]
    assert (found["column"], found["file"]) == ("x", incident["rows"][0]["file"])
    assert found["message"] in incident["evidence"][-1]
