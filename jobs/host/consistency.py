"""Checks that all ranks have the same software, settings and data. A mismatch would train on silently."""

import socket
from pathlib import Path
from typing import Any

from evenkeel.jobs.data.cache.parts import hash_file
from evenkeel.jobs.data.cache.store import digest
from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.spec.data import CACHE_KEYS
from evenkeel.jobs.spec.job import Job
from evenkeel.jobs.spec.models import CustomSpec
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.formatting import list_rows
from evenkeel.monitor.distributed.communicator import Communicator

Fingerprint = dict[str, str]

SAME_SOFTWARE = "Install the same versions on every host, at the same path."
SAME_FILES = "Every host needs the same job and the same files, at the same paths."
_DIGITS = 12


def fingerprint_job(job: Job, data: Dataset) -> Fingerprint:
    """Hash the job and its data. A file counts by its position and content, since a host may keep it elsewhere."""
    shared = {"seed", "engine", "model", "train", "checkpoint", "recovery"}
    settings = job.model_dump(mode="json", include=shared)
    settings["model"].pop("file", None)
    for section in job.model.feature_sections().keys() & settings["model"].keys():
        for feature in settings["model"][section].values():
            feature["pretrained"] = feature["pretrained"] is not None
    settings["train"]["init_from"] = job.train.init_from is not None
    paths: dict[str, Any] = {"train": True, "join": True, "validation": {"sets"}}
    paths |= dict.fromkeys(CACHE_KEYS, True)
    settings["data"] = job.data.model_dump(mode="json", exclude=paths)
    fingerprint = {f"the job's {name}": digest(value)[:_DIGITS] for name, value in settings.items()}
    for table in data.tables.all:
        for number, file in enumerate(table.files, 1):
            fingerprint[f"file {number} of {table.name} ({file.path.name})"] = file.fingerprint[:_DIGITS]
    if isinstance(job.model, CustomSpec):
        fingerprint["model.file"] = _hash_if_present(Path(job.model.file))
    return fingerprint


def diff_fingerprints(first: Fingerprint, other: Fingerprint) -> list[str]:
    return [
        f"{name}: {other.get(name, 'absent')}, not {first.get(name, 'absent')}"
        for name in first | other
        if first.get(name) != other.get(name)
    ]


def require_identical(comm: Communicator, fingerprint: Fingerprint, fix: str) -> None:
    """Collective. If the fingerprints differ, all ranks raise the same `InputError`."""
    if found := find_mismatch(comm, fingerprint):
        raise InputError(f"{found}\n{fix}")


def find_mismatch(comm: Communicator, fingerprint: Fingerprint) -> str | None:
    """Collective. Describe the first mismatch, if any. The fingerprints travel only if their digests differ."""
    digests = comm.all_gather_object(digest(fingerprint))
    mismatched = next((rank for rank, found in enumerate(digests) if found != digests[0]), None)
    if mismatched is None:
        return None
    details = fingerprint if comm.rank in (0, mismatched) else {}
    gathered = comm.all_gather_object((socket.gethostname(), details))
    (first_host, first), (host, other) = gathered[0], gathered[mismatched]
    heading = f"rank {mismatched} ({host}) differs from rank 0 ({first_host}):"
    return "\n".join([heading, *list_rows(diff_fingerprints(first, other))])


def _hash_if_present(path: Path) -> str:
    try:
        return hash_file(path)[:_DIGITS]
    except OSError:
        return "absent"
