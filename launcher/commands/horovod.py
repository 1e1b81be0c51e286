"""`evenkeel install-horovod`."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer


def install_horovod(
    jobs: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="N",
            help="How many files to compile at once. The default suits the cores and memory.",
        ),
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Build again, for example after a change of MPI.")
    ] = False,
) -> None:
    """Build Horovod for the installed TensorFlow and MPI.

    The build needs a C++ compiler, and takes a few minutes. Only --engine horovod and scripts that use Horovod
    need it.

    \b
    Examples:
      evenkeel install-horovod
    """
    from evenkeel.launcher import horovod_build
    from evenkeel.monitor.distributed.engines import horovod_problem

    if not force and horovod_problem() is None:
        print("Horovod is already built for this TensorFlow. --force builds it again.")
        return
    horovod_build.check_prerequisites()
    # After a failure the folder stays, for its log.
    folder = Path(tempfile.mkdtemp(prefix="evenkeel-horovod-"))
    with _progress() as report:
        build = horovod_build.Build(folder, report)
        build.install(build.wheel(jobs or horovod_build.default_jobs()))
    shutil.rmtree(folder, ignore_errors=True)
    print(
        f"Horovod {horovod_build.VERSION} is installed. Use it with: evenkeel run JOB.yaml --engine horovod"
    )


@contextmanager
def _progress() -> Iterator[Callable[[str, int | None], None]]:
    """Yield a reporter that draws a bar on a terminal, and elsewhere prints each stage and each tenth of it."""
    from rich import progress

    columns = progress.TextColumn("{task.description}"), progress.BarColumn(), progress.TaskProgressColumn()
    bar = progress.Progress(*columns, progress.TimeElapsedColumn(), transient=True)
    seen: set[str] = set()

    def print_line(stage: str, percent: int | None) -> None:
        line = f"{stage}: {percent // 10 * 10}%" if percent and percent >= 10 else stage
        if line not in seen:
            seen.add(line)
            print(line, flush=True)

    def update_bar(stage: str, percent: int | None) -> None:
        if stage not in seen:
            seen.add(stage)
            for ended in bar.task_ids:
                bar.update(ended, total=100, completed=100)
            bar.add_task(stage, total=None)
        if percent is not None:
            bar.update(bar.task_ids[-1], total=100, completed=min(percent, 99))

    if bar.console.is_terminal:
        with bar:
            yield update_bar
    else:
        yield print_line
