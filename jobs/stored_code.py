"""A run's copies of its custom model's code: one for each version that it has trained with, named by its digest."""

from pathlib import Path
from typing import Any

from evenkeel.jobs.model_code import ModelCode
from evenkeel.jobs.spec.job import Job
from evenkeel.jobs.spec.models import CustomSpec
from evenkeel.monitor.checkpoints.format import MODEL_KEY, Notes
from evenkeel.monitor.common.errors import InputError, may_pass
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.common.storage import atomic_write, read_record, write_record

MODEL_CODE_FORMAT = 1
_CONTENTS = "evenkeel.json"


class StoredCode:
    """Stores and loads the copies in a run folder. Only rank 0 writes. A run of an earlier release has no copy."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder.model_code
        self._launches = folder.model_code / "launches.json"

    def store(self, code: ModelCode, launched_at: float) -> None:
        """Keep the code, and record that the launch of that time trains with it."""
        self._folder.mkdir(exist_ok=True)
        if self.load(code.digest, code.folder / code.main) is None:
            with atomic_write(self._folder / code.digest, durable=True) as copy:
                for path, source in code.sources.items():
                    (copy / path).parent.mkdir(parents=True, exist_ok=True)
                    (copy / path).write_bytes(source)
                write_record(
                    copy / _CONTENTS, MODEL_CODE_FORMAT, {"main": code.main, "modules": code.modules}
                )
        launches = [own for own in self._read_launches() if own["time"] != launched_at]
        launches.append({"time": launched_at, "code": code.digest})
        write_record(self._launches, MODEL_CODE_FORMAT, {"launches": launches})

    def load(self, digest: str, model_file: Path) -> ModelCode | None:
        """Return a version, or None if its copy is gone or has been changed. `model_file` is the job's."""
        copy = self._folder / digest
        if not (copy / _CONTENTS).is_file():
            return None
        contents = read_record(copy / _CONTENTS, MODEL_CODE_FORMAT)
        try:
            main, modules = contents["main"], contents["modules"]
            sources = {path: (copy / path).read_bytes() for path in (main, *modules.values())}
        except (OSError, KeyError) as error:
            if may_pass(error):
                raise
            return None
        code = ModelCode(model_file.parent, main, sources, modules, copy.absolute())
        return code if code.digest == digest else None

    def digest_at(self, time: float) -> str | None:
        """Return the version of the last launch up to that time."""
        return next((own["code"] for own in reversed(self._read_launches()) if own["time"] <= time), None)

    def digest_of_launch(self, launched_at: float) -> str | None:
        return next((own["code"] for own in self._read_launches() if own["time"] == launched_at), None)

    def _read_launches(self) -> list[dict[str, Any]]:
        return read_record(self._launches, MODEL_CODE_FORMAT)["launches"] if self._launches.exists() else []


def code_digest(notes: Notes) -> str | None:
    """Return the version of the code that a checkpoint was trained with, if it says."""
    digest: str | None = notes.get(MODEL_KEY, {}).get("code")
    return digest


def with_trained_code(job: Job, folder: RunFolder, digest: str | None, model_file: Path | None = None) -> Job:
    """Return the job with the code of `model_file`, or else the run's copy, or else the job's file as it is now."""
    spec = job.model
    if not isinstance(spec, CustomSpec):
        if model_file:
            raise InputError(f"--model-file is for custom models, and this run's is a {spec.kind}.")
        return job
    path = (model_file or Path(spec.file)).absolute()
    if not model_file and digest and (code := StoredCode(folder).load(digest, path)):
        return job.model_copy(update={"model": spec.with_code(code)})
    if not path.is_file():
        copy = f", and the copy in {folder.model_code / digest} is gone or changed" if digest else ""
        advice = f" It defines this run's model{copy}: restore it, or pass --model-file FILE."
        raise InputError(f"{path} does not exist.{'' if model_file else advice}")
    return job.model_copy(update={"model": spec.model_copy(update={"file": str(path)})})


def describe_unused_changes(job: Job) -> str | None:
    """Return a notice if the user's files differ from the run's copy, which the job uses."""
    if not isinstance(job.model, CustomSpec):
        return None
    code = job.model.code()
    if changed := [str(path) for path in code.changed_files() if path.exists()]:
        verb = "has" if len(changed) == 1 else "have"
        return f"{', '.join(changed)} {verb} changed since training, so the run's copy in {code.copy_folder} is used."
    return None
