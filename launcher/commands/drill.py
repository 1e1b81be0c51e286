"""`evenkeel drill`."""

import json
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from evenkeel.launcher.commands.options import Texts, repeatable
from evenkeel.monitor.common.errors import EXIT_STATUS, InputError
from evenkeel.monitor.common.temporary import temporary_folder


def drill(
    ranks: Annotated[
        int, typer.Option("-n", "--ranks", min=1, max=64, metavar="RANKS", help="The number of ranks.")
    ] = 2,
    seed: Annotated[
        int,
        typer.Option(
            min=0, max=2**32 - 1, metavar="N", help="The seed of the data, and of each fault's step and rank."
        ),
    ] = 0,
    rounds: Annotated[
        int, typer.Option(min=1, metavar="N", help="How often each kind of fault is injected.")
    ] = 1,
    only: Annotated[Texts, repeatable("--only", "KIND", "Inject only this kind of fault.")] = None,
    keep: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keep the run folders in this new folder.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the score card as JSON.")] = False,
) -> None:
    """Test fault diagnosis by injecting faults into real runs.

    It trains on a generated click log, once for each kind of fault, and prints a score card. The exit status is
    1 if a verdict is wrong.

    \b
    Examples:
      evenkeel drill
      evenkeel drill -n 4 --rounds 3 --keep drill-runs
    """
    from evenkeel.launcher.drill import scorecard
    from evenkeel.launcher.drill.cases import KINDS, draw_cases
    from evenkeel.launcher.drill.runner import Runner

    def say(text: str) -> None:
        if not as_json:
            print(text, flush=True)

    if unknown := [kind for kind in only or () if kind not in KINDS]:
        raise InputError(f"--only {unknown[0]}: the kinds are {', '.join(KINDS)}.")
    with ExitStack() as stack:
        folder = _new_folder(keep) if keep else Path(stack.enter_context(temporary_folder("drill")))
        runner = Runner(folder, seed=seed, ranks=ranks)
        clean_auc = scorecard.final_auc(runner.clean)
        if clean_auc is None or runner.clean.incidents:
            problem = "The run without a fault failed or had an incident."
            typer.echo(f"{problem} To see why: evenkeel drill --keep DIR", err=True)
            raise typer.Exit(EXIT_STATUS["failed"])
        steps = runner.clean.step
        say(f"Without a fault: AUC {clean_auc:.4f} after {steps} steps, on a generated click log.\n")
        say(scorecard.format_row(scorecard.COLUMNS))
        cases = draw_cases(
            only or KINDS, seed=seed, rounds=rounds, ranks=ranks, steps_per_epoch=runner.steps_per_epoch
        )
        results = []
        for number, case in enumerate(cases, 1):
            results.append(runner.run(number, case))
            say(scorecard.format_row(results[-1].cells()))
    right = sum(result.right for result in results)
    say(f"\n{right} of {len(results)} verdicts are right.")
    if as_json:
        print(json.dumps({"clean_auc": clean_auc, "cases": [asdict(result) for result in results]}, indent=1))
    raise typer.Exit(int(right < len(results)))


def _new_folder(path: Path) -> Path:
    try:
        path.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"--keep {path}: {error.strerror}. Name a new folder.") from None
    return path
