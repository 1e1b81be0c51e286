"""Saving, resharding and rolling back over the real engines, with a rank whose shards go through rank 0."""

import os
import subprocess
import sys

import pytest

from support.common import MPIRUN, ROOT
from support.engines import needs_horovod
from support.tables import after_steps, assert_stored

pytestmark = pytest.mark.long


@pytest.mark.parametrize(
    ("engine", "launches"), [("mpi", (4, 3, 1)), pytest.param("horovod", (2,), marks=needs_horovod)]
)
def test_each_launch_goes_on_from_the_shards_of_the_last(tmp_path, engine, launches):
    for number, ranks in enumerate(launches):
        program = [sys.executable, "-m", "support.tables", engine, tmp_path, str(10 * number + 10)]
        done = subprocess.run(
            [*MPIRUN, "--mca", "mpi_yield_when_idle", "1", "-n", str(ranks), *program],
            capture_output=True,
            text=True,
            timeout=300,
            env=os.environ | {"PYTHONPATH": str(ROOT / "tests")},
        )
        assert done.returncode == 0, done.stderr
        assert f"resumed from {10 * number} ['rollback']" in done.stdout
    assert_stored(max(tmp_path.glob("checkpoints/step-*")), after_steps(10 * len(launches)))
