"""`evenkeel incidents` and `evenkeel replay`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from evenkeel.launcher.commands import options
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.formatting import printable
from evenkeel.monitor.common.run_folder import RunFolder


def incidents(run: options.Run) -> None:
    """List a run's incidents with their diagnoses.

    Each incident has a number, which the replay command takes, and a folder that holds its evidence.

    \b
    Examples:
      evenkeel incidents runs/clicks
    """
    from evenkeel.launcher.console.status_text import format_incident_kind
    from evenkeel.monitor.journal.reader import read_state

    folder = RunFolder.existing(run)
    found = read_state(folder).incidents
    for incident in found:
        heading = f"{incident.number}. {format_incident_kind(incident)}, {incident.seconds:.2f} s"
        lines = [f"{heading} ({folder.incident(incident.number)})", *incident.message.splitlines()]
        print(printable("\n   ".join(lines)), end="\n\n")
    if not found:
        print(f"{run} has had no incidents.")


def replay(
    run: options.Run,
    number: Annotated[int, typer.Argument(metavar="N", help="The incident's number.")],
    debug: Annotated[bool, typer.Option("--debug", help="Run the step op by op under pdb.")] = False,
    model_file: Annotated[
        Path | None,
        typer.Option(
            "--model-file", metavar="FILE", help="A custom model's file to try in place of the run's."
        ),
    ] = None,
) -> None:
    """Run the failing step of an incident again.

    The step runs in this process, without MPI, on the batch and the weights that the incident kept. The output
    says whether the fault is reproduced.

    \b
    Examples:
      evenkeel replay runs/clicks 1
      evenkeel replay runs/clicks 1 --debug
    """
    from evenkeel.monitor.recovery.incident_store import read_incident

    folder = RunFolder.existing(run)
    if not folder.incident(number).is_dir():
        raise InputError(f"{run} has no incident {number}. To list them: evenkeel incidents {run}")
    record = read_incident(folder.incident(number))
    incident = record.incident
    print(printable(incident.message), end="\n\n", flush=True)
    if incident.action == "notice":
        print("This is a notice. No step was rejected, so no batch was kept to replay.")
        return
    if "batch" not in record.tensors:
        print("This incident was not found in a training step, so it has no batch to replay.")
        return
    if not folder.job.exists():
        batch = folder.incident(number) / "batch.safetensors"
        print(f"This run is a script's, so only the script can run the step. Its batch is in {batch}.")
        return

    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ["KERAS_BACKEND"] = "tensorflow"
    from evenkeel.jobs.debug.replay import Replay

    step = Replay(folder, record, model_file)
    if step.unused_changes:
        print(printable(f"{step.unused_changes} To try the change, pass --model-file FILE."))
    if debug:
        import pdb

        print("Set a breakpoint in the model with `break FILE:LINE`, then `continue`.")
        pdb.runcall(step.run_eagerly)
        return
    found = step.run()
    health = found.health
    print(f"Step {incident.step} on the {health.rows:.0f} rows of rank {incident.rank or 0}: ", end="")
    weight = health.weight or 1
    print(f"loss {health.loss / weight:.4g}, gradient norm {health.gradient_norm / weight:.4g}")
    if found.fault:
        print(f"Reproduced: {'' if found.fault.kind == 'spike' else 'it '}{found.fault.what}.")
    elif incident.cause == "transient":
        print("The step is healthy, as it was when run again in training: the fault was transient.")
    elif incident.cause == "hardware":
        print(
            "The step is healthy in this process. One process cannot show that a rank differs from the others: "
            "the evidence above does. Test the hardware of the host."
        )
    elif incident.detector:
        print(f"These rows are finite. The {incident.detector} detector saw other rows too: see health.csv.")
    else:
        print(printable(f"The step is healthy here{f', with {model_file}' if model_file else ''}."))
    if found.origin:
        print(printable(f"First value that is not finite: {found.origin}"))
