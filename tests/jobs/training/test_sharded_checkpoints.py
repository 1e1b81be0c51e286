"""Jobs whose checkpoints are sharded and incremental: resharding, older run folders, rewinds and warm starts."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from evenkeel.jobs.examples.clicks import ClickLog
from evenkeel.monitor.checkpoints.chain import base_steps
from evenkeel.monitor.checkpoints.stored import StoredCheckpoint
from support.common import events_of, small_job, train_here
from support.compatibility import RELEASED, ROUNDING, unpacked
from support.inference import command
from support.many_runs import train_on_ranks

pytestmark = pytest.mark.long

IN_SHARDS = ("train.tables=sharded", "checkpoint.incremental=true")


def sparse_job(folder, seed=0):
    """Write a job that touches so few rows that most of its checkpoints are increments."""
    return small_job(
        folder,
        ClickLog(rows=6000, users=4000, items=3000, seed=seed).columns(),
        train={"max_steps": 12, "batch_size": 12, "optimizer": {"kind": "adam", "learning_rate": 0.01}},
        checkpoint={"every_steps": 2, "probation_steps": 1},
    )


def state_at(run_dir, step):
    stored = StoredCheckpoint(run_dir / f"checkpoints/step-{step:08d}")
    arrays = {name: np.empty(shape, np.float32) for name, shape in stored.shapes.items()}
    stored.read_into(arrays)
    return arrays


def test_saved_on_four_ranks_it_resumes_on_three_and_on_one_with_its_optimizer_state(tmp_path):
    job, cases = sparse_job(tmp_path), {"whole": (), "shards": IN_SHARDS}
    for ranks, steps in ((4, 4), (3, 8)):
        runs = [(job, tmp_path / name, [*own, f"train.max_steps={steps}"], []) for name, own in cases.items()]
        train_on_ranks(ranks, runs)
    shutil.copytree(tmp_path / "shards", tmp_path / "back")
    summaries = [train_here(job, tmp_path / name, *own) for name, own in (cases | {"back": ()}).items()]
    assert [event.step for event in events_of(tmp_path / "shards", "training")] == [0, 4, 8]
    assert base_steps(tmp_path / "shards/checkpoints/step-00000012") == [0, 2, 4, 6, 8, 10]
    assert len({summary["weights_sha256"] for summary in summaries}) == 1
    whole = load_file(tmp_path / "whole/checkpoints/step-00000012/state.safetensors")
    assert whole["slots/table/user"].any()
    np.testing.assert_equal(state_at(tmp_path / "shards", 12), whole)


@pytest.mark.parametrize("release", RELEASED, ids=lambda release: release.name)
def test_a_released_run_resumes_sharded(tmp_path, release):
    folder = unpacked(release, tmp_path)
    summary = train_here(folder / "job.yaml", folder / "run", "train.max_steps=40", *IN_SHARDS)
    assert (summary["state"], events_of(folder / "run", "training")[-1].step) == ("finished", 30)
    assert (folder / "run/checkpoints/step-00000040/shards-00000.bin").exists()
    found = state_at(folder / "run", 40)
    for name, expected in load_file(folder / "resumed.safetensors").items():
        np.testing.assert_allclose(found[name], expected, rtol=0, atol=ROUNDING, err_msg=name)


@pytest.mark.parametrize("from_step", [8, 0])
def test_a_rewind_goes_back_along_the_chain(tmp_path, from_step):
    job, run = sparse_job(tmp_path), tmp_path / "run"
    first = train_here(job, run, *IN_SHARDS)
    assert (run / "checkpoints/base-00000006").exists()
    again = train_here(job, run, *IN_SHARDS, from_step=from_step)
    assert [event.step for event in events_of(run, "training")] == [0, from_step]
    assert again["weights_sha256"] == first["weights_sha256"]


def test_the_best_model_and_the_copy_of_a_parent_need_no_other_folder(tmp_path):
    jobs, found = [sparse_job(tmp_path / f"day-{day}", day) for day in range(2)], []
    for name, settings in (("whole", ()), ("shards", IN_SHARDS)):
        parent, child = tmp_path / f"{name}-parent", tmp_path / f"{name}-child"
        train_here(jobs[0], parent, *settings, "train.evaluate_every_steps=3")
        train_here(jobs[1], child, *settings, f"train.init_from={parent}", "train.max_steps=2")
        shutil.rmtree(parent / "checkpoints")
        predictions = command("predict", parent, jobs[0].with_name("clicks.csv"), "--best").out
        assert bool(base_steps(max(parent.glob("best/step-*")))) == bool(settings)
        assert bool(base_steps(child / "inherited/checkpoint")) == bool(settings)
        for gone in (parent, child / "checkpoints"):
            shutil.rmtree(gone)
        summary = train_here(jobs[1], child, *settings, f"train.init_from={parent}")
        found.append((predictions, summary["weights_sha256"]))
    assert found[0] == found[1]
