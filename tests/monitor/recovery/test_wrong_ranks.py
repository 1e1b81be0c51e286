"""A rank whose arithmetic is wrong, and ranks whose weights differ only by rounding. Ranks are threads."""

import numpy as np
import pytest

from support.guard import Toy, once, run_toy


def faulty(bad_rank, first_call, spoil, share=1.0):
    """Return a maker of models, of which one rank's gives wrong results from some call on, in a share of them."""

    class Faulty(Toy):
        wrong_calls = 0
        calls = 0

        def measure(self, keys):
            health, gradient = super().measure(keys)
            self.calls += 1
            if self.calls < first_call or np.random.default_rng(self.calls).random() >= share:
                return health, gradient
            Faulty.wrong_calls += 1
            loss, gradient = spoil(health.loss, gradient)
            return health._replace(loss=loss, gradient_norm=float(np.linalg.norm(gradient))), gradient

    def make(rank, *data):
        return (Faulty if rank == bad_rank else Toy)(*data)

    make.kind = Faulty
    return make


SPOILS = {
    "nan": lambda loss, gradient: (np.nan, gradient * np.nan),
    "large": lambda loss, gradient: (1e3 * loss, 1e3 * gradient),
    "slightly off": lambda loss, gradient: (1.01 * loss, 1.01 * gradient),
    "too small": lambda loss, gradient: (loss / 5, gradient / 5),
    "wrong sign": lambda loss, gradient: (loss, -gradient),
}


@pytest.mark.parametrize("share", [1.0, 0.3], ids=["always", "now and then"])
@pytest.mark.parametrize(("ranks", "bad_rank"), [(2, 0), (2, 1), (3, 1)])
@pytest.mark.parametrize("kind", SPOILS)
def test_a_wrong_rank_is_named_and_no_wrong_update_survives_the_restart(
    tmp_path, kind, ranks, bad_rank, share
):
    make = faulty(bad_rank, 90, SPOILS[kind], share)
    run = run_toy(tmp_path / "run", ranks=ranks, steps=150, make_toy=make)
    *earlier, last = run.state.incidents
    assert make.kind.wrong_calls and {own.cause for own in earlier} <= {"transient"}
    assert (last.cause, last.action, last.rank, run.ended.exit_status) == (
        "hardware",
        "restart",
        bad_rank,
        75,
    )
    assert last.evidence and all(sentence in last.message for sentence in last.evidence)

    resumed = run_toy(tmp_path / "run", ranks=ranks, steps=150)
    np.testing.assert_array_equal(
        resumed.weights, run_toy(tmp_path / "clean", ranks=ranks, steps=150).weights
    )


def test_a_rank_that_fails_a_step_and_its_rerun_alone_makes_no_row_or_weight_guilty(tmp_path):
    def fail_twice(toy, guard, health):
        measure, wrong = toy.measure, iter([True, True])

        def sometimes_nan(keys):
            health, gradient = measure(keys)
            return (health._replace(loss=np.nan) if next(wrong, False) else health), gradient

        toy.measure = sometimes_nan

    fault = once(60, fail_twice, 1)
    run = run_toy(tmp_path, ranks=2, meddle=fault, spot_check_steps=0)
    assert fault.fired and [(own.step, own.cause, own.rank) for own in run.state.incidents] == [
        (61, "transient", 1)
    ]


def test_a_checkpoint_that_spot_checks_vouch_for_is_kept_although_it_is_on_probation(tmp_path):
    run = run_toy(tmp_path, ranks=2, every=50, probation=100, make_toy=faulty(1, 100, SPOILS["large"]))
    assert [(own.cause, own.restored_step) for own in run.state.incidents] == [("hardware", 50)]


def test_two_ranks_that_never_agreed_are_reported_without_a_guess(tmp_path):
    run = run_toy(tmp_path, ranks=2, make_toy=faulty(1, 0, SPOILS["wrong sign"]))
    assert [(own.step, own.cause, own.rank) for own in run.state.incidents] == [(1, "hardware", None)]


def test_a_rank_that_goes_wrong_after_the_last_spot_check_does_not_finish_the_run(tmp_path):
    def spoil_from_now_on(toy, guard, health):
        measure = toy.measure
        toy.measure = lambda keys: (measure(keys)[0], -measure(keys)[1])

    fault = once(99, spoil_from_now_on, 1)
    run = run_toy(tmp_path, ranks=3, meddle=fault)
    assert fault.fired and run.brief[-1][1:] == ("hardware", "restart")


def test_a_model_whose_randomness_cannot_be_replayed_is_not_taken_for_bad_hardware(tmp_path):
    class Noisy(Toy):
        def measure(self, keys):
            health, gradient = super().measure(keys)
            return health._replace(loss=health.loss * self.random.uniform(0.9, 1.1)), gradient

    def make(rank, *data):
        toy = Noisy(*data)
        toy.random = np.random.default_rng(rank)
        return toy

    run = run_toy(tmp_path, ranks=2, make_toy=make)
    assert (run.brief, run.ended) == ([], None)
    assert [
        "Spot checks are turned off" in event.message for event in run.events if event.type == "notice"
    ] == [True]


def test_last_bit_differences_are_resynchronised_and_reported_and_cost_no_rollback(tmp_path):
    def round_otherwise(toy, guard, rank, health):
        if rank == 1:
            toy.weights[:] = np.nextafter(toy.weights, np.float32(np.inf))

    run = run_toy(tmp_path, ranks=2, steps=200, meddle=round_otherwise)
    assert (run.brief, run.ended, run.state.last_good_step) == ([], None, 200)
    np.testing.assert_array_equal(*run.weights)
    notices = [event.message for event in run.events if event.type == "notice"]
    assert 0 < len(notices) < 6 and all("re-synchronised" in message for message in notices)
