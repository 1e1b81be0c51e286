"""Finds a rank that computes wrong numbers, by having all ranks compute one rank's share of a step."""

import math
from collections import deque
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.distributed.communicator import Communicator
from evenkeel.monitor.health.step_stats import Health
from evenkeel.monitor.recovery.protocols import Fingerprint, ReplayableStep

# Most faulty devices fail only now and then, so one healthy rerun says little.
REPEATS = 32
_WATCH_STEPS = 100
# A run checks more often until it has checked this many rows, since a short one would otherwise see few checks.
_EARLY_ROWS, _EARLY_INTERVAL = 16_384, 5
# Other devices round otherwise, and a ReLU that flips for one row moves the gradient by a percent or so.
_LOSS_TOLERANCE, _GRADIENT_TOLERANCE = 2e-3, 5e-2
# Ranks that have agreed to the last bit this often are held to a much closer tolerance.
_EXACT_CHECKS, _EXACT_TOLERANCE = 8, 1e-4
_RECORD_DECAY = 0.9997
_MISS_PROBABILITY = 0.01


@dataclass(frozen=True)
class Mismatch:
    """The results of one share, which did not all agree."""

    owner: int
    results: list[Fingerprint]
    """For each rank, the result that it gave most often."""
    deviations: list[int]
    """For each rank, how many of its `runs` gave another result. The owner's pass in training counts too."""
    runs: int
    usually_agree: bool
    """Whether all of `results` agree."""
    original: Fingerprint | None
    """The owner's pass in training, if it was one of the deviations."""

    @property
    def unsteady_ranks(self) -> list[int]:
        return [rank for rank, count in enumerate(self.deviations) if count]

    @property
    def is_original_only(self) -> bool:
        """Whether the pass in training was wrong, and no rerun was."""
        return self.original is not None and sum(self.deviations) == 1 and self.usually_agree


@dataclass(frozen=True)
class KnownResult:
    """A share that all ranks agreed on, on the weights of a checkpoint."""

    checkpoint: int
    share: Any
    result: Fingerprint


class SpotChecker:
    """Decides when to check, runs the checks, and remembers those that passed. It is equal on all ranks."""

    def __init__(self, interval: int, comm: Communicator) -> None:
        self._interval, self._comm = interval if comm.world_size > 1 else 0, comm
        self.known: KnownResult | None = None
        self._passed: deque[int] = deque(maxlen=1024)
        self._started_at: int | None = None
        self._checks = self._exact_checks = self._watched_steps = self._steps_to_wait = 0
        self._checked_rows = self._record = 0.0
        self._usual, self._is_model_random = (1.0, 1.0), False
        self._passed_before_error: dict[int, list[int]] = {}

    @property
    def is_on(self) -> bool:
        return self._interval > 0

    def note_random_model(self) -> None:
        """Stop checking a model that never gives the same result twice, and hold no result against a rank."""
        self._interval, self._is_model_random = 0, True

    def due_owner(self, healths: list[Health], *, follows_checkpoint: bool) -> int | None:
        """Return the rank whose share of this step is to be checked, if a check is due."""
        owners = [rank for rank, health in enumerate(healths) if health.weight]
        if not owners:
            return None
        self._steps_to_wait -= 1
        self._watched_steps -= 1
        if (suspect := self._odd_rank(healths, owners)) is not None:
            return suspect
        if self._steps_to_wait > 0 and self._watched_steps < 0 and not follows_checkpoint:
            return None
        self._checked_rows += sum(health.rows for health in healths)
        is_early = self._checked_rows < _EARLY_ROWS
        self._steps_to_wait = min(self._interval, _EARLY_INTERVAL) if is_early else self._interval
        return owners[self._checks % len(owners)]

    def check(
        self,
        step: int,
        replayable: ReplayableStep,
        owner: int,
        original: Fingerprint | None,
        *,
        checkpoint: int | None = None,
        repeats: bool = False,
    ) -> Mismatch | None:
        """Compute the owner's share on all ranks, and many times more if they disagree. Collective.

        `original` is this rank's pass in training, if that ran on the present weights. `checkpoint` is the step of
        the checkpoint that holds these weights, if one does. `repeats` asks for the many runs in any case.
        """
        comm = self._comm
        self._checks += 1
        self._started_at = step - 1 if self._started_at is None else min(self._started_at, step - 1)
        mine = (replayable.share(), original) if comm.rank == owner else None
        sent = comm.all_gather_object(mine)[owner]
        assert sent is not None
        share, original = sent
        first = comm.all_gather_object(replayable.compute_share(share))
        compared = [*first, original] if original else first
        if not repeats and all(self.agree(result, first[owner]) for result in compared):
            is_exact = len(set(compared)) == 1 and self._exact_checks >= 0
            if math.isfinite(sum(first[owner])):
                self._exact_checks = self._exact_checks + 1 if is_exact else -1
                self._passed.append(step)
                self.known = (
                    self.known if checkpoint is None else KnownResult(checkpoint, share, first[owner])
                )
            return None
        runs = comm.all_gather_object(
            [first[comm.rank], *(replayable.compute_share(share) for _ in range(REPEATS))]
        )
        usual = [max(own, key=lambda one: sum(self.agree(one, other) for other in own)) for own in runs]
        deviations = [
            sum(not self.agree(one, best) for one in own) for own, best in zip(runs, usual, strict=True)
        ]
        if original and not self.agree(original, usual[owner]):
            deviations[owner] += 1
        else:
            original = None
        usually_agree = all(self.agree(result, usual[owner]) for result in usual)
        if usually_agree and not any(deviations):
            return None
        return Mismatch(owner, usual, deviations, REPEATS + 1, usually_agree, original)

    def agree(self, one: Fingerprint, other: Fingerprint) -> bool:
        """Return whether two results differ by no more than rounding. Any two that are not finite agree."""
        if not math.isfinite(sum(one) + sum(other)):
            return math.isfinite(sum(one)) == math.isfinite(sum(other))
        is_exact = self._exact_checks >= _EXACT_CHECKS
        loss = (_EXACT_TOLERANCE if is_exact else _LOSS_TOLERANCE) * max(abs(one.loss), abs(other.loss))
        gradient = (_EXACT_TOLERANCE if is_exact else _GRADIENT_TOLERANCE) * max(
            one.gradient_norm, other.gradient_norm
        )
        return all(
            abs(a - b) <= most for a, b, most in zip(one, other, (loss, gradient, gradient), strict=True)
        )

    def note_error(self, rank: int, *, is_finite: bool) -> bool:
        """Check every step for a while after a rank's single wrong result.

        Return whether it is that rank's second finite one. Those matter more than NaN, which never goes unseen.
        """
        self._watched_steps = _WATCH_STEPS
        is_second = is_finite and not self._is_model_random and rank in self._passed_before_error
        if is_finite:
            self._passed_before_error.setdefault(rank, list(self._passed))
        return is_second

    def last_trusted_step(self, rank: int | None, error_rate: float) -> int:
        """Return the step since which more checks have passed than a rank with this error rate could pass."""
        passed = self._passed_before_error.get(-1 if rank is None else rank, list(self._passed))
        needed = 1 if error_rate >= 1 else math.ceil(math.log(_MISS_PROBABILITY) / math.log(1 - error_rate))
        # The step of a check is not trusted, since a rank can break between its own pass and its check.
        return min(passed[-needed:]) - 1 if len(passed) >= needed else self._started_at or 0

    def _odd_rank(self, healths: list[Health], owners: list[int]) -> int | None:
        """Return the odd rank out, if the ranks' losses or gradients differ by more than in any recent step."""
        losses = [abs(healths[rank].loss) / healths[rank].weight for rank in owners]
        norms = [healths[rank].gradient_norm / healths[rank].weight for rank in owners]
        lowest = min(losses), min(norms)
        gap = max(max(losses) / (lowest[0] or 1e-30), max(norms) / (lowest[1] or 1e-30)) - 1
        usual, self._usual = self._usual, (sum(losses) / len(owners), sum(norms) / len(owners))
        if gap <= self._record:
            self._record *= _RECORD_DECAY
            return None
        self._record = gap
        with np.errstate(all="ignore"):
            distances = np.abs(np.log(np.array([losses, norms]).T / usual)).max(axis=1)
        return owners[int(np.argmax(distances))]


def fingerprint_of(loss: float, gradients: list[Array]) -> Fingerprint:
    with np.errstate(all="ignore"):
        flat = [gradient.reshape(-1) for gradient in gradients]
        norm = math.sqrt(sum(float(np.vdot(values, values)) for values in flat))
        return Fingerprint(loss, norm, sum(_projection(values) for values in flat))


def _projection(values: Array) -> float:
    signs = _signs()
    whole = len(values) // len(signs) * len(signs)
    return float(
        (values[:whole].reshape(-1, len(signs)) @ signs).sum() + values[whole:] @ signs[: len(values) - whole]
    )


@cache
def _signs() -> Array:
    # A prime length, so that the signs do not line up with the rows of a matrix.
    return np.random.default_rng(0).choice(np.array([-1, 1], np.float32), 65_521)
