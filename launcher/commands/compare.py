"""`evenkeel compare`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from evenkeel.monitor.common.formatting import printable


def compare(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="The run folders to compare.")],
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the comparison as JSON, with all metrics.")
    ] = False,
) -> None:
    """Compare the metrics and settings of several runs.

    Only the settings in which the runs differ are shown.

    \b
    Examples:
      evenkeel compare runs/baseline runs/wider
    """
    from evenkeel.launcher.compare import compare_runs, format_comparison

    comparison = compare_runs(runs)
    print(
        json.dumps(comparison, indent=1) if as_json else printable("\n".join(format_comparison(comparison)))
    )
