"""The `evenkeel` command."""

import errno
import io
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from evenkeel.launcher.commands import (
    compare,
    data,
    doctor,
    drill,
    examples,
    horovod,
    incidents,
    inference,
    page,
    rank,
    run,
    status,
    submit,
)
from evenkeel.monitor.common.errors import (
    EXIT_BAD_INPUT,
    EXIT_STATUS,
    InputError,
    as_storage_error,
)
from evenkeel.monitor.common.formatting import printable
from evenkeel.monitor.common.garbage_collection import allow_gc_freeze

GROUPS: dict[str, list[Callable[..., None]]] = {
    "Getting started": [examples.demo, examples.examples, data.init, data.check],
    "Training": [run.run, status.stop],
    "Inspecting a run": [
        status.status,
        page.watch,
        page.report,
        compare.compare,
        incidents.incidents,
        incidents.replay,
    ],
    "Using a model": [
        inference.evaluate,
        inference.predict,
        inference.recommend,
        inference.generate,
        inference.export,
    ],
    "Clusters and set-up": [submit.submit, rank.rank, doctor.doctor, drill.drill, horovod.install_horovod],
}


class _GroupedCommands(TyperGroup):
    """Lists the commands by group. Typer does so only with Rich, which is slow to load and draws boxes round errors."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for title in GROUPS:
            with formatter.section(title):
                formatter.write_dl(
                    [
                        (name.ljust(width), (command.help or "").partition("\n")[0])
                        for name, command in self.commands.items()
                        if getattr(command, "rich_help_panel", None) == title
                    ]
                )


app = typer.Typer(
    cls=_GroupedCommands,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    epilog="Each command has its own help, with examples: evenkeel COMMAND --help",
)

for title, commands in GROUPS.items():
    for command in commands:
        app.command(rich_help_panel=title)(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"evenkeel {version('evenkeel')}")
        raise typer.Exit


@app.callback()
def _evenkeel(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Train TensorFlow models across MPI ranks, and keep the run numerically healthy.

    \b
    Examples:
      evenkeel demo                 # watch a run recover from a NaN
      evenkeel init clicks.csv      # draft job.yaml from your data
      evenkeel run job.yaml -n 2    # train on two ranks
      evenkeel predict runs/clicks new.csv -o predictions.csv
    """


def main() -> None:
    allow_gc_freeze()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except InputError as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(EXIT_BAD_INPUT)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            place = error.filename or "The output"
            message = f"{place} cannot be written: {error.strerror}. Make room, and try again."
        elif failure := as_storage_error(error):
            message = str(failure)
        else:
            raise
        print(f"Error: {printable(message)}", file=sys.stderr)
        sys.exit(EXIT_STATUS["failed"])
