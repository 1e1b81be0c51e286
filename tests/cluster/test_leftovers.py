import time
from pathlib import Path

import psutil
import pytest

from support_cluster import blamed, finish, program, rank_process, stand_ins, while_alive


def segments_of(run):
    while_mapped = (Path(found.path) for found in rank_process(run, 0).memory_maps())
    return [path for path in while_mapped if "_segment." in path.name]


@pytest.mark.parametrize("mpirun", [None, "mpirun.openmpi"])
def test_a_killed_mpirun_leaves_no_shared_memory_and_takes_no_other_jobs(tmp_path, mpirun):
    run, other, began = tmp_path / "run", tmp_path / "other", time.monotonic()
    settings = {"ranks": 2, "cluster": {"mpirun": program(mpirun)} if mpirun else {}}
    with (
        stand_ins(run, "wait@7:0", **settings) as launcher,
        stand_ins(other, "wait@7:0", **settings) as second,
    ):
        for process, folder in ((launcher, run), (second, other)):
            while_alive(process, (folder / "fired-wait@7:0").exists)
            while_alive(process, (folder / "logs/rank-0.log").exists)
        ours, theirs = segments_of(run), segments_of(other)
        assert len(ours) == len(theirs) == 2 and all(map(Path.exists, ours))
        # The launcher looks for them at intervals of a tenth of its age.
        time.sleep(0.5 + (time.monotonic() - began) / 4)
        psutil.Process(launcher.pid).children()[0].kill()
        finish(launcher)
        assert blamed(run) == [("crash", None, "restart")]
        assert not any(map(Path.exists, ours)) and all(map(Path.exists, theirs))
        (other / "go").touch()
        finish(second)
