"""The watchdog, the budget and the post-mortem, with a fake clock."""

import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evenkeel.launcher.supervision.attempt import AttemptResult
from evenkeel.launcher.supervision.postmortem import Failure, check_oom_kill, diagnose_failure
from evenkeel.launcher.supervision.rank_output import RankOutput
from evenkeel.launcher.supervision.restarts import RestartPolicy
from evenkeel.launcher.supervision.watchdog import Watchdog
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.common.settings import RecoverySettings
from evenkeel.monitor.journal.crashes import report_crash
from evenkeel.monitor.journal.events import Crashed, Heartbeat
from evenkeel.monitor.journal.heartbeats import oom_kills

KILLED = Failure("crash", [1], "rank 1 was killed")


class Watch:
    def __init__(self, ranks, has_stepped=True):
        self.now = 0.0
        settings = RecoverySettings(hang_seconds=10, phase_seconds={"saving": 100, "evaluating": 100})
        self.watchdog = Watchdog(ranks, settings, lambda: self.now)
        if has_stepped:
            self.watchdog.record_steps()

    def spend(self, seconds, *positions):
        """Each rank sends its (phase, collectives) each second, or nothing if that is None. Return the first hang."""
        for _ in range(seconds):
            self.now += 1
            for rank, position in enumerate(positions):
                if position:
                    self.watchdog.record_heartbeat(
                        Heartbeat(rank=rank, step=5, phase=position[0], collectives=position[1])
                    )
            if hang := self.watchdog.check():
                return hang
        return None


@given(st.integers(2, 8), st.integers(0, 7), st.sampled_from(["training", "evaluating", "saving"]))
def test_the_rank_furthest_behind_is_named_wherever_the_others_wait(ranks, suspect, phase):
    suspect %= ranks
    positions = [("training", 40) if rank == suspect else (phase, 41) for rank in range(ranks)]
    watch = Watch(ranks)
    assert watch.spend(10, *positions) is None
    assert watch.spend(2, *positions).ranks == [suspect]


@pytest.mark.parametrize("phase", ["saving", "evaluating"])
def test_slow_work_on_one_rank_has_a_limit_of_its_own(phase):
    watch = Watch(2)
    assert watch.spend(100, (phase, 40), ("training", 41)) is None
    hang = watch.spend(2, (phase, 40), ("training", 41))
    assert (hang.ranks, hang.phase) == ([0], phase)


def test_slow_steps_are_no_hang():
    watch = Watch(2)
    assert not any(watch.spend(9, ("training", calls), ("training", calls + 1)) for calls in range(20))


def test_a_frozen_rank_is_named_even_if_its_last_heartbeat_was_ahead_or_in_a_long_phase():
    watch = Watch(2)
    watch.spend(1, ("training", 40), ("saving", 41))
    hang = watch.spend(12, ("training", 40), None)
    assert (hang.ranks, hang.is_silent) == ([1], True)


def test_a_rank_that_falls_silent_right_after_the_start_gets_no_time_to_connect():
    watch = Watch(2, has_stepped=False)
    watch.spend(1, ("connecting", 0), ("connecting", 0))
    watch.watchdog.record_steps()
    assert watch.spend(12, ("training", 40), None).ranks == [1]


def test_the_first_step_may_compile_for_long():
    assert Watch(2, has_stepped=False).spend(200, ("training", 9), ("training", 10)) is None


def test_a_rank_that_never_starts_is_named_with_a_hint():
    watch = Watch(2, has_stepped=False)
    hang = watch.spend(125, ("connecting", 0), None)
    failure = diagnose_failure(AttemptResult(hang=hang, heartbeats=watch.watchdog.heartbeats), 2)
    assert failure.ranks == [1] and failure.is_at_launch and "cluster.interface" in failure.details[0]


def test_a_launcher_that_was_paused_blames_nobody():
    watch = Watch(2)
    watch.spend(1, ("training", 40), ("training", 40))
    watch.now += 3600
    assert watch.watchdog.check() is None


def test_pauses_double_until_the_budget_is_spent_and_a_checkpoint_refills_it():
    policy, pauses = RestartPolicy(RecoverySettings(max_restarts=9), checkpoint=10), []
    while not (refusal := policy.request_restart(KILLED, 10, has_trained=True)):
        pauses.append(policy.backoff_seconds)
    assert pauses == [0, 1, 2, 4, 8, 16, 32, 60, 60] and "9 restarts" in refusal
    assert policy.request_restart(KILLED, 20, has_trained=True) is None and policy.backoff_seconds == 0


def test_what_is_not_restarted():
    raised = Failure("crash", [0], "raised", raised=Crashed(rank=0, message="ImportError"))
    assert "never began" in RestartPolicy(RecoverySettings(), 0).request_restart(raised, 0, has_trained=False)
    assert RestartPolicy(RecoverySettings(), 0).request_restart(KILLED, 0, has_trained=False) is None
    assert "mode is stop" in RestartPolicy(RecoverySettings(mode="stop"), 0).request_restart(
        KILLED, 0, has_trained=True
    )


def killed_by(number, *crashes):
    output = [
        "prterun noticed that process rank 1 with PID 7 on node n2 exited on",
        f"signal {number} (Killed).",
    ]
    return diagnose_failure(AttemptResult(status=137, mpirun_messages=output, crashes=list(crashes)), 2)


def test_a_crash_has_its_signal_or_status_and_the_last_heartbeats_as_evidence():
    heartbeats = {
        rank: Heartbeat(rank=rank, step=5, phase="training", collectives=40 + rank) for rank in range(3)
    }
    exited = ["Process name: [job,1] Exit code: 7"]
    result = AttemptResult(status=7, mpirun_messages=exited, heartbeats=heartbeats)
    assert diagnose_failure(result, 3).evidence == [
        "The exit status of rank 1 was 7.",
        "mpirun ended with status 7.",
        "At its last heartbeat, rank 1 was training at step 5, and had entered 41 collectives.",
        "The last heartbeats of 2 other ranks show step 5, and 40 to 42 collectives entered.",
    ]
    assert killed_by(9).evidence[0] == "mpirun reported signal 9 for rank 1."
    assert diagnose_failure(AttemptResult(status=-9), 2).evidence == [
        "mpirun ended with signal 9.",
        "No rank had sent a heartbeat.",
    ]


def test_a_hang_has_its_length_and_the_collectives_entered_as_evidence():
    watch = Watch(2)
    hang = watch.spend(12, ("training", 40), ("training", 41))
    assert diagnose_failure(AttemptResult(hang=hang, heartbeats=watch.watchdog.heartbeats), 2).evidence == [
        "The launcher saw no progress on rank 0 for 11.0 s.",
        "At its last heartbeat, rank 0 was training at step 5, and had entered 40 collectives.",
        "The last heartbeats of 1 other rank show step 5, and 41 collectives entered.",
    ]


def test_a_survivors_error_does_not_take_the_blame():
    mpi_error = type("Exception", (RuntimeError,), {"__module__": "mpi4py.MPI"})
    wrapped = ValueError("the exchange failed")
    wrapped.__cause__ = mpi_error("Other MPI error")
    assert killed_by(9, report_crash(0, wrapped.__cause__)).ranks == [1]
    assert killed_by(9, report_crash(0, wrapped)).ranks == [1]


def test_a_crash_is_classified_by_its_type_and_not_by_its_text():
    quoting = ValueError("no column MemoryError\nmpi4py.MPI.Exception: quoted")
    assert killed_by(9, report_crash(0, quoting)).summary == "rank 0 raised ValueError: no column MemoryError"
    too_large = type("TooLarge", (MemoryError,), {})
    assert "rank 0 ran out of memory" in killed_by(9, report_crash(0, too_large())).summary


@pytest.mark.parametrize(
    ("number", "count", "is_oom"), [(9, 4, True), (9, 3, False), (11, 4, False), (9, None, False)]
)
def test_a_kill_is_for_memory_if_the_kernel_counted_one(number, count, is_oom):
    failure = killed_by(number)
    heartbeat = Heartbeat(
        rank=1, step=5, phase="training", collectives=9, oom_kills=3, memory_bytes=31 * 10**9
    )
    check_oom_kill(failure, heartbeat, count)
    assert ("ran out of memory" in failure.summary) == is_oom
    assert any("31.0 GB" in line and "train.batch_size" in line for line in failure.details) == is_oom


def test_the_kernels_count_is_read():
    counters = dict(line.split() for line in Path("/proc/vmstat").read_text().splitlines())
    assert oom_kills() == int(counters["oom_kill"])


def test_ranks_that_share_a_line_each_get_their_piece(tmp_path):
    folder, (reading, writing) = RunFolder(tmp_path), os.pipe()
    folder.logs.mkdir()
    os.write(writing, b"[0,0]<stdout>:ze[0,1]<stdout>:one\n[0,0]<stdout>:ro\nmpirun speaks\n")
    os.close(writing)
    with os.fdopen(reading, "rb") as pipe:
        output = RankOutput(folder, [pipe])
        assert not list(output.events(1))
    assert [folder.rank_log(rank).read_text() for rank in (0, 1)] == ["zero\n", "one\n"]
    assert list(output.mpirun_messages) == ["mpirun speaks"]
