"""The scalars as TensorBoard's own reader sees them."""

import math
import sys
from types import ModuleType

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from evenkeel.monitor.journal import events
from support.monitoring import ended, rollback, running, window
from support.processes import wait_until

ON = {"tensorboard": True}


@pytest.fixture(autouse=True)
def reader_without_tensorflow(monkeypatch):
    """TensorBoard's switch for its build without TensorFlow, which saves ten seconds of importing."""
    monkeypatch.setitem(sys.modules, "tensorboard.compat.notf", ModuleType("notf"))


def read_curves(run_folder):
    reader = EventAccumulator(str(run_folder / "tensorboard"), tensor_size_guidance={"scalars": 0}).Reload()
    return {
        tag: [(point.step, make_ndarray(point.tensor_proto).item()) for point in reader.Tensors(tag)]
        for tag in reader.Tags()["tensors"]
    }


def window_with_loss(first, loss):
    return window(first, first + 9, loss_mean=[loss, loss + 1])


def evaluated(step, auc):
    return events.Evaluated(step=step, metrics={"validation": {"auc": auc}})


def test_steps_that_a_rollback_or_a_resume_discarded_are_gone(tmp_path):
    with running(tmp_path, metrics=ON) as run:
        run.publish(
            window_with_loss(1, 4),
            evaluated(10, 0.75),
            window_with_loss(11, 50),
            window_with_loss(21, 60),
            evaluated(30, 0.5),
        )
        run.publish(rollback(31, 10), window_with_loss(11, 3), window_with_loss(21, 70), ended("failed"))
    assert read_curves(tmp_path)["loss_by_rank/0"] == [(10, 4), (20, 3), (30, 70)]
    with running(tmp_path, step=20, metrics=ON) as run:
        run.publish(window_with_loss(21, 2), ended())
    found = read_curves(tmp_path)
    assert found["train/loss"] == [(10, 4.5), (20, 3.5), (30, 2.5)]
    assert found["validation/auc"] == [(10, 0.75)]


def test_scalars_can_be_read_while_the_run_goes_on_and_are_finite(tmp_path):
    with running(tmp_path, metrics=ON) as run:
        run.publish(evaluated(0, math.nan), window(1, 10, loss_mean=[None, 2.0]))
        found = wait_until(lambda: (tmp_path / "tensorboard").exists() and read_curves(tmp_path))
    assert found["train/loss"] == found["loss_by_rank/1"] == [(10, 2)]
    assert not {"validation/auc", "loss_by_rank/0"} & found.keys()


def test_each_layer_has_a_curve_of_the_update_ratios_that_were_measured(tmp_path):
    ratios = {"tower/größe 1": 0.25, "table": math.inf}
    with running(tmp_path, metrics=ON) as run:
        run.publish(window(1, 10, update_ratios=ratios), window(11, 20))
    found = {tag: curve for tag, curve in read_curves(tmp_path).items() if tag.startswith("update_ratio")}
    assert found == {"update_ratio/tower/größe 1": [(10, 0.25)]}


def test_a_large_run_gets_no_chart_for_each_rank(tmp_path):
    with running(tmp_path, metrics=ON) as run:
        run.publish(window(1, 10, ranks=64))
    assert {tag.partition("/")[0] for tag in read_curves(tmp_path)} == {"train"}


def test_a_folder_that_cannot_be_written_costs_only_the_scalars(tmp_path, caplog):
    (tmp_path / "tensorboard").write_text("in the way")
    with running(tmp_path, metrics=ON) as run:
        run.publish(window(1, 10))
        assert run.scrape().values("step") == [10]
    assert "Could not write TensorBoard scalars" in caplog.text
