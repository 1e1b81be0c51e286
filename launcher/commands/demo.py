"""`evenkeel demo`."""

import shutil
from importlib.resources import as_file, files
from itertools import count
from pathlib import Path

import typer

from evenkeel.launcher.commands import options
from evenkeel.monitor.common.errors import writing_to

_FAULT = "nan-prediction@130:1"


def demo(run_dir: options.RunDir = None, overrides: options.Overrides = None) -> None:
    """Train on a generated click log with two ranks, survive a NaN, and show the diagnosis."""
    from evenkeel.jobs.debug.injections import Injection
    from evenkeel.jobs.examples.clicks import ClickLog, write_csv
    from evenkeel.jobs.job_file import load_job
    from evenkeel.launcher.console.progress import Terminal
    from evenkeel.launcher.launch import launch
    from evenkeel.monitor.common.run_folder import RunFolder

    names = (Path("runs") / ("demo" if n == 1 else f"demo-{n}") for n in count(1))
    folder = RunFolder(run_dir or next(path for path in names if not path.exists()))
    inputs, log = folder.path / "generated", ClickLog()
    with writing_to(inputs):
        inputs.mkdir(parents=True, exist_ok=True)
        write_csv(log.columns(), inputs / "clicks.csv")
        with as_file(files("evenkeel.jobs.examples") / "clicks.yaml") as example:
            shutil.copyfile(example, inputs / "clicks.yaml")

    terminal = Terminal()
    terminal.say(f"Generated a click log of {log.rows:,} rows in {inputs}. The demo is:")
    terminal.say(f"  evenkeel run {inputs / 'clicks.yaml'} --inject {_FAULT}\n")
    job = load_job(inputs / "clicks.yaml", overrides or ())
    data = job.data.model_copy(update={"cache": str((inputs / "cache").absolute())})
    job = job.model_copy(update={"data": data})
    raise typer.Exit(launch(job, folder, [Injection.parse(_FAULT)], terminal))
