"""`evenkeel status` and `evenkeel stop`."""

import json
import time
from contextlib import suppress
from typing import Annotated

import typer

from evenkeel.launcher.commands import options
from evenkeel.monitor.common.errors import writing_to
from evenkeel.monitor.common.formatting import printable
from evenkeel.monitor.common.run_folder import RunFolder

_POLL_SECONDS = 0.1


def status(
    run: options.Run,
    as_json: Annotated[bool, typer.Option("--json", help="Print the summary as JSON.")] = False,
) -> None:
    """Show a run's state, progress and metrics.

    It works on a live run and on one that has ended. It also lists the run's data findings and incidents.

    \b
    Examples:
      evenkeel status runs/clicks
      evenkeel status runs/clicks --json
    """
    from evenkeel.launcher.console import status_text
    from evenkeel.monitor.journal.reader import read_state

    state = read_state(RunFolder.existing(run))
    if as_json:
        print(json.dumps(state.summary(), indent=1))
        return
    first, *rest = status_text.format_summary(state)
    if state.data_check:
        rest += [f"  {line}" for line in status_text.format_data_findings(state.data_check)]
    rest += status_text.format_incidents(state) + status_text.format_next_steps(state)
    pace = "  ".join(status_text.format_progress(state))
    print(printable("\n".join([first, f"  {pace}", *rest] if pace else [first, *rest])))


def stop(
    run: options.Run,
    wait: Annotated[bool, typer.Option("--wait/--no-wait", help="Wait until the run has saved.")] = True,
) -> None:
    """Ask a run to save a checkpoint and stop.

    The run stops after its next step. To resume it, repeat the command that started it.

    \b
    Examples:
      evenkeel stop runs/clicks
    """
    from evenkeel.launcher.console import status_text
    from evenkeel.monitor.common.stop_requests import stop_file
    from evenkeel.monitor.journal.reader import read_state

    folder = RunFolder.existing(run)
    request = stop_file(folder)
    if read_state(folder).state != "running":
        print(printable(f"{run} is not running. If a Slurm job for it is pending, `scancel` cancels that."))
    while read_state(folder).state == "running":
        with writing_to(request):
            # The request is repeated, since a launcher that is just starting clears old requests away.
            request.touch()
        if not wait:
            print(printable(f"Asked {run} to stop."))
            return
        time.sleep(_POLL_SECONDS)
    with suppress(OSError):
        request.unlink()
    print(printable("\n".join(status_text.format_summary(read_state(folder)))))
