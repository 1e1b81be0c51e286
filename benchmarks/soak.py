"""Kills ranks, mpirun and the launcher at random moments, and checks that no run is lost or changed.

python -m benchmarks.soak [--kills 50] [--seed 0] [--sharded]
"""

import argparse
import itertools
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.killable_run import KillableRun, write_job
from evenkeel.monitor.journal.events import Checkpoint
from evenkeel.monitor.journal.reader import read_state

_VICTIMS, _MOMENTS = ("rank", "mpirun", "launcher"), ("saving", "training", "starting")
_LINGER_SECONDS = 15
# A save this often is an increment about five times out of six, and otherwise compacts the chain.
_SHARDED = ("train.tables=sharded", "checkpoint.incremental=true", "checkpoint.every_steps=5")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument(
        "--steps", type=int, default=2000, help="of each run; another follows until the kills are done"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--sharded", action="store_true", help="kill runs with sharded tables and incremental checkpoints"
    )
    arguments = parser.parse_args()
    settings, moments = (_SHARDED, (*_MOMENTS, "compacting")) if arguments.sharded else ((), _MOMENTS)
    folder = Path(tempfile.mkdtemp(prefix="evenkeel-soak-"))
    print(f"Working in {folder}, which stays if anything goes wrong.", flush=True)
    job, chance = write_job(folder, arguments.steps), random.Random(arguments.seed)
    with KillableRun(job, folder / "undisturbed") as run:
        expected = _final_weights(run)

    blows = list(itertools.islice(itertools.cycle(itertools.product(_VICTIMS, moments)), arguments.kills))
    chance.shuffle(blows)
    dealt: Counter[tuple[str, str]] = Counter()
    interrupted: Counter[str] = Counter()
    for runs in itertools.count(1):
        with KillableRun(job, folder / f"run-{runs}", settings) as run:
            since = time.time()
            while blows and (killed_at := _deal(run, *blows[-1], since, chance)):
                victim, moment = blows.pop()
                dealt[victim, moment] += 1
                # What ranks that are starting have not yet cleared away was left by an earlier kill.
                if moment != "starting" and _is_saving(run):
                    interrupted["full" if _is_compacting(run) else "other"] += 1
                since = killed_at
                print(
                    f"kill {dealt.total()}: {victim}, while {moment}, near step {read_state(run.folder).step}",
                    flush=True,
                )
            if (found := _final_weights(run)) != expected:
                sys.exit(f"{run.folder.path} ended with the weights {found}, not {expected}.")
        if not blows:
            break
    print("\n| Killed | " + " | ".join(moments) + " |\n|---|" + "---|" * len(moments))
    for victim in _VICTIMS:
        print(f"| {victim} | " + " | ".join(str(dealt[victim, moment]) for moment in moments) + " |")
    compactions = f", {interrupted['full']} of them a compaction" if arguments.sharded else ""
    print(f"\n{interrupted.total()} kills left an unfinished save{compactions}.")
    print(f"\nKills: {dealt.total()}. Runs: {runs}, each with the undisturbed weights. No process was left.")
    shutil.rmtree(folder)


def _deal(run: KillableRun, role: str, moment: str, since: float, chance: random.Random) -> float | None:
    """When the kill landed. None if the run ended first."""
    if not run.wait_for(lambda: run.processes()["rank"]):
        return None
    if moment != "starting" and not run.wait_for(lambda: run.events_since(since, "steps")):
        return None
    time.sleep(chance.uniform(0, 2 if moment == "starting" else 1))
    before = run.processes()
    if not before[role]:
        return None
    victim = chance.choice(before[role])
    has_come = {"saving": _is_saving, "compacting": _is_compacting}.get(moment)
    if has_come and not run.wait_for(lambda: has_come(run), 0.001):
        return None
    try:
        victim.kill()
    except psutil.NoSuchProcess:
        return None
    _insist_gone([*before["mpirun"], *before["rank"]])
    if role == "launcher":
        run.launcher.wait()
        run.start()
    return time.time()


def _is_saving(run: KillableRun) -> bool:
    return any(run.folder.checkpoints.glob(".partial-*"))


def _is_compacting(run: KillableRun) -> bool:
    """Return whether an unfinished save has a shard file of over half the largest size, as no increment here has."""
    with suppress(OSError, ValueError):
        unfinished, finished = (
            max(path.stat().st_size for path in run.folder.checkpoints.glob(f"{folders}/shards-*"))
            for folders in (".partial-*", "[sb]*")
        )
        return 2 * unfinished > finished
    return False


def _final_weights(run: KillableRun) -> str:
    run.wait_for(lambda: None)
    _insist_gone([process for processes in run.processes().values() for process in processes])
    ending = read_state(run.folder).ending
    if run.launcher.returncode or not ending or not ending.weights_sha256:
        sys.exit(f"{run.folder.path} was lost: exit status {run.launcher.returncode}.")
    for event in run.events_since(0, "checkpoint"):
        if isinstance(event, Checkpoint) and event.status in ("damaged", "failed"):
            sys.exit(f"In {run.folder.path}, {event.message}")
    return ending.weights_sha256


def _insist_gone(processes: list[psutil.Process]) -> None:
    deadline = time.monotonic() + _LINGER_SECONDS
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                if time.monotonic() > deadline:
                    sys.exit(f"Process {process.pid} was left behind: {process.cmdline()}")
                time.sleep(0.05)


if __name__ == "__main__":
    main()
