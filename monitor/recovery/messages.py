"""An incident in plain words: what happened, where, what was done, and what to change."""

from dataclasses import dataclass

from evenkeel.monitor.common.formatting import counted, list_rows
from evenkeel.monitor.recovery.diagnosis import Diagnosis
from evenkeel.monitor.recovery.policy import Decision
from evenkeel.monitor.recovery.protocols import BadRow

_TRANSIENTS_WORTH_A_LOOK = 3


@dataclass(frozen=True, kw_only=True)
class Outcome:
    restored_step: int | None
    learning_rate: float
    hosts: list[str]
    transients_on_host: int


def describe_incident(diagnosis: Diagnosis, decision: Decision, outcome: Outcome) -> str:
    lines = [f"step {diagnosis.step}: {_symptom(diagnosis, outcome.hosts)}. {_evidence(diagnosis, decision)}"]
    lines += list_rows([place_of(bad_row) for bad_row in diagnosis.bad_rows])
    if diagnosis.origin:
        lines.append(f"First value that is not finite: {diagnosis.origin}")
    lines += [_action(diagnosis, decision, outcome), _advice(diagnosis, decision, outcome)]
    return "\n".join(line for line in lines if line)


def place_of(bad_row: BadRow) -> str:
    place = bad_row.description or f"{bad_row.file}, line {bad_row.line}"
    if bad_row.column:
        place += f", column {bad_row.column}" + (f" = {bad_row.value}" if bad_row.value else "")
    return place


def _symptom(diagnosis: Diagnosis, hosts: list[str]) -> str:
    fault = diagnosis.fault
    if not fault.ranks:
        return fault.what
    first, *others = fault.ranks
    who = f"rank {first} ({hosts[first]})"
    if fault.kind == "spike":
        return f"{fault.what}, because of {who}"
    if len(others) == 1:
        return f"{who} {fault.what}, as did rank {others[0]}"
    return f"{who} {fault.what}" + (f", as did {len(others)} other ranks" if others else "")


def _evidence(diagnosis: Diagnosis, decision: Decision) -> str:
    bad = len(diagnosis.bad_rows)
    match decision.cause:
        case "transient":
            return "Run again, the same step is healthy: the fault was transient."
        case "data":
            return (
                f"{counted(bad, 'row')} of {diagnosis.rows_in_step:,} {'causes' if bad == 1 else 'cause'} it:"
            )
        case "corruption":
            return "The weights are corrupt."
        case "model" if diagnosis.fault.kind == "out_of_range":
            return "The fault is in the model: its output is not a probability."
        case "model":
            return "It fails on fresh weights whatever the rows: the fault is in the model."
    evidence = "Most rows fail" if diagnosis.most_rows_fail else "No small set of rows causes it"
    return f"{evidence}: training has diverged{' again' if decision.repeats else ''}."


def _action(diagnosis: Diagnosis, decision: Decision, outcome: Outcome) -> str:
    rows_are = "row is" if len(diagnosis.bad_rows) == 1 else "rows are"
    match decision.action:
        case "retry":
            return "Nothing was changed. The step is run again and training goes on."
        case "quarantine":
            return f"The {rows_are} quarantined and training goes on."
        case "stop":
            return f"Training stops: {decision.why_stop}. No checkpoint holds the fault."
    back = f"Rolled back to checkpoint {outcome.restored_step}"
    if decision.skip:
        steps = f"steps {decision.skip.first} to {decision.skip.last}"
        return f"{back}. Lower learning rates did not move the fault, so the data of {steps} is skipped."
    if decision.cut != 1:
        tried = f", the best of {decision.rates_tried} rates in short trials" if decision.rates_tried else ""
        return f"{back}, and the learning rate is cut to {outcome.learning_rate:.3g}{tried}."
    return (
        f"{back}; the {rows_are} quarantined."
        if diagnosis.bad_rows
        else f"{back}; training goes on unchanged."
    )


def _advice(diagnosis: Diagnosis, decision: Decision, outcome: Outcome) -> str:
    match decision.cause:
        case "transient" if outcome.transients_on_host >= _TRANSIENTS_WORTH_A_LOOK:
            return (
                f"That makes {outcome.transients_on_host} transient faults on this host: check its hardware."
            )
        case "transient":
            return ""
        case "data":
            return "To fix it: correct such rows, or make the model safe for them."
        case "corruption":
            return "If this comes back on the same host, check its memory."
        case "model" if diagnosis.fault.kind == "out_of_range":
            return "To fix it: set model.output to logit, or end the model with a sigmoid."
        case "model":
            return "To fix it: look for a log, root or division that the model's first weights make infinite."
    if decision.skip:
        return "To fix it: look at the rows of those steps."
    return "To avoid it: lower train.optimizer.learning_rate, or add a warm-up or train.optimizer.clip_norm."
