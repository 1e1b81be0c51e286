"""`evenkeel status`."""

import json
from typing import Annotated

import typer

from evenkeel.launcher.commands import options


def status(
    run: options.Run,
    as_json: Annotated[bool, typer.Option("--json", help="Print the summary as JSON.")] = False,
) -> None:
    """Show where a run stands, live or ended."""
    from evenkeel.launcher.console import status_text
    from evenkeel.monitor.common.formatting import printable
    from evenkeel.monitor.common.run_folder import RunFolder
    from evenkeel.monitor.journal.reader import read_state

    state = read_state(RunFolder.existing(run))
    if as_json:
        print(json.dumps(state.summary(), indent=1))
        return
    first, *rest = status_text.format_summary(state)
    pace = "  ".join(status_text.format_progress(state))
    print(printable("\n".join([first, f"  {pace}", *rest] if pace else [first, *rest])))
