"""Turns a seed into a case. Even seeds are healthy, and odd seeds have a fault."""

from copy import deepcopy
from dataclasses import dataclass

import numpy as np

from benchmarks.judgement.faults import KINDS, Fault
from benchmarks.judgement.jobs import FAMILIES, Job, draw_job, draw_traits, pick

# Kinds take turns, so that any 40 seeds in a row hold them all, and a tenth of the faults need two ranks.
_FAULT_TURNS = (*KINDS, "learning-rate", "wrong-unit", "wrong-rank")
_HEALTHY_TURNS = (*FAMILIES, "dssm", "classifier", "dssm", "mlp", "dssm")


@dataclass(frozen=True)
class Case:
    job: Job
    fault: Fault | None = None
    clean_twin: Job | None = None


def is_faulty(seed: int) -> bool:
    return seed % 2 == 1


def kind_of(seed: int) -> str:
    """Return the kind of a faulty seed's fault, or the family of a healthy seed's job."""
    turns = _FAULT_TURNS if is_faulty(seed) else _HEALTHY_TURNS
    return turns[seed // 2 % len(turns)]


def draw_case(seed: int) -> Case:
    rng = np.random.default_rng(seed)
    if not is_faulty(seed):
        return Case(draw_job(rng, draw_traits(rng, kind_of(seed))))
    kind = KINDS[kind_of(seed)]
    # The rows are neither sorted nor drifting, so that the fault is all there is to report.
    choices = {"order": ("shuffled", "files")} | kind.traits
    fixed = {name: pick(rng, values) for name, values in choices.items()}
    clean_twin = draw_job(rng, draw_traits(rng, pick(rng, kind.families), **fixed))
    kind.prepare(rng, clean_twin)
    job = deepcopy(clean_twin)
    return Case(job, kind.plant(rng, job), clean_twin)
