"""`evenkeel demo` and `evenkeel examples`, which use the example jobs of the package."""

import shlex
import shutil
from itertools import count
from pathlib import Path
from typing import Annotated

import typer

from evenkeel.launcher.commands import options
from evenkeel.monitor.common.errors import InputError, writing_to
from evenkeel.monitor.common.run_folder import RunFolder

# The installed package has the layout of the repository, so the paths that the manual gives hold in the copy.
_PACKAGE = Path(__file__).resolve().parents[2]
_FOLDERS = ("jobs/examples", "deploy", "docs")
_NOT_COPIED = ("__pycache__", "__init__.py", "generate", "ml-latest-small")
_DEFAULT_FOLDER = Path("evenkeel-examples")
_DEMO_FAULT = "nan-prediction@130:1"


def demo(
    run_dir: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="The run folder. The default is runs/demo, or runs/demo-2 and so on.",
            callback=options.refuse_url,
        ),
    ] = None,
    overrides: options.Overrides = None,
) -> None:
    """Train a small model that recovers from a NaN.

    The demo generates a click log, trains on it with two ranks, injects a NaN and prints the diagnosis.

    \b
    Examples:
      evenkeel demo
    """
    from evenkeel.jobs.debug.injections import Injection
    from evenkeel.jobs.examples.clicks import ClickLog, write_csv
    from evenkeel.jobs.job_file import load_job
    from evenkeel.launcher.console.progress import Terminal
    from evenkeel.launcher.launch import launch

    names = (Path("runs") / ("demo" if n == 1 else f"demo-{n}") for n in count(1))
    folder = RunFolder(run_dir or next(path for path in names if not path.exists()))
    inputs, log = folder.path / "generated", ClickLog()
    with writing_to(inputs):
        inputs.mkdir(parents=True, exist_ok=True)
        write_csv(log.columns(), inputs / "clicks.csv")
        shutil.copyfile(_PACKAGE / "jobs/examples/clicks.yaml", inputs / "clicks.yaml")

    terminal = Terminal()
    terminal.say(f"Generated a click log of {log.rows:,} rows in {inputs}. The demo is:")
    terminal.say(f"  evenkeel run {inputs / 'clicks.yaml'} --inject {_DEMO_FAULT}\n")
    job = load_job(inputs / "clicks.yaml", overrides or ())
    data = job.data.model_copy(update={"cache": str((inputs / "cache").absolute())})
    job = job.model_copy(update={"data": data})
    raise typer.Exit(launch(job, folder, [Injection.parse(_DEMO_FAULT)], terminal))


def examples(
    folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="A new or empty folder.")] = _DEFAULT_FOLDER,
) -> None:
    """Copy the example jobs and the manual into a folder.

    The copy also has the example scripts, the files of deploy/, and a generated click log to train on.

    \b
    Examples:
      evenkeel examples my-examples
    """
    from evenkeel.jobs.examples.clicks import ClickLog, write_csv

    with writing_to(folder):
        if folder.exists() and any(folder.iterdir()):
            raise InputError(f"{folder} is not empty. Name a new folder: evenkeel examples DIR")
        for name in _FOLDERS:
            _copy(_PACKAGE / name, folder / name)
        write_csv(ClickLog().columns(), folder / "jobs/examples/clicks.csv")
    print(f"Wrote {', '.join(f'{name}/' for name in _FOLDERS)} in {folder}. To start:")
    print(f"  evenkeel run {shlex.quote(str(folder / 'jobs/examples/clicks.yaml'))}")


def _copy(source: Path, target: Path) -> None:
    """Copy a tree without its permissions: a shared installation is read-only, and the copy is to be edited."""
    target.mkdir(parents=True, exist_ok=True)
    for path in source.iterdir():
        if path.name not in _NOT_COPIED:
            (_copy if path.is_dir() else shutil.copyfile)(path, target / path.name)
