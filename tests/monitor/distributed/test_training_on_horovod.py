"""Whole runs. On two ranks a sum has only one order, so both engines must give the very same weights."""

import shutil

import pytest

from support.common import brief, evenkeel, events_of, small_job, summary_of
from support.engines import needs_horovod

pytestmark = needs_horovod


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return small_job(tmp_path_factory.mktemp("job"), ranks=2, recovery={"mode": "rollback"})


@pytest.fixture(scope="module")
def undisturbed(job):
    evenkeel("run", job, "--run-dir", job.parent / "undisturbed", "--engine", "mpi")
    return job.parent / "undisturbed"


@pytest.fixture(scope="module")
def rolled_back(job):
    folder = job.parent / "rolled-back"
    evenkeel("run", job, "--run-dir", folder, "--engine", "horovod", "--inject", "nan-prediction@28:1")
    return folder


def test_a_rollback_on_horovod_ends_with_the_undisturbed_weights(undisturbed, rolled_back):
    summary = summary_of(rolled_back)
    assert (summary["engine"], brief(summary)) == ("horovod", [(28, "transient", "rollback")])
    assert (summary["incidents"][0]["rank"], summary["incidents"][0]["restored_step"]) == (1, 20)
    assert summary["weights_sha256"] == summary_of(undisturbed)["weights_sha256"]
    assert summary["metrics"] == summary_of(undisturbed)["metrics"]


def test_each_engine_resumes_what_the_other_began(job, undisturbed, rolled_back, tmp_path):
    for began, engine in ((undisturbed, "horovod"), (rolled_back, "mpi")):
        folder = shutil.copytree(began, tmp_path / engine)
        evenkeel("run", job, "--run-dir", folder, "--engine", engine, "--set", "train.max_steps=80")
        assert [event.step for event in events_of(folder, "training")] == [0, 60]
        assert (summary_of(folder)["engine"], summary_of(folder)["step"]) == (engine, 80)
    on_horovod, on_mpi = (summary_of(tmp_path / engine)["weights_sha256"] for engine in ("horovod", "mpi"))
    assert on_horovod == on_mpi != summary_of(undisturbed)["weights_sha256"]
