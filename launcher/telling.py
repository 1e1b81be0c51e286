"""A run's state in words, for the progress display and for `status`."""

from evenkeel.monitor.journal import events
from evenkeel.monitor.journal.events import Scores
from evenkeel.monitor.journal.run_state import RunState
from evenkeel.monitor.phrases import counted

_LISTED_RANKS = 8
_COUNTS = ("rows", "positives", "negatives", "left_out_rows")


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02d}:{seconds:02d}" if hours else f"{minutes}:{seconds:02d}"


def losses_by_rank(window: events.Steps) -> str:
    losses = window.loss_mean
    if len(losses) <= _LISTED_RANKS:
        return " ".join("-" if loss is None else f"{loss:.4f}" for loss in losses)
    known = [(loss, rank) for rank, loss in enumerate(losses) if loss is not None] or [(0.0, 0)]
    return "{:.4f} (rank {}) to {:.4f} (rank {})".format(*min(known), *max(known))


def pace(state: RunState) -> list[str]:
    parts = []
    if state.window:
        parts.append(f"loss {losses_by_rank(state.window)}")
    if state.training_auc is not None:
        parts.append(f"train AUC {state.training_auc:.4f}")
    if state.learning_rate is not None:
        parts.append(f"rate {state.learning_rate:.3g}")
    if state.examples_per_second:
        parts.append(f"{state.examples_per_second:,.0f} rows/s")
    if state.seconds_left is not None:
        parts.append(f"{duration(state.seconds_left)} left")
    return parts


def position(state: RunState) -> str:
    return f"step {state.step}" + (f"/{state.last_step}" if state.last_step else "")


def scores(metrics: dict[str, Scores]) -> str:
    return "; ".join(f"{name} {_scores_of_a_set(found)}" for name, found in metrics.items())


def outcome(state: RunState) -> list[str]:
    """The lines that sum a run up."""
    why = f": {state.ending.message}" if state.ending and state.ending.message else ""
    if state.state == "failed" and not state.ending:
        why = ": its launcher died. The same command resumes it"
    lines = [f"{state.name}: {state.state} at {position(state)}{why}"]
    if state.evaluation:
        lines.append(f"  step {state.evaluation.step}: {scores(state.evaluation.metrics)}")
    if state.bests and state.evaluation and state.bests[-1].step != state.evaluation.step:
        lines.append(f"  best, step {state.bests[-1].step}: {scores(state.bests[-1].metrics)}")
    if state.parent:
        on_these_rows = f": {scores(state.parent_metrics)}" if state.parent_metrics else ""
        lines.append(f"  parent {state.parent.run}, step {state.parent.step}{on_these_rows}")
    if state.ending and state.ending.gates and state.state == "finished":
        lines.append(f"  accepted by {counted(len(state.ending.gates), 'gate')}")
    for rewind in state.rewinds:
        without = f", without {counted(len(rewind.excluded), 'file')}" * bool(rewind.excluded)
        lines.append(f"  by hand: from step {rewind.step}{without}")
    summary = state.summary()
    if state.incidents:
        counts = [counted(len(state.incidents), "incident"), counted(summary["rollbacks"], "rollback")]
        counts += [counted(summary["restarts"], "restart")] * bool(summary["restarts"])
        counts += [
            f"{counted(summary[f'{how}_rows'], 'row')} {how}"
            for how in ("quarantined", "skipped")
            if summary[f"{how}_rows"]
        ]
        lines.append(f"  {', '.join(counts)}")
    if state.learning_rate and any(
        i.cause == "divergence" and i.action == "rollback" for i in state.incidents
    ):
        lines.append(f"  after recovery's cuts, the learning rate settled on {state.learning_rate:.3g}")
    if state.state in ("diverged", "failed") and state.last_good_step is not None:
        lines.append(f"  the last good checkpoint is step {state.last_good_step}")
    return lines


def _scores_of_a_set(found: Scores) -> str:
    parts = []
    for name, value in found.items():
        if name == "auc" and value is None:
            positives, negatives = (int(found.get(side) or 0) for side in ("positives", "negatives"))
            parts.append(f"AUC undefined ({positives:,} positive and {negatives:,} negative rows)")
        elif name not in _COUNTS:
            label = {"auc": "AUC", "logloss": "log loss"}.get(name, name)
            parts.append(f"{label} {'undefined' if value is None else format(value, '.4f')}")
    if left_out := found.get("left_out_rows"):
        parts.append(f"{counted(int(left_out), 'row')} left out")
    return ", ".join(parts)
