"""A run folder, opened to use its model. TensorFlow loads only once the model is needed."""

import logging
import os
import sys
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from evenkeel.jobs.data.artifacts.features import StoredFeatures
from evenkeel.jobs.inference.stored_weights import StoredWeights
from evenkeel.jobs.spec.loading import load_stored_job
from evenkeel.jobs.stored_code import code_digest, describe_unused_changes, with_trained_code
from evenkeel.monitor.checkpoints.selection import choose_checkpoint
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.garbage_collection import gc_paused_for_imports
from evenkeel.monitor.common.retries import exists
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.journal.reader import read_state

if TYPE_CHECKING:
    from evenkeel.jobs.inference.model import TrainedModel


class TrainedRun:
    """A read-only view of a run, which may still be training. `notify` shows a message to the user."""

    def __init__(
        self, path: Path, notify: Callable[[str], None], *, best: bool = False, model_file: Path | None = None
    ) -> None:
        self.folder, self.notify = RunFolder.existing(path), notify
        if not exists(self.folder.job):
            raise InputError(
                f"{path} is the run of a script, so only that script knows its model. "
                f"Its weights are in {self.folder.checkpoints}."
            )
        job, state = load_stored_job(self.folder.job), read_state(self.folder)
        self.state = state.state
        self.weights = _open_weights(self.folder, best=best)
        self.job = with_trained_code(job, self.folder, code_digest(self.weights.notes), model_file)
        self.choice = self.weights.choice
        self.features = StoredFeatures(self.folder.features)
        self.layout = self.features.layout
        state_phrases = {"finished": "", "running": ", which is still training"}
        notify(
            f"Using {self.choice.phrase} of {path}{state_phrases.get(self.state, f', whose state is {self.state}')}."
        )
        if changes := describe_unused_changes(self.job):
            notify(changes)
        self.warnings = state.model_warnings(self.choice.step)
        """What the run's own evaluation of this model warns of."""
        for warning in self.warnings:
            notify(str(warning))

    @property
    def input_features(self) -> list[str]:
        """The features that the model reads, without those that only its loss or only training does."""
        return self.job.model.served()

    @property
    def prediction_features(self) -> list[str]:
        """The features that `predict` reads. A text model gives its target's probability, so it needs the target."""
        return list(self.layout.features) if self.job.model.labels() == "none" else self.input_features

    @cached_property
    def model(self) -> "TrainedModel":
        import_tensorflow_quietly()
        from evenkeel.jobs.inference.model import TrainedModel

        return TrainedModel(self.job, self.features, self.weights)


def _open_weights(folder: RunFolder, *, best: bool) -> StoredWeights:
    while True:
        choice = choose_checkpoint(folder, best=best)
        try:
            return StoredWeights(choice)
        except InputError:
            # If the choice has changed, a run that is training has just pruned the checkpoint, so try the newer one.
            if choose_checkpoint(folder, best=best) == choice:
                raise


def import_tensorflow_quietly() -> None:
    """Hide TensorFlow's start-up lines, some of which ignore every setting, unless the user has set its log level."""
    os.environ["KERAS_BACKEND"] = "tensorflow"
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    if os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") != "3" or "tensorflow" in sys.modules:
        return
    stderr, devnull = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    os.dup2(devnull, 2)
    try:
        with gc_paused_for_imports():
            import tensorflow as tf

        tf.config.list_logical_devices()
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
        os.close(devnull)
    for name in ("absl", "tensorflow", "evenkeel"):
        logging.getLogger(name).setLevel(logging.ERROR)
