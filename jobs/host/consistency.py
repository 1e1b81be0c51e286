"""Ranks with other software, settings or data would train on, and be wrong without a sign."""

import socket
from pathlib import Path
from typing import Any

import xxhash

from evenkeel.jobs.data.cache.store import digest
from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.spec.data import CACHE_KEYS
from evenkeel.jobs.spec.job import Job
from evenkeel.jobs.spec.models import CustomSpec
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.formatting import list_rows
from evenkeel.monitor.distributed.communicator import Communicator

Facts = dict[str, str]

SAME_SOFTWARE = "Install the same versions on every host, at the same path."
SAME_FILES = "Every host needs the same job and the same files, at the same paths."
_DIGEST_LETTERS = 12


def fingerprint_job(job: Job, data: Dataset) -> Facts:
    """Files are known by their place in the job and their content: a host may keep them elsewhere."""
    settings = job.model_dump(
        mode="json", include={"seed", "engine", "model", "train", "checkpoint", "recovery"}
    )
    settings["model"].pop("file", None)
    for section in job.model.feature_sections().keys() & settings["model"].keys():
        for feature in settings["model"][section].values():
            feature["pretrained"] = feature["pretrained"] is not None
    settings["train"]["init_from"] = job.train.init_from is not None
    paths: dict[str, Any] = {"train": True, "join": True, "validation": {"sets"}}
    paths |= dict.fromkeys(CACHE_KEYS, True)
    settings["data"] = job.data.model_dump(mode="json", exclude=paths)
    facts = {f"the job's {name}": digest(value)[:_DIGEST_LETTERS] for name, value in settings.items()}
    for table in data.tables.all:
        for number, file in enumerate(table.files, 1):
            facts[f"file {number} of {table.name} ({file.path.name})"] = file.fingerprint[:_DIGEST_LETTERS]
    if isinstance(job.model, CustomSpec):
        facts["model.file"] = _fingerprint(Path(job.model.file))
    return facts


def differences(first: Facts, other: Facts) -> list[str]:
    return [
        f"{name}: {other.get(name, 'absent')}, not {first.get(name, 'absent')}"
        for name in first | other
        if first.get(name) != other.get(name)
    ]


def require_identical(comm: Communicator, facts: Facts, cure: str) -> None:
    """Collective. Raises the same `InputError` on all ranks."""
    if found := disagreement(comm, facts):
        raise InputError(f"{found}\n{cure}")


def disagreement(comm: Communicator, facts: Facts) -> str | None:
    """Collective. The facts travel only if their digests differ."""
    digests = comm.all_gather_object(digest(facts))
    odd = next((rank for rank, found in enumerate(digests) if found != digests[0]), None)
    if odd is None:
        return None
    told = comm.all_gather_object((socket.gethostname(), facts if comm.rank in (0, odd) else {}))
    (first_host, first), (host, other) = told[0], told[odd]
    heading = f"rank {odd} ({host}) differs from rank 0 ({first_host}):"
    return "\n".join([heading, *list_rows(differences(first, other))])


def _fingerprint(path: Path) -> str:
    try:
        return xxhash.xxh3_128_hexdigest(path.read_bytes())[:_DIGEST_LETTERS]
    except OSError:
        return "absent"
