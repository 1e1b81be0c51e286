"""Formats a run's state for the progress display and for `evenkeel status`."""

import time
from collections.abc import Container

from evenkeel.monitor.common.formatting import counted, list_rows
from evenkeel.monitor.common.metric_names import (
    brief_metrics,
    display_name,
    is_count,
    sliced_set,
)
from evenkeel.monitor.journal import events
from evenkeel.monitor.journal.events import SCRIPT_ENGINE, Scores
from evenkeel.monitor.journal.run_state import RunState

_LISTED_RANKS = 8
_LINE_WIDTH = 100
_LISTED_INCIDENTS = 10


def _format_duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02d}:{seconds:02d}" if hours else f"{minutes}:{seconds:02d}"


def _format_rank_losses(window: events.Steps) -> str:
    losses = window.loss_mean
    if len(losses) <= _LISTED_RANKS:
        return " ".join("-" if loss is None else f"{loss:.4f}" for loss in losses)
    known = [(loss, rank) for rank, loss in enumerate(losses) if loss is not None] or [(0.0, 0)]
    return "{:.4f} (rank {}) to {:.4f} (rank {})".format(*min(known), *max(known))


def format_progress(state: RunState) -> list[str]:
    parts = []
    if window := state.standing_window:
        parts.append(f"loss {_format_rank_losses(window)}")
    if state.training_auc is not None:
        parts.append(f"train AUC {state.training_auc:.4f}")
    if state.learning_rate is not None:
        parts.append(f"learning rate {state.learning_rate:.3g}")
    if state.examples_per_second:
        parts.append(f"{state.examples_per_second:,.0f} rows/s")
    if state.seconds_left is not None:
        parts.append(f"{_format_duration(state.seconds_left)} left")
    return parts


def format_step(state: RunState) -> str:
    return f"step {state.step}" + (f"/{state.last_step}" if state.last_step else "")


def format_metrics(metrics: dict[str, Scores], chosen_by: str = "") -> str:
    """Format each whole set's main metrics, and the one that picks the best model."""
    return "; ".join(
        f"{name} {', '.join(_format_values(values, [*brief_metrics(values), chosen_by]))}"
        for name, values in metrics.items()
        if not sliced_set(name, metrics)
    )


def _format_all_metrics(heading: str, metrics: dict[str, Scores]) -> list[str]:
    lines = []
    for name, values in metrics.items():
        if whole := sliced_set(name, metrics):
            main = ", ".join(_format_values(values, brief_metrics(metrics[whole])))
            lines.append(f"    {name} ({counted(int(values.get('rows') or 0), 'row')}): {main}")
            continue
        lines.append(f"  {heading}: {name}")
        for number, part in enumerate(_format_values(values, values)):
            if len(lines[-1]) + len(part) > _LINE_WIDTH:
                lines[-1:] = [f"{lines[-1]},", f"    {part}"]
            else:
                lines[-1] += f", {part}" if number else f" {part}"
    return lines


def format_summary(state: RunState) -> list[str]:
    """Return the lines that sum a run up."""
    status = state.status
    why = f": {status.reason}" if status.reason else ""
    if state.state == "running" and status.since is not None:
        why = f", for {_format_duration(max(time.time() - status.since, 0))} now{why}"
    when = "before the first step" if state.is_rejected_untrained else f"at {format_step(state)}"
    has_steps = state.engine != SCRIPT_ENGINE or state.guards or state.step
    lines = [f"{state.name}: {status.name} {when}{why}" if has_steps else f"{state.name}: {status.name}{why}"]
    for number in sorted(state.guards) if len(state.guards) > 1 else ():
        guard = state.describe_guard(number)
        how = "finished" if guard.is_finished else "unfinished"
        metrics = f": {format_metrics(guard.evaluation.metrics)}" if guard.evaluation else ""
        lines.append(f"  guard {number} ({guard.name}), {how} at step {guard.step}{metrics}")
    if state.evaluation:
        lines += _format_all_metrics(f"step {state.evaluation.step}", state.evaluation.metrics)
    if state.bests and state.evaluation and (best := state.bests[-1]).step != state.evaluation.step:
        lines.append(f"  best, step {best.step}: {format_metrics(best.metrics, best.chosen_by)}")
    lines += [f"  {warning}" for warning in state.model_warnings()]
    if state.parent:
        parent_metrics = f": {format_metrics(state.parent_metrics)}" if state.parent_metrics else ""
        lines.append(f"  parent {state.parent.run}, step {state.parent.step}{parent_metrics}")
    if state.ending and state.ending.gates and state.state == "finished":
        lines.append(f"  accepted by {counted(len(state.ending.gates), 'gate')}")
    if (findings := state.data_findings) and not state.is_rejected_untrained:
        kinds = ", ".join(dict.fromkeys(finding.kind for finding in findings))
        waived = sum(finding.waived for finding in findings)
        of_them = f", {waived:,} waived" if waived else ""
        lines.append(f"  {counted(len(findings), 'data finding')} ({kinds}){of_them}")
    for rewind in state.rewinds:
        lines += [f"  {line}" for line in (rewind.describe(), *list_rows(rewind.excluded))]
    return lines + _format_recovery(state)


def _format_recovery(state: RunState) -> list[str]:
    """Return the lines that say what recovery did, and what that cost."""
    lines, notices, counts = [], state.count("notice"), []
    if faults := len(state.incidents) - notices:
        counts = [counted(faults, "incident"), counted(state.count("rollback"), "rollback")]
        if restarts := state.count("restart"):
            counts.append(counted(restarts, "restart"))
    if counts := counts + state.describe_costs():
        lines.append(f"  {', '.join(counts)}")
    if notices:
        causes = dict.fromkeys(one.cause for one in state.incidents if one.action == "notice")
        advice = "check the model before it ships"
        lines.append(f"  {counted(notices, 'notice')} ({', '.join(causes)}) with no fix: {advice}")
    has_cuts = any(i.cause == "divergence" and i.action == "rollback" for i in state.incidents)
    if state.learning_rate and has_cuts:
        lines.append(f"  after recovery's cuts, the learning rate settled on {state.learning_rate:.3g}")
    if state.state in ("diverged", "failed") and state.last_good_step is not None:
        lines.append(f"  the last good checkpoint is step {state.last_good_step}")
    return lines


def format_next_steps(state: RunState) -> list[str]:
    """Return a heading and the steps, each command on a line of its own, or nothing if no step is needed."""
    lines = []
    for step in state.next_steps:
        lines += [f"  - {step.text}", *([f"      {step.command}"] if step.command else [])]
    return ["What to do next:", *lines] if lines else []


def format_data_findings(check: events.DataChecked) -> list[str]:
    """Return a heading and a line for each finding, or one line that says that there is none."""
    compared = f", compared with {check.reference}" if check.reference else ""
    if not check.findings:
        return [f"no findings in the data{compared}"]
    heading = f"{counted(len(check.findings), 'finding')} in the data{compared}:"
    return [heading, *(f"  {finding.describe()}" for finding in check.findings)]


def format_incident_kind(incident: events.Incident) -> str:
    if incident.action == "notice":
        return f"notice ({incident.cause})"
    return f"{incident.cause}, {incident.action}"


def format_incidents(state: RunState) -> list[str]:
    """Return the latest incidents in brief, each with its evidence."""
    lines = []
    if (earlier := len(state.incidents) - _LISTED_INCIDENTS) > 0:
        lines.append(f"  `evenkeel incidents` also lists the {counted(earlier, 'incident')} before these:")
    for incident in state.incidents[-_LISTED_INCIDENTS:]:
        heading = incident.message.partition("\n")[0].removesuffix(":")
        lines.append(f"  {incident.number}. {format_incident_kind(incident)}: {heading}")
        lines += [f"     - {sentence}" for sentence in incident.evidence]
    return lines


def _format_values(values: Scores, names: Container[str]) -> list[str]:
    parts = []
    for name, value in ((name, value) for name, value in values.items() if name in names):
        if name == "auc" and value is None and "positives" in values:
            positives, negatives = (int(values.get(side) or 0) for side in ("positives", "negatives"))
            parts.append(f"AUC undefined ({positives:,} positive and {negatives:,} negative rows)")
        elif not is_count(name):
            parts.append(f"{display_name(name)} {'undefined' if value is None else format(value, '.4f')}")
    if uncounted := values.get("left_out_rows"):
        parts.append(f"{counted(int(uncounted), 'row')} not counted (prediction not finite)")
    return parts
