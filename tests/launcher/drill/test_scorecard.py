import pytest

from evenkeel.launcher.drill.cases import KINDS, Case, draw_cases
from evenkeel.launcher.drill.scorecard import score_case
from evenkeel.monitor.journal.events import Incident, Notice, Row
from evenkeel.monitor.journal.run_state import RunState

CASE = Case(kind="zero-price", step=9, rank=1, cause="data")
RIGHT = Incident(step=9, rank=1, cause="data", action="quarantine", rows=[Row(file="a", line=4)], message="")


def verdict(*incidents, state="finished"):
    return score_case(
        CASE, 4, RunState(state=state, incidents=list(incidents)), RunState(state="finished")
    ).right


@pytest.mark.parametrize("mistake", [{"rank": 0}, {"cause": "divergence"}, {"rows": [Row(file="a", line=5)]}])
def test_a_wrong_rank_cause_or_row_is_a_wrong_verdict(mistake):
    assert verdict(RIGHT)
    assert not verdict(RIGHT.model_copy(update=mistake))


def test_a_missed_fault_or_an_unfinished_run_is_a_wrong_verdict():
    assert not verdict()
    assert not verdict(RIGHT, state="diverged")


@pytest.mark.parametrize("rank", [0, 1])
def test_a_straggler_is_scored_by_the_notices_fields(rank):
    case, run = Case(kind="slow", step=9, rank=1, cause="straggler"), RunState(state="finished")
    result = score_case(case, None, run, run, [Notice(message="", detector="straggler", step=20, rank=rank)])
    assert (result.right, result.steps_to_detect) == (rank == 1, 11)


def test_cases_follow_from_the_seed_alone():
    def draw(kinds, seed):
        return draw_cases(kinds, seed=seed, rounds=2, ranks=2, steps_per_epoch=100)

    assert (
        draw(["drift"], 0) == [case for case in draw(KINDS, 0) if case.kind == "drift"] != draw(["drift"], 1)
    )
    assert {case.rank for case in draw(["drift"], 0)} == {0, 1}
