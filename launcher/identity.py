"""What makes a run this run: the settings and files that a resume must not change."""

from collections.abc import Sequence
from typing import Any

from evenkeel.jobs.data.changes import changed_files, file_record
from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.spec.data import Files
from evenkeel.jobs.spec.job import Job
from evenkeel.monitor.errors import InputError
from evenkeel.monitor.phrases import list_rows
from evenkeel.monitor.run_folder import RunFolder

IDENTITY_FORMAT = 1


def identity_of(job: Job, data: Dataset) -> dict[str, Any]:
    validation = job.data.validation
    sources: dict[str, Sequence[Files]] = {"train": job.data.train, "join": job.data.join}
    sources |= {f"validation.sets.{name}": own for name, own in validation.sets.items()}
    settings = {
        "seed": job.seed,
        "train": {"batch_size": job.train.batch_size},
        "data": {
            **job.data.model_dump(exclude={"train", "join", "validation", "cache"}),
            "reweight": job.data.reweight and job.data.reweight.model_dump_json(),
            "validation": {
                **validation.model_dump(),
                "share": validation.share or 0,
                "sets": list(validation.sets),
            },
            **{
                name: {str(n): source.model_dump(exclude={"files"}) for n, source in enumerate(own)}
                for name, own in sources.items()
            },
        },
        **model_settings(job),
        "the order of the features": list(data.layout.features),
        "the number of files of each source": {
            name: [sum(file.options is source for t in data.tables.all for file in t.files) for source in own]
            for name, own in sources.items()
            if len(own) > 1
        },
    }
    files = file_record(data.tables)
    return {"settings": _flattened(settings), "files": files, "learning_rate": job.train.optimizer.rate}


def model_settings(job: Job) -> dict[str, Any]:
    """What gives the weights and the slots their meaning."""
    parts = [list(own) for own in job.model.feature_sections().values()]
    return _flattened(
        {
            "train.optimizer.kind": job.train.optimizer.kind,
            "model": job.model.model_dump(exclude={"file"}),
            "the features of each part of the model": parts,
        }
    )


def refuse_changes(folder: RunFolder, changes: list[str]) -> None:
    if changes:
        advice = "Undo that to resume it, or start a new run with another --run-dir."
        raise InputError("\n".join([f"{folder.path} holds another run:", *list_rows(changes), advice]))


def differences(stored: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Settings that only one side has are passed over, so that a later release can add some."""
    found = [
        f"{key} was {value}, and is now {now['settings'][key]}"
        for key, value in stored["settings"].items()
        if now["settings"].get(key, value) != value
    ]
    return found + changed_files(stored["files"], now["files"])


def _flattened(value: Any, prefix: str = "") -> dict[str, Any]:
    if not isinstance(value, dict):
        return {prefix: value}
    nested = (_flattened(item, f"{prefix}.{key}" if prefix else key) for key, item in value.items())
    return {key: item for flat in nested for key, item in flat.items()}
