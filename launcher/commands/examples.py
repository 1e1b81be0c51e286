"""`evenkeel examples`."""

import shlex
import shutil
from pathlib import Path
from typing import Annotated

import typer

from evenkeel.monitor.common.errors import InputError, writing_to

# The installed package has the layout of the repository, so the paths that the manual gives hold in the copy.
_PACKAGE = Path(__file__).resolve().parents[2]
_FOLDERS = ("jobs/examples", "deploy", "docs")
_LEFT_OUT = ("__pycache__", "__init__.py", "job_file_page.py", "ml-latest-small")


def examples(
    folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="A new or empty folder.")] = Path(
        "evenkeel-examples"
    ),
) -> None:
    """Copy out the example jobs and scripts, the deploy/ files and the manual."""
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
        if path.name not in _LEFT_OUT:
            (_copy if path.is_dir() else shutil.copyfile)(path, target / path.name)
