"""A run's state in words, for the progress display and for `status`."""

from collections.abc import Container

from evenkeel.monitor.common.formatting import counted
from evenkeel.monitor.common.metric_names import COUNTS, display_name
from evenkeel.monitor.journal import events
from evenkeel.monitor.journal.events import Scores
from evenkeel.monitor.journal.run_state import RunState

_LISTED_RANKS = 8
_SCORES_IN_BRIEF = 2
_LINE_WIDTH = 100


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


def scores(metrics: dict[str, Scores], chosen_by: str = "") -> str:
    """Each set's first scores, and the one that picks the best model."""

    def brief(found: Scores) -> list[str]:
        first = [name for name in found if name not in COUNTS][:_SCORES_IN_BRIEF]
        return _spelt_scores(found, [*first, chosen_by])

    return "; ".join(f"{name} {', '.join(brief(found))}" for name, found in metrics.items())


def _in_full(heading: str, metrics: dict[str, Scores]) -> list[str]:
    lines = []
    for name, found in metrics.items():
        lines.append(f"  {heading}: {name}")
        for number, part in enumerate(_spelt_scores(found, found)):
            if len(lines[-1]) + len(part) > _LINE_WIDTH:
                lines[-1:] = [f"{lines[-1]},", f"    {part}"]
            else:
                lines[-1] += f"{',' * bool(number)} {part}"
    return lines


def outcome(state: RunState) -> list[str]:
    """The lines that sum a run up."""
    why = f": {state.ending.message}" if state.ending and state.ending.message else ""
    if state.state == "failed" and not state.ending:
        why = ": its launcher died. The same command resumes it"
    lines = [f"{state.name}: {state.state} at {position(state)}{why}"]
    if state.evaluation:
        lines += _in_full(f"step {state.evaluation.step}", state.evaluation.metrics)
    if state.bests and state.evaluation and (best := state.bests[-1]).step != state.evaluation.step:
        lines.append(f"  best, step {best.step}: {scores(best.metrics, best.chosen_by)}")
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


def _spelt_scores(found: Scores, names: Container[str]) -> list[str]:
    parts = []
    for name, value in ((name, value) for name, value in found.items() if name in names):
        if name == "auc" and value is None:
            positives, negatives = (int(found.get(side) or 0) for side in ("positives", "negatives"))
            parts.append(f"AUC undefined ({positives:,} positive and {negatives:,} negative rows)")
        elif name not in COUNTS:
            parts.append(f"{display_name(name)} {'undefined' if value is None else format(value, '.4f')}")
    if left_out := found.get("left_out_rows"):
        parts.append(f"{counted(int(left_out), 'row')} left out")
    return parts
