"""The folder of one incident: the diagnosis in words, the batch, and the health numbers before it."""

import csv
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from evenkeel.monitor.common.arrays import Array, Arrays
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.common.storage import read_record, write_record
from evenkeel.monitor.health.step_stats import Health, healths_of
from evenkeel.monitor.journal.events import Incident

INCIDENT_FORMAT = 1
RECORD, DIAGNOSIS, HEALTH = "incident.json", "diagnosis.txt", "health.csv"

# With the weights a replay needs no checkpoint. Past this many bytes in a run, it does.
WEIGHTS_ALLOWANCE_BYTES = 256 << 20


@dataclass(frozen=True)
class Dossier:
    incident: Incident
    context: dict[str, Any] = field(default_factory=dict)
    """JSON values that a replay needs."""
    exhibits: dict[str, Arrays] = field(default_factory=dict)
    history: list[tuple[int, Array]] = field(default_factory=list)


def write_dossier(folder: RunFolder, dossier: Dossier) -> None:
    path = folder.incident(dossier.incident.number)
    (path / DIAGNOSIS).write_text(dossier.incident.message + "\n", encoding="utf-8")
    record = {"incident": dossier.incident.model_dump(mode="json"), "context": dossier.context}
    write_record(path / RECORD, INCIDENT_FORMAT, record)
    for name, arrays in dossier.exhibits.items():
        if name != "weights" or _has_room_for(folder, arrays):
            (path / f"{name}.safetensors").write_bytes(save(arrays))
    if dossier.history:
        with (path / HEALTH).open("w", newline="") as file:
            table = csv.writer(file)
            table.writerow(["step", "rank", *Health._fields])
            for step, slots in dossier.history:
                for rank, health in enumerate(healths_of(slots)):
                    table.writerow([step, rank, *(f"{value:.8g}" for value in health)])


def read_dossier(path: Path) -> Dossier:
    record = read_record(path / RECORD, INCIDENT_FORMAT)
    try:
        exhibits = {file.stem: load_file(file) for file in path.glob("*.safetensors")}
        return Dossier(Incident.model_validate(record["incident"]), record["context"], exhibits)
    except (OSError, KeyError, ValueError, SafetensorError) as error:
        raise InputError(f"{path} is damaged: {error}") from None


def _has_room_for(folder: RunFolder, weights: Arrays) -> bool:
    used = sum(file.stat().st_size for file in folder.incidents.glob("*/weights.safetensors"))
    return used + sum(array.nbytes for array in weights.values()) <= WEIGHTS_ALLOWANCE_BYTES
