"""The experiments that vary the rank: whether one computes wrong numbers, which one, and since when."""

import math
from dataclasses import dataclass, replace

import numpy as np

from evenkeel.monitor.common.formatting import counted
from evenkeel.monitor.distributed.communicator import Communicator
from evenkeel.monitor.health.faults import Fault
from evenkeel.monitor.recovery.diagnosis import Diagnosis
from evenkeel.monitor.recovery.investigation import Investigation, result_in_words
from evenkeel.monitor.recovery.protocols import DivisibleStep, Fingerprint, ReplayableStep
from evenkeel.monitor.recovery.spot_checks import REPEATS, Mismatch, SpotChecker
from evenkeel.monitor.recovery.weight_loader import WeightLoader

_GROSS_DIFFERENCE = 10.0
# What is assumed of a rank that has been wrong twice, and never in a rerun.
_RARE_ERROR_RATE = 1 / 64


@dataclass(frozen=True)
class _WrongRank:
    rank: int | None
    """None if two ranks disagree and nothing shows which is right."""
    error_rate: float
    """The share of its runs that were wrong."""
    evidence: list[str]


def vary_rank(
    case: Investigation,
    replayable: ReplayableStep | None,
    spot_checker: SpotChecker,
    mismatch: Mismatch | None,
) -> Diagnosis | None:
    """Run the same rows and weights again, here and on the other ranks. Return None if all give the same result."""
    comm, fault, step = case.comm, case.fault, replayable or next(reversed(case.recent), None)
    if step is None:
        return None
    is_repeated, owner = True, _worst_rank(case) if comm.world_size > 1 else None
    divided = replayable if isinstance(replayable, DivisibleStep) and replayable.is_divided else None
    # A rank that fails now and then may fail the rerun too, so the others must also match its pass in training.
    has_original = replayable and mismatch is None and case.checker.healths[comm.rank].weight
    original = step.fingerprint() if has_original and (divided or comm.rank == owner) else None
    if divided and mismatch is None:
        # A wrong result also shows on the ranks that received it, so each rank checks its own pass.
        is_wrong = original and not spot_checker.agree(original, step.compute_share(step.share()))
        if wrong := [rank for rank, own in enumerate(comm.all_gather_object(bool(is_wrong))) if own]:
            owner, fault = wrong[0], replace(fault, ranks=tuple(wrong))
    if replayable and fault.kind not in ("trend", "mismatch"):
        again = comm.all_gather_object(divided.rerun_divided() if divided else replayable.rerun())
        repeated = case.checker.check_rerun(again)
        case.evidence.append(
            f"Run again with the same rows and weights, the step gives {result_in_words(again)}."
        )
        case.fault, is_repeated = repeated or fault, repeated is not None
    if mismatch is None and owner is not None:
        mismatch = spot_checker.check(case.step, step, owner, original, repeats=not is_repeated)
        if mismatch and case.is_script and _may_be_by_design(case, spot_checker, mismatch):
            mismatch = None
        elif mismatch is None:
            outcome = ", so no rank is at fault" if is_repeated else f" in each of {REPEATS + 1} runs"
            case.evidence.append(f"Every rank gives the same result for rank {owner}'s rows{outcome}.")
        fault = replace(fault, ranks=fault.ranks or (owner,))
    if mismatch and len(mismatch.unsteady_ranks) == comm.world_size:
        spot_checker.note_random_model()
        case.evidence.append(
            "Every rank gives a different result each time that it runs the same rows, so the model is random in a "
            "way that cannot be replayed. Spot checks are turned off."
        )
        if fault.kind == "mismatch":
            return case.conclude(None)
        mismatch = None
    if mismatch is None and is_repeated:
        return None
    return _blame_rank(case, replace(fault, evidence=()), step, spot_checker, mismatch)


def _may_be_by_design(case: Investigation, spot_checker: SpotChecker, mismatch: Mismatch) -> bool:
    """A script's function may read its own rank's data, so a steady difference counts only if it is a gross one.

    It must show on rows that trained well, too.
    """
    if mismatch.unsteady_ranks or spot_checker.known:
        return False
    other = (mismatch.owner + 1) % case.comm.world_size
    again = spot_checker.check(case.step, case.recent[-1], other, None) if case.recent else None
    sizes = [result.size for result in again.results] if again else [0.0]
    return max(sizes) <= _GROSS_DIFFERENCE * min(sizes)


def _worst_rank(case: Investigation) -> int:
    """Return the rank that the fault names, or else the one whose loss or gradient stands out most."""
    healths = case.checker.healths
    if case.fault.ranks and healths[case.fault.ranks[0]].weight:
        return case.fault.ranks[0]
    usual = [
        min((getattr(own, field) / own.weight for own in healths if own.weight), default=0) or 1.0
        for field in ("loss", "gradient_norm")
    ]
    sizes = [
        own.weight and max(own.loss / usual[0], own.gradient_norm / usual[1]) / own.weight for own in healths
    ]
    return int(np.argmax(sizes))


def _blame_rank(
    case: Investigation,
    fault: Fault,
    step: ReplayableStep,
    spot_checker: SpotChecker,
    mismatch: Mismatch | None,
) -> Diagnosis:
    """A single wrong result is transient. A second finite one, or one that reruns show again, is the hardware's."""
    rank, error_rate = next(iter(fault.ranks), None), _RARE_ERROR_RATE
    if mismatch:
        wrong = _find_wrong_rank(mismatch, step, spot_checker, case.weights, case.comm)
        rank, error_rate = wrong.rank, wrong.error_rate
        case.evidence += wrong.evidence
        if not fault.is_fatal or rank not in fault.ranks:
            fault = Fault(
                kind="mismatch", tensor=fault.tensor, what="computes wrong numbers", detector=fault.detector
            )
    if mismatch is None or mismatch.is_original_only:
        if rank is None or not spot_checker.note_error(rank, is_finite=not fault.is_fatal):
            return case.conclude(
                "transient", fault=replace(fault, ranks=fault.ranks or (() if rank is None else (rank,)))
            )
        case.evidence.append(
            f"This is the second time that rank {rank} has given a wrong result that is finite."
        )
    trusted = min(spot_checker.last_trusted_step(rank, error_rate), case.updates)
    case.evidence.append(
        f"Going by the spot checks that passed, the first wrong step may be {trusted + 1} or later."
    )
    case.weights.end_probation(trusted)
    good = case.weights.good_steps()
    if case.can_start_afresh or not good[1:]:
        trusted = max(own for own in good if own <= trusted)
    elif trusted < good[1]:
        trusted = good[1]
        case.evidence.append(
            f"No checkpoint that early is kept, so checkpoint {trusted} may hold wrong updates."
        )
    if rank is None:
        fault = replace(fault, what="the ranks compute different numbers from the same rows and weights")
    return case.conclude(
        "hardware", fault=replace(fault, ranks=() if rank is None else (rank,)), restore_up_to=trusted
    )


def _find_wrong_rank(
    mismatch: Mismatch, step: ReplayableStep, checker: SpotChecker, weights: WeightLoader, comm: Communicator
) -> _WrongRank:
    """Name the rank that disagrees with itself, with the majority, or with a known result. Collective."""
    results = mismatch.results
    whose = f"Rank {mismatch.owner}'s rows ran {mismatch.runs} times on each rank, on the same weights"
    if unsteady := mismatch.unsteady_ranks:
        rank = unsteady[0]
        evidence = (
            [f"In training, rank {mismatch.owner} gave {_in_words(mismatch.original)}."]
            if mismatch.original
            else []
        )
        if mismatch.is_original_only:
            evidence.append(f"{whose}, and always gave {_in_words(results[rank])}.")
        else:
            evidence.append(
                f"{whose}. Rank {rank} mostly gave {_in_words(results[rank])}, and "
                f"{counted(mismatch.deviations[rank], 'time')} something else."
            )
        rate = min(mismatch.deviations[rank] / (mismatch.runs + 1), 0.9)
        return _WrongRank(rank, rate, evidence)

    votes = [sum(checker.agree(one, other) for other in results) for one in results]
    common = votes.index(max(votes))
    odd = (
        votes.index(min(votes))
        if min(votes) < max(votes)
        else next(rank for rank, result in enumerate(results) if not checker.agree(result, results[common]))
    )
    evidence_lines = [
        f"{whose}. Rank {common} always gave {_in_words(results[common])}, "
        f"and rank {odd} {_in_words(results[odd])}."
    ]
    if 2 * votes[common] > len(results):
        return _WrongRank(odd, 1.0, [*evidence_lines, f"{votes[common]} of {len(results)} ranks agree."])
    known = checker.known
    if known and weights.load_checkpoint(known.checkpoint):
        again = comm.all_gather_object(step.compute_share(known.share))
        wrong_ranks = [rank for rank, result in enumerate(again) if not checker.agree(result, known.result)]
        if 0 < len(wrong_ranks) < len(again):
            evidence_lines.append(
                f"A reference batch is known to give {_in_words(known.result)} on checkpoint {known.checkpoint}. "
                f"Rank {wrong_ranks[0]} now gives {_in_words(again[wrong_ranks[0]])} for it."
            )
            return _WrongRank(wrong_ranks[0], 1.0, evidence_lines)
    # Faults of a device make numbers far larger much more often than they make them smaller.
    low, high = sorted((common, odd), key=lambda rank: results[rank].size)
    if results[high].size > 2 * results[low].size:
        note = f"No earlier result settles which is right, and rank {high}'s is the less plausible."
        return _WrongRank(high, 1.0, [*evidence_lines, note])
    return _WrongRank(None, 1.0, [*evidence_lines, "No earlier result settles which of them is right."])


def _in_words(result: Fingerprint) -> str:
    if math.isinf(result.size):
        return "NaN or infinity"
    return (
        f"a summed loss of {result.loss:.5g} with a gradient of norm {result.gradient_norm:.5g} "
        f"and checksum {result.projection:.5g}"
    )
