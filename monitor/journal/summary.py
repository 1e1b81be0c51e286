"""The summary of a run, which `summary.json` holds and `evenkeel status --json` prints."""

from typing import Any

from evenkeel.monitor.journal.next_steps import list_next_steps
from evenkeel.monitor.journal.run_facts import RunFacts
from evenkeel.monitor.journal.status import find_status

SUMMARY_FORMAT = 1
_INCIDENT_SUMMARY = {"number", "step", "rank", "host", "tensor", "cause", "action", "restored_step"}
_INCIDENT_SUMMARY |= {"rows", "seconds", "detector", "learning_rate", "message", "evidence", "guard", "task"}


def _summarize_guard(run: RunFacts, number: int) -> dict[str, Any]:
    guard = run.describe_guard(number)
    return {
        "number": number,
        "name": guard.name,
        "finished": guard.is_finished,
        "step": guard.step,
        "metrics": guard.evaluation.metrics if guard.evaluation else {},
        "weights_sha256": guard.weights_sha256,
    }


def summarize_run(run: RunFacts) -> dict[str, Any]:
    status = find_status(run)
    best = run.bests[-1] if run.bests else None
    parent = run.parent.model_dump(exclude={"time", "type"}) if run.parent else None
    return {
        "format": SUMMARY_FORMAT,
        "name": run.name,
        "state": run.state,
        "status": status.name,
        "message": status.reason,
        "next_steps": [step._asdict() for step in list_next_steps(run)],
        "step": run.step,
        "last_step": run.last_step,
        "ranks": run.ranks,
        "engine": run.engine,
        "examples_per_second": run.examples_per_second,
        "evaluation_step": run.evaluation.step if run.evaluation else None,
        "metrics": run.evaluation.metrics if run.evaluation else {},
        "confusion": run.evaluation.model_dump()["confusions"] if run.evaluation else {},
        "best": {"step": best.step, "metrics": best.metrics} if best else None,
        "warnings": [warning.model_dump() for warning in run.model_warnings()],
        "rollbacks": run.count("rollback"),
        "restarts": run.count("restart"),
        "discarded_steps": run.discarded_steps,
        "quarantined_rows": run.quarantined_rows,
        "skipped_rows": run.skipped_rows,
        "learning_rate": run.learning_rate,
        "last_good_checkpoint_step": run.last_good_step,
        "weights_sha256": run.ending.weights_sha256 if run.ending else None,
        "parent": parent and parent | {"metrics": run.parent_metrics or {}},
        "gates": [gate.model_dump() for gate in run.ending.gates] if run.ending else [],
        "data_findings": [finding.summary() for finding in run.data_findings],
        "waived_data_findings": [finding.summary() for finding in run.data_findings if finding.waived],
        "guards": [_summarize_guard(run, number) for number in sorted(run.guards)],
        "rewinds": [rewind.model_dump(include={"time", "step", "excluded"}) for rewind in run.rewinds],
        "incidents": [incident.model_dump(include=_INCIDENT_SUMMARY) for incident in run.incidents],
    }
