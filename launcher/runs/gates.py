"""Holds a finished run against the gates of its job. Pure: it needs the journal's state, and no ranks."""

import math
from collections.abc import Iterator

from evenkeel.jobs.spec.accept import AcceptSpec, split_metric_name
from evenkeel.jobs.spec.validation_errors import closest_match
from evenkeel.monitor.common.errors import EXIT_STATUS, Ending
from evenkeel.monitor.common.metric_names import as_stored, merit
from evenkeel.monitor.journal.events import STOPPED_EARLY, Ended, Gate, Scores
from evenkeel.monitor.journal.run_state import RunState


def check_gates(ending: Ended, state: RunState, accept: AcceptSpec, rows: int) -> Ended:
    """The ending as `finished` or `rejected`, with its gates. `rows` are those of the training files."""
    if ending.state not in ("finished", "rejected"):
        return ending
    # The model that is check_gates is the one that `choose_checkpoint` hands out.
    evaluation = state.bests[-1] if ending.stopped_early and state.bests else state.evaluation
    gates = [
        *_check_metric_gates(accept, evaluation.metrics if evaluation else {}, state.parent_metrics or {})
    ]
    if accept.max_auc_dip is not None:
        gates.append(_dip_gate(state, accept.max_auc_dip))
    if (most := accept.max_lost_share) is not None:
        lost = state.quarantined_rows + state.skipped_rows
        told = f"{lost:,} of {rows:,} rows are quarantined or skipped, a share of {lost / rows:.4g}"
        gates.append(_gate("max_lost_share", lost / rows, most, told))
    failures = [f"{gate.name}: {gate.message}" for gate in gates if not gate.passed]
    verdict: Ending = "rejected" if failures else "finished"
    message = "; ".join(failures) or STOPPED_EARLY * ending.stopped_early
    return ending.model_copy(
        update={"state": verdict, "exit_status": EXIT_STATUS[verdict], "message": message, "gates": gates}
    )


def _check_metric_gates(
    accept: AcceptSpec, own: dict[str, Scores], parents: dict[str, Scores]
) -> Iterator[Gate]:
    for kind in ("at_least", "at_most", "max_drop"):
        for name, limit in getattr(accept, kind).items():
            stored = _as_stored(name, own)
            value, told = _look_up(stored, own)
            if kind == "max_drop" and value is not None:
                before, of_parent = _look_up(stored, parents)
                if before is None:
                    value, told = None, f"for the parent, {of_parent}"
                else:
                    value = _merit(stored, before) - _merit(stored, value)
                    change = f"{abs(value):.4f} {'worse' if value > 0 else 'better'}"
                    told += f", {change} than the parent's {before:.4f}"
            yield _gate(f"{kind}.{name}", value, limit, told)


def _dip_gate(state: RunState, most: float) -> Gate:
    """The parent's AUC stands for the time before the first step, so that a bad first hour shows too."""
    dip = state.training_aucs.deepest_dip(_look_up("auc", state.parent_metrics or {})[0] or 0.0)
    if dip is None:
        return _gate("max_auc_dip", None, most, "the dip is undefined, since no stretch of steps has an AUC")
    step, peak, auc = dip
    told = (
        f"the training AUC fell by {peak - auc:.4f}, from {peak:.4f} to {auc:.4f}, in the steps up to {step}"
    )
    return _gate("max_auc_dip", peak - auc, most, told)


def _gate(name: str, value: float | None, limit: float, told: str) -> Gate:
    is_floor = name.startswith("at_least")
    if value is None:
        return Gate(name=f"accept.{name}", passed=False, value=None, limit=limit, message=told)
    passed = value >= limit if is_floor else value <= limit
    told += f", and the {'least' if is_floor else 'most'} allowed is {limit:g}"
    return Gate(name=f"accept.{name}", passed=passed, value=value, limit=limit, message=told)


def _as_stored(name: str, metrics: dict[str, Scores]) -> str:
    score = split_metric_name(name)[1]
    return name.removesuffix(score) + as_stored(score, (own for scores in metrics.values() for own in scores))


def _look_up(name: str, metrics: dict[str, Scores]) -> tuple[float | None, str]:
    of_set, score = split_metric_name(name)
    of_set = of_set or next(iter(metrics), "validation")
    scores = metrics.get(of_set)
    if scores is None:
        return None, f"{score} is undefined, since no rows of {of_set} were scored"
    if score not in scores:
        meant = closest_match(score, scores)
        hint = f"did you mean {meant}?" if meant else f"it has {', '.join(scores)}"
        return None, f"{score} is undefined, since {of_set} has no such score ({hint})"
    value = scores[score]
    if value is None or not math.isfinite(value):
        counts = [f"{scores[side]:,.0f} {side}" for side in ("positives", "negatives") if side in scores]
        return None, f"{score} is undefined on {of_set}" + f" ({' and '.join(counts)})" * bool(counts)
    return value, f"{score} is {value:.4f} on {of_set}"


def _merit(name: str, value: float) -> float:
    return merit(split_metric_name(name)[1], value)
