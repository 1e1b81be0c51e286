"""What is asked of a folder before a job or a script runs in it: whose is it, and is there work left?"""

from datetime import datetime

from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.journal.run_state import RunState


def refuse_foreign_folder(folder: RunFolder, *, for_script: bool) -> None:
    if for_script and folder.identity.exists():
        raise InputError(f"{folder.path} holds the run of a job file. Choose another run folder.")
    written = folder.results if for_script else folder.own_files
    taken = next((path for path in written if path.exists()), None)
    if taken and not (folder.events if for_script else folder.identity).exists():
        advice = "Choose another." if for_script else "Pass another --run-dir."
        raise InputError(f"{folder.path} is not a run folder, and a run would overwrite {taken}. {advice}")


def is_complete(state: RunState, last_step: int | None = None) -> bool:
    """Whether training is over, accepted or not. A run that is made longer goes on."""
    ending = state.ending
    if ending is None or ending.state not in ("finished", "rejected"):
        return False
    return ending.stopped_early or state.step >= (last_step or 0)


def how_it_ended(folder: RunFolder, state: RunState) -> str:
    """Of a run that is complete."""
    assert state.ending
    when = f"on {datetime.fromtimestamp(state.ending.time).astimezone():%Y-%m-%d at %H:%M %Z}, at step {state.step}"
    if state.state == "rejected":
        return f"{folder.path} was rejected {when}: {state.ending.message}."
    return f"{folder.path} finished {when}."


def nothing_to_do(folder: RunFolder, state: RunState) -> str:
    return f"{how_it_ended(folder, state)} Nothing to do."
