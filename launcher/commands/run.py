"""`evenkeel run`."""

import shlex
import shutil
from pathlib import Path
from typing import Annotated

import typer

from evenkeel.launcher.commands import options
from evenkeel.monitor.common.errors import InputError

_NEXT_COMMANDS = {"language_model": "generate {} --prompt TEXT", "seq2seq": "generate {} --prompt TEXT"}


def run(
    target: Annotated[
        list[str],
        typer.Argument(
            metavar="JOB.yaml | -- COMMAND...", help="A job file, or the command that starts a script."
        ),
    ],
    ranks: options.Ranks = None,
    run_dir: options.RunDir = None,
    overrides: options.Overrides = None,
    engine: options.Engine = None,
    hosts: options.Hosts = None,
    hostfile: options.Hostfile = None,
    inject: options.Injections = None,
    from_step: options.FromStep = None,
    exclude: options.Exclude = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the mpirun command, and start nothing.")
    ] = False,
) -> None:
    """Train a job or launch a script, and supervise its ranks.

    Running the same command again resumes the run from its run folder. Keys of the job file have no flags of
    their own: change them with --set. To launch a script, put its command after two dashes.

    \b
    Examples:
      evenkeel run job.yaml -n 2
      evenkeel run job.yaml --run-dir runs/longer --set train.epochs=5
      evenkeel run job.yaml -H node1:4,node2:4
      evenkeel run -n 2 -- python train.py
    """
    from evenkeel.jobs.debug.injections import Injection
    from evenkeel.jobs.job_file import load_job
    from evenkeel.jobs.spec.models import DssmSpec
    from evenkeel.launcher.console.progress import Terminal
    from evenkeel.launcher.launch import find_cluster, launch, rank_program
    from evenkeel.launcher.runs.open import choose_run_folder
    from evenkeel.launcher.runs.plan import RewindOptions

    injections = [Injection.parse(text) for text in inject or ()]
    overrides = options.with_hosts(options.with_flags(overrides, ranks=ranks, engine=engine), hosts, hostfile)
    if _is_command(target):
        if injections:
            raise InputError("--inject is for job files: a script runs its own steps.")
        if exclude or from_step is not None:
            raise InputError("--from-step and --exclude are for job files: a script reads its own data.")
        raise typer.Exit(_run_script(target, overrides, run_dir, dry_run))
    if len(target) > 1:
        hint = "Put the glob of --exclude in quotes." if exclude else "To set a key: --set KEY=VALUE"
        raise InputError(f"There is more after the job file: {shlex.join(target[1:])}. {hint}")
    if target[0].endswith(".py"):
        raise InputError(
            f"{target[0]} is not a job file. To launch a script: evenkeel run -n 2 -- python {target[0]}"
        )
    job = load_job(Path(target[0]), overrides)
    folder = choose_run_folder(job, run_dir)
    if dry_run:
        cluster = find_cluster(job)
        print(shlex.join(cluster.command(rank_program(job, cluster, folder, injections))))
        return
    terminal = Terminal()
    status = launch(job, folder, injections, terminal, RewindOptions(from_step, exclude or ()))
    if status == 0:
        use = _NEXT_COMMANDS.get(job.model.kind, "predict {} FILE")
        if isinstance(job.model, DssmSpec) and job.model.loss != "logistic":
            use = "recommend {} --users FILE"
        terminal.say(f"To use the model: evenkeel {use.format(shlex.quote(str(folder.path)))}")
    raise typer.Exit(status)


def _is_command(target: list[str]) -> bool:
    """One word alone is a job file, unless it names a program, such as `./train.sh`."""
    first = target[0]
    if first.endswith((".yaml", ".yml")):
        return False
    is_file_here = "/" not in first and Path(first).is_file()
    return len(target) > 1 or bool(shutil.which(first) and not is_file_here and not first.endswith(".json"))


def _run_script(command: list[str], overrides: list[str], run_dir: Path | None, dry_run: bool) -> int:
    from evenkeel.jobs.spec.loading import load_overrides
    from evenkeel.launcher.console.progress import Terminal
    from evenkeel.launcher.script import Script, ScriptSpec

    script = Script(command, load_overrides(ScriptSpec, overrides), run_dir)
    if dry_run:
        print(shlex.join(script.cluster.command(script.rank_program())))
        return 0
    return script.launch(Terminal())
