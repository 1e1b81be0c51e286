"""`train.embedding_optimizer`, against the update rules written out in float64."""

import numpy as np
import pytest

from evenkeel.jobs.optim.optimizer import Optimizer
from evenkeel.jobs.spec.train import EmbeddingOptimizerSpec
from evenkeel.monitor.health.step_stats import pack_slot
from evenkeel.monitor.recovery.state import LearningRateCut, RecoveryState
from support.common import small_job, train_here
from support.daily import refusal, state_at
from support.models import fresh_trainer, rows_of_step

ROWWISE = "train.embedding_optimizer={kind: rowwise_adagrad, learning_rate: 0.2, weight_decay: 0.1}"


def test_each_optimizer_follows_its_own_rule_under_one_schedule_and_one_clipping(tmp_path):
    dense_rule = "train.optimizer={kind: sgd, learning_rate: 0.5, clip_norm: 0.3}"
    trainer = fresh_trainer(small_job(tmp_path), dense_rule, ROWWISE, "train.schedule.warmup_steps=4")
    arrays = trainer.arrays()
    names = [name.removeprefix("weights/table/") for name in arrays if name.startswith("weights/table/")]
    tables = {name: arrays[f"weights/table/{name}"].astype(np.float64) for name in names}
    squares = {name: np.full(len(tables[name]), 1e-4) for name in names}
    dense, norms = trainer.weights.dense.astype(np.float64), []
    for step, cut in enumerate([1, 1, 1, 1, 0.25, 0.25], 1):
        rows = rows_of_step(trainer, step)
        batch = trainer.batcher.batch(step, rows, np.empty(0, np.int64))
        result = trainer.forward_backward(step, batch)
        health, sparse = trainer.measure_health(result, batch, len(rows))
        norms.append(health.gradient_norm / health.weight)
        scale, share = min(1, 0.3 / norms[-1]) / health.weight, cut * min(1, step / 4)
        dense -= 0.5 * share * scale * result.dense_grads
        for name, gradient in zip(names, sparse, strict=True):
            for row, values in zip(gradient.rows, scale * gradient.sums.astype(np.float64), strict=True):
                squares[name][row] += np.mean(values**2)
                adapted = values / (np.sqrt(squares[name][row]) + 1e-7)
                tables[name][row] -= 0.2 * share * (0.1 * tables[name][row] + adapted)
        health = trainer.compute(step, rows)
        trainer.exchange_gradients(pack_slot(health))
        trainer.update(step, cut * trainer.learning_rate(step))
    assert max(norms) > 0.3
    np.testing.assert_allclose(trainer.weights.dense, dense, atol=1e-5)
    for name in names:
        np.testing.assert_allclose(arrays[f"weights/table/{name}"], tables[name], atol=1e-5)
        np.testing.assert_allclose(arrays[f"slots/table/{name}"], squares[name][None, :, None], rtol=1e-4)


@pytest.mark.parametrize("gradient", [1e25, np.nan])
def test_row_wise_adagrad_counts_a_slot_that_it_breaks(gradient):
    optimizer, weights = Optimizer(EmbeddingOptimizerSpec()), np.ones((2, 5), np.float32)
    slots = optimizer.slots_for(weights)
    optimizer.reset(slots)
    optimizer.begin(1, 0.1, 1.0)
    assert optimizer.update(weights, slots, np.float32([[0, 0, gradient, 0, 0]]), np.int32([1]), decays=True)
    assert not np.isfinite(slots[0, 1, 0]) and (weights[0] == 1).all()


def test_the_memory_estimate_counts_one_slot_value_a_row():
    rowwise, plain = (EmbeddingOptimizerSpec(kind=kind).row_bytes(32) for kind in ("rowwise_adagrad", "sgd"))
    assert rowwise / plain == 33 / 32


def test_its_slots_carry_over_to_a_resume_and_a_child_and_its_kind_may_not_change(tmp_path):
    job, run = small_job(tmp_path), tmp_path / "run"
    train_here(job, run, ROWWISE, "train.max_steps=10")
    changed = "the optimizer of the embedding tables"
    assert f"{changed} was rowwise_adagrad, and is now adam" in refusal(job, run)
    warm = f"train.init_from={run}", "train.max_steps=1"
    assert f"{changed} is rowwise_adagrad there and adam here" in refusal(job, tmp_path / "child", *warm)
    train_here(job, tmp_path / "child", ROWWISE, *warm)
    slots = state_at(run, 10)["slots/table/user"]
    assert slots.max() > 1e-4 and np.array_equal(state_at(tmp_path / "child", 0)["slots/table/user"], slots)

    RecoveryState(cuts=[LearningRateCut(from_step=5, factor=0.5)]).save(run / "recovery.json")
    train_here(job, run, ROWWISE, "train.max_steps=11")
    assert RecoveryState.load(run / "recovery.json").cuts
    train_here(job, run, ROWWISE, "train.max_steps=12", "train.embedding_optimizer.learning_rate=0.1")
    assert not RecoveryState.load(run / "recovery.json").cuts
