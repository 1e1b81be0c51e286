"""The faults of the drill, drawn from a seed, each with the verdict that would be right."""

import random
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

from evenkeel.monitor.journal.events import Cause

# A straggler is named in a notice, which is not an incident.
Verdict = Cause | Literal["straggler"]

# The cause that each injected kind should be given, and whether one rank is to blame.
_INJECTED: dict[str, tuple[Verdict, bool]] = {
    "nan-prediction": ("transient", True),
    "nan-gradient": ("transient", True),
    "inf-gradient": ("transient", True),
    "nan-weight": ("corruption", True),
    "drift": ("corruption", True),
    "lr-surge": ("divergence", False),
    "crash": ("crash", True),
    "hang": ("hang", True),
    "slow": ("straggler", True),
    "wrong-rank": ("hardware", True),
}
# Cells written into one row of the log.
_BAD_CELLS: dict[str, dict[str, object]] = {
    "empty-history": {"history": ""},
    "zero-price": {"price": 0.0},
    "huge-price": {"price": 1e14, "clicked": 1},
}
# Settings that are wrong from the first step.
_MISCONFIGURED: dict[str, tuple[Cause, str]] = {
    "rate-too-high": ("divergence", "train.optimizer.learning_rate=10"),
    "always-nan": ("model", "model.features.history.column=blank"),
    "not-a-probability": ("model", "model.output=probability"),
}
KINDS = [*_INJECTED, *_BAD_CELLS, *_MISCONFIGURED]


@dataclass(frozen=True, kw_only=True)
class Case:
    kind: str
    step: int
    rank: int | None
    cause: Verdict
    injection: str | None = None
    cells: dict[str, object] = field(default_factory=dict)
    override: str | None = None


def draw_cases(
    kinds: Collection[str], *, seed: int, rounds: int, ranks: int, steps_per_epoch: int
) -> list[Case]:
    """Draw the step and rank of each case. A case does not depend on which others are drawn."""
    cases = []
    # A lone rank has no others to lag behind or to differ from.
    for kind in (
        kind for kind in KINDS if kind in kinds and (ranks > 1 or kind not in ("slow", "wrong-rank"))
    ):
        if kind in _MISCONFIGURED:
            cause, override = _MISCONFIGURED[kind]
            cases.append(Case(kind=kind, step=1, rank=None, cause=cause, override=override))
            continue
        draw = random.Random(f"{seed} {kind}")
        first_rank = draw.randrange(ranks)
        for number in range(rounds):
            # Within the first epoch, where a bad row is met for the first time.
            step, rank = draw.randrange(2, steps_per_epoch), (first_rank + number) % ranks
            if kind in _BAD_CELLS:
                cases.append(Case(kind=kind, step=step, rank=rank, cause="data", cells=_BAD_CELLS[kind]))
            else:
                verdict, has_rank = _INJECTED[kind]
                blamed, injection = rank if has_rank else None, f"{kind}@{step}:{rank}"
                cases.append(Case(kind=kind, step=step, rank=blamed, cause=verdict, injection=injection))
    return cases
