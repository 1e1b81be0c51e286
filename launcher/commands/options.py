"""Arguments that several commands share. Commands import the rest late, so that `--help` is quick."""

import json
import re
from pathlib import Path
from typing import Annotated, Any

import typer

from evenkeel.monitor.common.errors import InputError

Texts = list[str] | None


def repeatable(flag: str, metavar: str, help: str) -> Any:
    """Declare an option that may be given several times. Its type is `Texts`."""
    return typer.Option(flag, metavar=metavar, help=f"{help} May be repeated.")


def refuse_url(path: Path | None) -> Path | None:
    """Refuse a URL, which `Path` has turned into a local path by merging its two slashes."""
    if path and len(path.parts) > 1 and re.fullmatch(r"[a-z][a-z0-9]+:", path.parts[0]) and not path.exists():
        raise InputError(
            f"Job files and run folders must be local, and cannot be on {path.parts[0]}//. "
            "Only data, outputs and exports can be URLs."
        )
    return path


JobFile = Annotated[Path, typer.Argument(metavar="JOB.yaml", help="The job file.", callback=refuse_url)]
Run = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.", callback=refuse_url)]
RunDir = Annotated[
    Path | None,
    typer.Option(
        "--run-dir",
        metavar="DIR",
        help="The run folder. The default is runs/NAME, after the job's name.",
        callback=refuse_url,
    ),
]
Overrides = Annotated[
    Texts, repeatable("--set", "KEY=VALUE", "Override a key of the job file, as in train.epochs=5.")
]
Ranks = Annotated[
    int | None,
    typer.Option("-n", "--ranks", min=1, metavar="RANKS", help="The number of ranks, or training processes."),
]
Engine = Annotated[
    str | None,
    typer.Option("--engine", metavar="NAME", help="The engine that exchanges gradients: mpi or horovod."),
]
Hosts = Annotated[
    Texts, typer.Option("-H", "--hosts", metavar="HOST[:SLOTS],...", help="The hosts that the ranks run on.")
]
Hostfile = Annotated[
    Path | None, typer.Option("--hostfile", metavar="FILE", help="A file that lists the hosts.")
]
_INJECT_HELP = (
    "Inject a fault: nan-prediction, nan-gradient, inf-gradient, nan-weight, drift, nan-embedding, "
    "embedding-drift, lr-surge, crash, hang, slow, or wrong-rank (finite but wrong gradients until the rank restarts)."
)
Injections = Annotated[Texts, repeatable("--inject", "KIND@STEP[:RANK]", _INJECT_HELP)]
FromStep = Annotated[
    int | None,
    typer.Option(
        "--from-step",
        min=0,
        metavar="N",
        help="Rewind to the checkpoint of step N, or to 0. Later ones are deleted.",
    ),
]
Exclude = Annotated[
    Texts, repeatable("--exclude", "GLOB", "Exclude these data files for the rest of the run.")
]


def with_flags(overrides: list[str] | None, **flags: object) -> list[str]:
    """Add flags such as -n to the overrides, last, so that they take precedence over `--set`."""
    return [*(overrides or ()), *(f"{key}={value}" for key, value in flags.items() if value is not None)]


def with_hosts(overrides: list[str], hosts: list[str] | None, hostfile: Path | None) -> list[str]:
    """Add -H or --hostfile to the overrides. Either flag replaces both `cluster.hosts` and `cluster.hostfile`."""
    if hosts and hostfile:
        raise InputError("Pass -H or --hostfile, not both.")
    if not hosts and not hostfile:
        return overrides
    if hosts and not "".join(hosts).strip(", "):
        raise InputError("-H names no host. Write it as -H node1:4,node2:4.")
    values = {"hosts": ",".join(hosts) if hosts else [], "hostfile": hostfile and str(hostfile.absolute())}
    return overrides + [
        f"cluster.{key}={json.dumps(value, ensure_ascii=False)}" for key, value in values.items()
    ]
