"""`--from-step` and `--exclude`."""

import shutil

import pytest

from evenkeel.monitor.recovery.state import ExcludedRange, LearningRateCut, RecoveryState, StepRange
from support.common import evenkeel, events_of, summary_of, train_here
from support.daily import ROWS_AN_HOUR, hour, hourly_job, launch_without_ranks, refusal, write_hour

GATES = {"at_least": {"auc": 0.7}}


def trained_rows(run):
    return sum(window.examples for window in events_of(run, "steps"))


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    train_here(hourly_job(folder, range(3), {"validation": 0.2}), folder / "run")
    return folder


@pytest.fixture
def copy(finished, tmp_path):
    """The job and the run, both moved."""
    shutil.copytree(finished, tmp_path / "copy")
    return tmp_path / "copy/job.yaml", tmp_path / "copy/run"


@pytest.mark.long
def test_an_inverted_hour_is_not_accepted_and_the_run_without_it_is(tmp_path):
    hours = dict.fromkeys(range(6)) | {4: hour(4, inverted=True)}
    yesterday = hourly_job(tmp_path / "yesterday", range(6, 12))
    assert train_here(yesterday, tmp_path / "parent")["state"] == "finished"
    job, run = hourly_job(tmp_path, hours, accept=GATES | {"max_drop": {"auc": 0.01}}), tmp_path / "run"
    warm = f"train.init_from={tmp_path / 'parent'}"
    degraded = train_here(job, run, warm)
    assert degraded["state"] == "rejected" and "accept.max_drop.auc" in degraded["message"]

    shutil.rmtree(tmp_path / "parent")
    command = ["run", job, "-n", 2, "--run-dir", run, "--set", warm]
    assert launch_without_ranks(job, run, warm)[0] == 5
    before = trained_rows(run)
    output = evenkeel(*command, "--from-step", 40, "--exclude", "logs/*04.csv", cwd=tmp_path).stdout
    fixed = summary_of(run)
    assert fixed["state"] == "finished" and all(gate["passed"] for gate in fixed["gates"])
    assert trained_rows(run) - before == ROWS_AN_HOUR
    (rewind,) = fixed["rewinds"]
    assert (rewind["step"], rewind["excluded"]) == (40, [str(tmp_path / "logs/hour-04.csv")])
    assert "rewound to step 40, without 1 file" in output and "has trained on the excluded" not in output

    status, output = launch_without_ranks(job, run, warm, from_step=40, exclude=["hour-04.csv"])
    assert status == 0 and "Nothing to do" in output


def test_after_exit_3_the_run_goes_on_without_the_file_and_a_resume_remembers(tmp_path):
    hours = {n: hour(n, price=hour(n)["price"] * (1e30 if n == 3 else 0.01)) for n in range(5)}
    job, run = hourly_job(tmp_path / "day", hours), tmp_path / "run"
    settings = "model.item.price.normalize=none", "recovery.mode=stop"
    failed = train_here(job, run, *settings)
    assert (failed["state"], failed["incidents"][-1]["step"]) == ("diverged", 31)
    assert train_here(job, run, *settings, from_step=20, exclude=["hour-03*"])["state"] == "finished"
    before = trained_rows(run)
    longer = train_here(job, run, *settings, "train.epochs=2")
    assert (longer["state"], longer["step"]) == ("finished", 100)
    assert trained_rows(run) - before == 4 * ROWS_AN_HOUR


def test_going_back_with_nothing_changed_repeats_the_run_bit_for_bit(copy):
    job, run = copy
    before, rows = summary_of(run), trained_rows(run)
    assert train_here(job, run, from_step=10)["weights_sha256"] == before["weights_sha256"]
    assert trained_rows(run) == 2 * rows - 10 * 128


def test_excluded_rows_leave_the_held_out_share_and_what_recovery_learned_later_is_forgotten(copy):
    job, run = copy
    kept = RecoveryState(
        quarantined={5: 3},
        cuts=[LearningRateCut(from_step=1, factor=0.5)],
        skipped=[StepRange(first=10, last=10)],
    )
    RecoveryState(
        quarantined={5: 3, ROWS_AN_HOUR + 1: 9, 3000: 22},
        cuts=[*kept.cuts, LearningRateCut(from_step=11, factor=0.1)],
        skipped=[StepRange(first=10, last=12)],
        rollbacks_spent=8,
    ).save(run / "recovery.json")
    after = train_here(job, run, from_step=10, exclude=[str(job.parent / "logs/hour-01.csv")])
    assert after["metrics"]["validation"]["rows"] == 2 * ROWS_AN_HOUR // 5
    assert after["best"]["metrics"] == after["metrics"]
    assert RecoveryState.load(run / "recovery.json") == kept
    (rewound,) = events_of(run, "rewound")
    assert (rewound.quarantined_rows, rewound.skipped_rows) == (2, 256)
    output = "".join(notice.message for notice in events_of(run, "notice"))
    assert "has trained on the excluded rows, from step 9 on. To be rid of them, pass --from-step 0" in output


@pytest.mark.parametrize(("withdrawn_at", "cuts_failed"), [(8, True), (15, False)])
def test_ranges_provisional_rows_and_withdrawn_cuts_go_back_with_the_run(copy, withdrawn_at, cuts_failed):
    job, run = copy
    early, late, in_excluded_file = (
        ExcludedRange(first_key=first, last_key=first + rows - 1, from_step=step)
        for first, rows, step in [(100, 64, 2), (3000, 100, 19), (ROWS_AN_HOUR, 70, 9)]
    )
    cuts = [LearningRateCut(from_step=1, factor=0.5), LearningRateCut(from_step=withdrawn_at, factor=2)]
    RecoveryState(
        quarantined={5: 3, 2900: 18},
        provisional=[5, 2900],
        excluded=[early, in_excluded_file, late],
        cuts=cuts,
        cuts_failed=True,
        noticed=["shift label: hour-02.csv 2"],
        hardware_restarts=[10, 10, 10],
    ).save(run / "recovery.json")
    train_here(job, run, from_step=10, exclude=["hour-01.csv"])
    assert RecoveryState.load(run / "recovery.json") == RecoveryState(
        quarantined={5: 3},
        provisional=[5],
        excluded=[early],
        cuts=cuts if cuts_failed else cuts[:1],
        cuts_failed=cuts_failed,
    )
    (rewound,) = events_of(run, "rewound")
    assert (rewound.quarantined_rows, rewound.skipped_rows) == (1, 170)


def test_a_new_learning_rate_may_be_cut_although_cuts_of_the_old_one_failed(copy):
    job, run = copy
    cuts = [LearningRateCut(from_step=1, factor=0.5), LearningRateCut(from_step=8, factor=2)]
    RecoveryState(cuts=cuts, cuts_failed=True).save(run / "recovery.json")
    train_here(job, run, "train.epochs=2", "train.optimizer.learning_rate=0.0007")
    assert RecoveryState.load(run / "recovery.json") == RecoveryState()


def test_rows_that_were_quarantined_in_an_excluded_file_no_longer_count(tmp_path):
    prices = hour(1)["price"]
    prices[:9] = float("inf")
    job = hourly_job(tmp_path, {0: None, 1: hour(1, price=prices)}, accept={"max_lost_share": 0.001})
    assert "9 of 2,560 rows" in train_here(job, tmp_path / "run")["message"]
    after = train_here(job, tmp_path / "run", from_step=10, exclude=["hour-01.csv"])
    assert (after["state"], after["quarantined_rows"]) == ("finished", 0)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"from_step": 15}, "can go back to these steps: 0, 10, 20, 24."),
        ({"from_step": 10, "exclude": ["hour-9*"]}, "matches no training or validation file"),
        ({"from_step": 10, "exclude": ["hour-*"]}, "leaves no file to train on"),
        ({"exclude": ["hour-01.csv"]}, "needs --from-step"),
    ],
)
def test_a_mistaken_command_loses_nothing(copy, flags, message):
    job, run = copy
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file() and path.name != "lock"}
    assert message in refusal(job, run, **flags)
    assert before == {path: path.read_bytes() for path in before}


def test_a_new_run_never_reads_an_excluded_file(tmp_path):
    job, run = hourly_job(tmp_path, range(2)), tmp_path / "run"
    write_hour(tmp_path / "logs", 2).write_text("not,a,log\n")
    assert "holds no run that has taken a step" in refusal(job, run, from_step=10)
    assert train_here(job, run, exclude=["hour-02.csv"])["rewinds"][0]["step"] == 0
    assert launch_without_ranks(job, run)[0] == 0
    assert train_here(job, run, "train.epochs=2")["step"] == 40


def test_a_submitted_job_carries_the_flags(tmp_path):
    flags = ["--from-step", 40, "--exclude", "logs/*04.csv"]
    script = evenkeel("submit", hourly_job(tmp_path, [0]), "--to", "slurm", "--dry-run", *flags).stdout
    assert "'--exclude=logs/*04.csv' --from-step=40" in script
