"""A finished run whose files are damaged is repaired by the same command, or refused with a way forward."""

import errno
import shutil

import pytest

from evenkeel.jobs.spec.loading import load_stored_job
from evenkeel.monitor.checkpoints.directory import CheckpointDirectory
from evenkeel.monitor.checkpoints.selection import choose_checkpoint
from evenkeel.monitor.checkpoints.stored import StoredCheckpoint
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.common.storage import copy_path
from evenkeel.monitor.open_run import read_exit_status
from support.common import summary_of, train_here
from support.compatibility import RELEASED, unpacked
from support.daily import hourly_job, launch_without_ranks

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    job = hourly_job(
        folder, range(2), checkpoint={"every_steps": 10, "probation_steps": 5, "incremental": True}
    )
    train_here(job, folder / "run")
    return job


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished.parent / "run", tmp_path / "run")


@pytest.mark.parametrize("lost", ["shards-00000.bin", "good", ""])
def test_a_finished_run_that_lacks_part_of_its_model_makes_it_again(finished, run, lost):
    weights, last = summary_of(run)["weights_sha256"], run / "checkpoints" / "step-00000020"
    (last / lost).unlink() if lost else shutil.rmtree(last)
    train_here(finished, run)
    StoredCheckpoint(last).verify()
    assert CheckpointDirectory(last.parent).is_good(20) and summary_of(run)["weights_sha256"] == weights
    status, output = launch_without_ranks(finished, run)
    assert status == 0 and "Nothing to do" in " ".join(output.split())


@pytest.mark.parametrize("name", ["identity.json", "job.yaml", "features/features.json"])
def test_a_cut_file_is_restored(finished, run, name):
    whole = (run / name).read_bytes()
    (run / name).write_bytes(whole[: len(whole) // 2])
    assert launch_without_ranks(finished, run)[0] == 0
    assert (run / name).read_bytes() == whole


def test_a_resume_makes_the_copies_that_an_earlier_release_did_not(tmp_path):
    run = unpacked(RELEASED[0], tmp_path) / "run"
    train_here(tmp_path / "job.yaml", run, "train.max_steps=32")
    for name in ("recovery.json", "features/features.json"):
        assert copy_path(run / name).read_bytes() == (run / name).read_bytes()


def test_an_identity_that_is_lost_is_refused_with_a_way_forward(finished, run):
    (identity := run / "identity.json").unlink()
    with pytest.raises(InputError, match=r"is missing. To resume the run, copy .*identity.json.copy"):
        launch_without_ranks(finished, run)
    copy_path(identity).rename(identity).write_text("{")
    with pytest.raises(InputError, match="Restore it from a backup, or start a new run"):
        launch_without_ranks(finished, run)
    # Without it, inference would not know how the run has read its files.
    with pytest.raises(InputError, match=r"identity.json cannot be read.*If you remove it"):
        load_stored_job(run / "job.yaml")
    identity.unlink()
    assert load_stored_job(run / "job.yaml")


def test_a_run_that_stops_early_fails_if_its_best_model_was_dropped(finished, tmp_path, monkeypatch):
    run, publish, dropped = tmp_path / "run", CheckpointDirectory.publish, []
    settings = [
        "train.epochs=50",
        "train.evaluate_every_steps=2",
        "train.early_stopping.patience=1",
        "train.optimizer.learning_rate=0.05",
    ]

    def keep_only_the_first_best(directory, step):
        if directory.path(step).parent.name == "best" and directory.steps():
            dropped.append(step)
            raise OSError(errno.EDQUOT, "Disk quota exceeded")
        publish(directory, step)

    with monkeypatch.context() as patch:
        patch.setattr(CheckpointDirectory, "publish", keep_only_the_first_best)
        summary = train_here(finished, run, *settings)
    assert dropped and (summary["state"], read_exit_status(RunFolder(run))) == ("failed", 4)
    assert f"of step {dropped[-1]}, is not in" in summary["message"]
    assert "--from-step" in summary["next_steps"][-1]["text"]
    with pytest.raises(InputError, match="its save failed"):
        choose_checkpoint(RunFolder(run))

    summary = train_here(finished, run, *settings, from_step=int(summary["message"].split()[-1]))
    assert summary["state"] == "finished"
    best = choose_checkpoint(RunFolder(run))
    assert best.step == dropped[-1]
    shutil.rmtree(best.path)
    with pytest.raises(InputError, match="has finished, but its best model"):
        launch_without_ranks(finished, run, *settings)
