import numpy as np
import pytest
import tensorflow as tf
import yaml

from evenkeel.jobs.examples import generated
from evenkeel.jobs.examples.clicks import write_csv
from evenkeel.jobs.models.classifier import reversal_strength, reverse_gradient
from evenkeel.jobs.spec.models.classifier import Adversary
from evenkeel.monitor import InputError
from support.common import EXAMPLES, brief, evenkeel, train_here


def test_many_classes_are_learned_from_text_and_numbers_through_a_nan(tmp_path):
    random = np.random.default_rng(0)
    kinds = random.integers(3, size=1500)
    columns = {
        "said": np.where(kinds == 0, "it goes woof", "it is quiet"),
        "size": (kinds + random.normal(scale=0.15, size=1500)).round(3),
        "animal": np.array(["dog", "ant", "cow"])[kinds],
    }
    write_csv(columns, tmp_path / "animals.csv")
    job = {
        "data": {"train": "animals.csv", "label": "animal", "balance": True},
        "model": {"kind": "classifier", "features": {"said": "text", "size": "number"}, "layers": [16]},
        "train": {"max_steps": 60, "batch_size": 64, "optimizer": {"learning_rate": 0.03}},
    }
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    summary = train_here(tmp_path / "job.yaml", tmp_path / "run", inject=["nan-prediction@9"])
    assert brief(summary) == [(9, "transient", "retry")]
    assert summary["metrics"]["validation"]["accuracy"] > 0.97
    confusion = summary["confusion"]["validation"]
    assert confusion["classes"] == ["ant", "cow", "dog"]
    assert np.trace(confusion["weights"]) == pytest.approx(150 * summary["metrics"]["validation"]["accuracy"])
    evenkeel("report", tmp_path / "run", "-o", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "predicted cow" in page and "Accuracy, validation" in page


def test_reversal_leaves_values_alone_and_turns_the_gradient_round():
    values = tf.constant([[1.5, -2.0]])
    with tf.GradientTape() as tape:
        tape.watch(values)
        passed = reverse_gradient(values, 0.25)
        total = tf.reduce_sum(passed * [4.0, 8.0])
    assert passed.numpy().tolist() == [[1.5, -2.0]]
    assert tape.gradient(total, values).numpy().tolist() == [[-1.0, -2.0]]


@pytest.mark.parametrize(
    ("schedule", "strengths"),
    [("constant", [2, 2, 2]), ("linear", [0, 1, 2]), ("sigmoid", [0, 4 / (1 + np.exp(-5)) - 2, 1.9998])],
)
def test_the_strength_follows_its_schedule(schedule, strengths):
    spec = Adversary(strength=2, schedule=schedule, ramp_steps=10)
    assert [reversal_strength(spec, step, 1000) for step in (1, 6, 500)] == pytest.approx(strengths, abs=1e-4)


@pytest.mark.long
def test_reversal_hides_a_planted_domain_and_the_task_carries_over_to_it(tmp_path):
    generated.shifted(tmp_path, rows=4000)
    job = tmp_path / "job.yaml"
    job.write_text((EXAMPLES / "shifted.yaml").read_text())
    hidden = train_here(job, tmp_path / "hidden")
    plain = train_here(job, tmp_path / "plain", "model.adversary.strength=0", "train.epochs=8")
    assert brief(hidden) == brief(plain) == []
    assert plain["metrics"]["validation"]["domain_auc"] > 0.9
    assert hidden["metrics"]["validation"]["domain_auc"] == pytest.approx(0.5, abs=0.05)
    assert hidden["metrics"]["measured"]["accuracy"] > max(
        0.78, plain["metrics"]["measured"]["accuracy"] + 0.05
    )
    with pytest.raises(InputError, match="needs 2 to 1,000 domains, and the training rows have 1"):
        train_here(job, tmp_path / "one", "data.train.1.domain=simulated")
