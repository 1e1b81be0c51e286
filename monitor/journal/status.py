"""A run's status in one word and one sentence. The page, `evenkeel status`, the summary and /metrics all show it."""

from typing import Literal, NamedTuple, get_args

from evenkeel.monitor.common.errors import Ending
from evenkeel.monitor.journal import events
from evenkeel.monitor.journal.run_facts import RunFacts

LiveStatus = Literal["starting", "running", "recovering", "stalled", "restarting"]
STATUS_NAMES: tuple[str, ...] = (*get_args(LiveStatus), *get_args(Ending))

_NAMED_RANKS = 4
_WORK_BETWEEN_STEPS = {
    "evaluating": "The ranks are evaluating the model.",
    "saving": "The ranks are waiting for a save.",
    "compiling": "The ranks are compiling a step.",
    "script": "The script is running outside any guard.",
}


class Status(NamedTuple):
    name: LiveStatus | Ending
    """The state of a run that has ended. Any other has the state `running`, which this refines."""
    reason: str = ""
    since: float | None = None
    """When the status began, or None while the run trains and all is well."""


def find_status(run: RunFacts) -> Status:
    if run.ending:
        return Status(run.ending.state, run.ending.message, run.ending.time)
    if run.state != "running":
        return Status(run.state, "its launcher is gone, and recorded no ending", run.last_event_at)
    phase, since = run.phase.name, run.phase.since
    undone = next((one for one in reversed(run.open_incidents) if one.restored_step is not None), None)
    match phase:
        case "starting":
            return Status("starting", "The ranks are starting, and have not finished a step yet.", since)
        case "restarting":
            where = f" from step {undone.restored_step}, after incident {undone.number}" if undone else ""
            return Status("restarting", f"The ranks are starting again{where}.", since)
        case "diagnosing":
            return Status("recovering", "Training is paused while a fault is diagnosed.", since)
        case "stalled":
            return Status("stalled", f"The ranks make no progress.{_name_awaited_ranks(run)}", since)
        case "silent":
            reason = "Its launcher holds the run folder, but has stopped writing the journal."
            return Status("stalled", reason, since)
    if undone and phase != "script":
        reason = (
            f"After incident {undone.number} the run went back to step {undone.restored_step}, "
            f"and it has not got past step {undone.step} yet."
        )
        return Status("recovering", reason, undone.time)
    if phase == "evaluating" and run.engine == events.SCRIPT_ENGINE:
        # A guard takes whatever follows a call of fit for an evaluation.
        return Status("running", "The script is evaluating, or doing other work between steps.", since)
    return Status("running") if phase == "training" else Status("running", _WORK_BETWEEN_STEPS[phase], since)


def _name_awaited_ranks(run: RunFacts) -> str:
    ranks, hosts = run.phase.ranks, dict(enumerate(run.hosts))
    names = [
        f"rank {rank}" + (f" on {hosts[rank]}" if rank in hosts else "") for rank in ranks[:_NAMED_RANKS]
    ]
    more = f" and {len(ranks) - len(names):,} more" if len(ranks) > len(names) else ""
    return f" They wait for {', '.join(names)}{more}." if ranks else ""
