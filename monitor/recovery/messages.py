"""An incident in plain words: what happened, where, the evidence, what was done, and what to change."""

from dataclasses import dataclass

from evenkeel.monitor.common.formatting import counted, list_evidence, list_rows
from evenkeel.monitor.recovery.diagnosis import Diagnosis
from evenkeel.monitor.recovery.policy import Decision
from evenkeel.monitor.recovery.protocols import BadRange, BadRow

_TRANSIENTS_WORTH_A_LOOK = 3


@dataclass(frozen=True, kw_only=True)
class Outcome:
    restored_step: int | None
    learning_rate: float
    """The learning rate that the step of the fault now has."""
    hosts: list[str]
    transients_on_host: int
    released_rows: int


def describe_incident(diagnosis: Diagnosis, decision: Decision, outcome: Outcome) -> str:
    lines = [
        f"step {diagnosis.step}: {_symptom(diagnosis, outcome.hosts)}. {_conclusion(diagnosis, decision)}"
    ]
    places = [_place_of_range(diagnosis.bad_range)] if diagnosis.bad_range else []
    lines += list_rows(places + [place_of(row) for row in diagnosis.bad_rows])
    if diagnosis.origin:
        lines.append(f"First value that is not finite: {diagnosis.origin}")
    lines += list_evidence(diagnosis.evidence)
    lines.append(_action(diagnosis, decision, outcome))
    if decision.withdraws_from is not None:
        lines.append(f"The cuts are withdrawn, and the learning rate is {outcome.learning_rate:.3g} again.")
    if outcome.released_rows:
        lines.append(f"This clears {counted(outcome.released_rows, 'row')}, now released from quarantine.")
    lines.append(_advice(diagnosis, decision, outcome))
    return "\n".join(line for line in lines if line)


def place_of(row: BadRow) -> str:
    place = row.description or f"{row.file}, line {row.line}"
    if row.column:
        place += f", column {row.column}" + (f" = {row.value}" if row.value else "")
    return place + _task_of(row)


def _task_of(row: BadRow) -> str:
    return f", the label of the task {row.task}" if row.task else ""


def _place_of_range(found: BadRange) -> str:
    row = found.first_bad_row
    extent = "the whole file" if found.is_whole_file else "lines {} to {}".format(*found.lines)
    column = f", column {row.column} = {row.value} in line {row.line}" if row.column else ""
    return f"{row.file}, {extent} ({counted(len(found.keys), 'row')}){column}{_task_of(row)}"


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


def _conclusion(diagnosis: Diagnosis, decision: Decision) -> str:
    count = len(diagnosis.bad_rows)
    match decision.cause:
        case "transient":
            return "Run again, the same step is healthy: the fault was transient."
        case "hardware":
            return "The fault is in the hardware or its process, and not in the rows or the weights."
        case "data" if diagnosis.bad_range:
            return "A range of bad rows causes it:"
        case "data" if diagnosis.is_recurring:
            return "Such rows keep coming, so they are part of the data."
        case "data" if not count:
            return "The step's rows cause it."
        case "data" if diagnosis.restore_up_to is not None:
            return f"{counted(count, 'row')} of an earlier step caused it:"
        case "data":
            return f"{counted(count, 'row')} of {diagnosis.rows_in_step:,} {'causes' if count == 1 else 'cause'} it:"
        case "shift":
            return "The model is healthy, and the data has changed."
        case "corruption":
            return "The weights are corrupt."
        case "model" if diagnosis.fault.kind == "out_of_range":
            return "The fault is in the model: its output is not a probability."
        case "model":
            return "It fails on fresh weights, and no step is healthy: the fault is in the model."
    return f"The weights cause it: training has diverged{' again' if decision.repeats else ''}."


def _action(diagnosis: Diagnosis, decision: Decision, outcome: Outcome) -> str:
    back = f"Rolled back to checkpoint {outcome.restored_step}"
    if decision.skips_step:
        done = "the step is skipped"
    elif diagnosis.bad_range:
        done = "the file is excluded" if diagnosis.bad_range.is_whole_file else "the range is excluded"
        if diagnosis.bad_rows:
            done += f" (with {counted(len(diagnosis.bad_rows), 'other row')} quarantined)"
    else:
        done = "the row is quarantined" if len(diagnosis.bad_rows) == 1 else "the rows are quarantined"
    match decision.action:
        case "retry":
            return "Nothing was changed. The step is run again and training goes on."
        case "notice" if decision.reason:
            return (
                f"Training goes on as it would unguarded, because {decision.reason}. The model may be poor."
            )
        case "notice":
            return "Nothing was changed, and training goes on."
        case "quarantine" if decision.reason:
            return f"{done.capitalize()}, because {decision.reason}, and training goes on."
        case "quarantine":
            return f"{done.capitalize()} and training goes on."
        case "restart":
            return f"{back}, and the ranks stop so that they can be started again."
        case "stop":
            return f"Training stops: {decision.reason}. No checkpoint holds the fault."
    if decision.cut != 1:
        tried = (
            f", the best of {diagnosis.trials} learning rates in short trials" if diagnosis.trials > 1 else ""
        )
        return f"{back}, and the learning rate is cut to {outcome.learning_rate:.3g}{tried}."
    return f"{back}; {done}." if decision.cause == "data" else f"{back}; training goes on unchanged."


def _advice(diagnosis: Diagnosis, decision: Decision, outcome: Outcome) -> str:
    match decision.cause:
        case "transient" if outcome.transients_on_host >= _TRANSIENTS_WORTH_A_LOOK:
            return (
                f"That makes {outcome.transients_on_host} transient faults on this host: check its hardware."
            )
        case "transient":
            return ""
        case "hardware":
            return "To fix it: check the hardware of the host, or run without that host."
        case "data" if diagnosis.bad_range:
            return "To fix it: correct those rows, or exclude the file with --exclude."
        case "data":
            return "To fix it: correct such rows, or make the model safe for them."
        case "shift":
            return "If the change is not meant, correct the data. If the rows are sorted, shuffle them."
        case "corruption":
            return "If this comes back on the same host, check its memory."
        case "model" if diagnosis.fault.kind == "out_of_range":
            return "To fix it: set model.output to logit, or end the model with a sigmoid."
        case "model":
            return "To fix it: look for a log, root or division that the model's first weights make infinite."
    if diagnosis.is_few_rows and diagnosis.origin:
        return "To fix it: make that op safe for the values that training leads to, or bound its input."
    return (
        "To avoid it: lower the learning rate, or add a warm-up or gradient clipping. In a job file, see "
        "train.optimizer.learning_rate (and that of any train.embedding_optimizer) and train.optimizer.clip_norm."
    )
