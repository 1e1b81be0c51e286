"""A run folder, opened to use its model. TensorFlow loads only once the model is needed."""

import logging
import os
import sys
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from evenkeel.jobs.data.artifacts.features import StoredFeatures
from evenkeel.jobs.data.sources.changes import FileRecord, recorded_files
from evenkeel.jobs.process import gc_paused_for_imports
from evenkeel.jobs.spec.job import Job
from evenkeel.jobs.spec.loading import load_stored_job
from evenkeel.jobs.spec.models import CustomSpec
from evenkeel.monitor.checkpoints import format as checkpoint_format
from evenkeel.monitor.checkpoints.selection import Choice, choose_checkpoint
from evenkeel.monitor.common.arrays import Arrays
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.journal.reader import read_state

if TYPE_CHECKING:
    from evenkeel.jobs.inference.model import Model

Say = Callable[[str], None]


class TrainedRun:
    """Reads the folder and never writes to it, so the run may still be training. `say` tells the user."""

    def __init__(self, path: Path, say: Say, *, best: bool = False, model_file: Path | None = None) -> None:
        self.folder, self.say = RunFolder.existing(path), say
        if not self.folder.job.exists():
            raise InputError(
                f"{path} is the run of a script, so only that script knows its model. "
                f"Its weights are in {self.folder.checkpoints}."
            )
        self.job = _with_model_file(load_stored_job(self.folder.job), model_file)
        self.state = read_state(self.folder).state
        self.choice, self._weights = _chosen_weights(self.folder, best)
        self.features = StoredFeatures(self.folder.features)
        self.layout = self.features.layout
        standing = {"finished": "", "running": ", which is still training"}
        say(
            f"Using {self.choice.phrase} of {path}{standing.get(self.state, f', whose state is {self.state}')}."
        )

    @property
    def inputs(self) -> list[str]:
        """The features that the model reads, without those that only its loss does."""
        return [name for name in self.layout.features if name not in self.job.model.targets()]

    @cached_property
    def files(self) -> FileRecord:
        """Those that the run began with. Its globs may match more by now."""
        return recorded_files(self.folder)

    @cached_property
    def model(self) -> "Model":
        _import_tensorflow_quietly()
        from evenkeel.jobs.inference.model import Model

        return Model(self.job, self.features, self._weights)


def _with_model_file(job: Job, file: Path | None) -> Job:
    if not isinstance(job.model, CustomSpec):
        if file:
            raise InputError(f"--model-file is for custom models, and this run's is a {job.model.kind}.")
        return job
    path = (file or Path(job.model.file)).absolute()
    if not path.is_file():
        advice = "" if file else " It defines this run's model: restore it, or pass --model-file FILE."
        raise InputError(f"{path} does not exist.{advice}")
    return job.model_copy(update={"model": job.model.model_copy(update={"file": str(path)})})


def _chosen_weights(folder: RunFolder, best: bool) -> tuple[Choice, Arrays]:
    while True:
        choice = choose_checkpoint(folder, best=best)
        try:
            return choice, checkpoint_format.read_mapped(choice.path, "weights/")
        except checkpoint_format.DamagedCheckpoint as error:
            # Otherwise a run that is training has just pruned it, and has a newer one.
            if choose_checkpoint(folder, best=best) == choice:
                raise InputError(f"{choice.path} is damaged: {error}. Restore it from a copy.") from None


def _import_tensorflow_quietly() -> None:
    """Unless the user has set its log level. Some of its start-up lines heed no setting."""
    os.environ["KERAS_BACKEND"] = "tensorflow"
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    if os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") != "3" or "tensorflow" in sys.modules:
        return
    terminal, nowhere = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 2)
    try:
        with gc_paused_for_imports():
            import tensorflow as tf

        tf.config.list_logical_devices()
    finally:
        os.dup2(terminal, 2)
        os.close(terminal)
        os.close(nowhere)
    for name in ("absl", "tensorflow", "evenkeel"):
        logging.getLogger(name).setLevel(logging.ERROR)
