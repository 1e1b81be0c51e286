import pytest

from evenkeel.launcher.drill.cases import Case
from evenkeel.launcher.drill.scorecard import score_case
from evenkeel.monitor.journal.events import Incident, Training
from evenkeel.monitor.journal.run_state import RunState


def scored(cause, incident, *journal):
    case, run = (
        Case(kind=cause, step=9, rank=1, cause=cause),
        RunState(state="finished", incidents=[incident]),
    )
    return score_case(case, None, run, RunState(state="finished", seconds_per_step=0.5), journal)


@pytest.mark.parametrize(("cause", "delay"), [("crash", 0), ("divergence", -2)])
def test_only_a_crash_may_be_placed_before_its_step(cause, delay):
    assert scored(cause, Incident(step=7, cause=cause, action="stop", message="")).steps_to_detect == delay


def test_a_restart_costs_the_wait_the_new_start_and_the_steps_done_again():
    hang = Incident(time=120, step=9, cause="hang", action="restart", restored_step=4, seconds=5, message="")
    first, second = (Training(time=time, step=0, last_step=20, hosts=[]) for time in (100, 128))
    assert scored("hang", hang, first, hang, second).seconds_lost == 5 + 8 + 4 * 0.5
