"""Ties a custom model's checkpoints to its code, and notices code that is not what they were trained with."""

from contextlib import suppress
from pathlib import Path

import keras
import numpy as np

from evenkeel.jobs.data.artifacts.features import StoredFeatures
from evenkeel.jobs.data.features import Layout
from evenkeel.jobs.embeddings.pooling import Pooling
from evenkeel.jobs.evaluation.predictor import Predictor
from evenkeel.jobs.evaluation.reference_outputs import REFERENCE_KEY, ReferenceOutputs, count_reference_rows
from evenkeel.jobs.execution.weights import Weights
from evenkeel.jobs.host.consistency import SAME_FILES, require_identical
from evenkeel.jobs.model_code import ModelCode
from evenkeel.jobs.models import build_model
from evenkeel.jobs.spec.job import Job
from evenkeel.jobs.spec.models import CustomSpec
from evenkeel.jobs.stored_code import StoredCode, code_digest
from evenkeel.jobs.training.trainer import Trainer
from evenkeel.jobs.training.warm_start import WarmStart
from evenkeel.monitor.checkpoints.directory import CheckpointDirectory
from evenkeel.monitor.checkpoints.format import DamagedCheckpoint, Notes, read_manifest
from evenkeel.monitor.checkpoints.parent import ParentFiles
from evenkeel.monitor.checkpoints.stored import StoredCheckpoint
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.errors import InputError, StorageError, writing_to
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.distributed.communicator import Communicator, from_rank_zero
from evenkeel.monitor.journal.reader import read_snapshot


def with_launch_code(job: Job, folder: RunFolder, last_step: int, comm: Communicator) -> Job:
    """Return the job with the run's copy of the code, where the user's files must not take effect. Collective.

    Ranks that restart go on with the code that their launch began with. So does a run that has no step left to
    train, since its gates would otherwise judge code that none of its checkpoints has.
    """
    if not isinstance(spec := job.model, CustomSpec):
        return job

    def find_code() -> ModelCode | None:
        stored, checkpoints = StoredCode(folder), CheckpointDirectory(folder.checkpoints)
        digest = stored.digest_of_launch(_launched_at(folder))
        if not digest and (newest := max(checkpoints.steps(), default=0)) >= last_step:
            with suppress(DamagedCheckpoint):
                digest = code_digest(read_manifest(checkpoints.path(newest))["notes"])
        return stored.load(digest, Path(spec.file)) if digest else None

    code = from_rank_zero(comm, find_code)
    return job.model_copy(update={"model": spec.with_code(code)}) if code else job


class CustomModel:
    """The constructor and all methods are collective."""

    def __init__(self, trainer: Trainer, folder: RunFolder) -> None:
        assert trainer.network.bundle.code
        self._trainer, self._folder, self._comm = trainer, folder, trainer.comm
        self._code, self._file = trainer.network.bundle.code, trainer.network.bundle.source_file
        # With the batch size of inference, which does not depend on the number of ranks.
        self._predictor = trainer.predict.with_batch_size()
        data = trainer.data
        self._rows = data.sample_training_rows(count_reference_rows(data.layout, self._predictor.rows))
        self._digest = self._code.digest
        require_identical(self._comm, {"the code that model.file imports": self._digest}, SAME_FILES)

    def store_code(self) -> None:
        """Copy the code into the run folder, as the version that this launch trains with."""
        from_rank_zero(self._comm, self._store_code)

    def describe(self) -> Notes:
        """Return, on rank 0, the notes of a checkpoint of the present weights. It changes nothing in training."""
        embedded = self._trainer.embeddings.look_up(self._rows.ids)
        if self._comm.rank:
            return {}
        reference = ReferenceOutputs.measure(self._predictor, self._rows, embedded)
        if self._code.digest != self._digest:
            # The model has imported a module that it needs only outside training.
            with suppress(InputError, StorageError):
                self._store_code()
        return {"code": self._digest, REFERENCE_KEY: reference and reference.to_notes()}

    def check_resume(self, step: int) -> str | None:
        """Say how the code differs from that of the checkpoint that the run has just loaded, if it does."""
        path = CheckpointDirectory(self._folder.checkpoints).path(step)
        notes = from_rank_zero(self._comm, lambda: read_manifest(path)["notes"]) if step else {}
        if not (digest := code_digest(notes)):
            return None
        reference = ReferenceOutputs.from_notes(notes)
        embedded = self._trainer.embeddings.look_up(reference.rows.ids) if reference else None

        def describe_change() -> str | None:
            difference = self._compare(reference, embedded) if reference and embedded is not None else None
            if digest == self._code.digest and not difference:
                return None
            before = StoredCode(self._folder).load(digest, self._code.folder / self._code.main)
            changed = before.changed_files(self._code.folder / self._code.main) if before else []
            is_own = digest != self._code.digest
            what = (
                ", ".join(map(str, changed)) if changed and is_own else f"what {self._file} imports or reads"
            )
            effect = (
                f"It computes another function from the same weights: {difference}."
                if difference
                else "Its predictions for the stored rows are as before, but it may train differently."
            )
            return (
                f"The model's code has changed since checkpoint {step} ({what}). {effect} "
                f"Training goes on with the new code. The old code is in {self._folder.model_code / digest}."
            )

        return from_rank_zero(self._comm, describe_change)

    def check_parent(self, warm_start: WarmStart) -> str | None:
        """Call `compare_with_parent`, unless the run has weights of its own, which `check_resume` looks at."""
        has_weights = from_rank_zero(
            self._comm, lambda: any(CheckpointDirectory(self._folder.checkpoints).steps())
        )
        return None if has_weights else self.compare_with_parent(warm_start)

    def compare_with_parent(self, warm_start: WarmStart) -> str | None:
        """Refuse code that computes another function from the parent's weights, or say so if the job allows it.

        The trainer then needs a reset or restore.
        """
        self._trainer.reset()
        files, run = ParentFiles(self._folder), warm_start.parent.run

        def describe_change() -> str | None:
            stored = StoredCheckpoint(files.checkpoint)
            if not (reference := ReferenceOutputs.from_notes(stored.notes)):
                return None
            before, now = StoredFeatures(files.features).layout, self._trainer.data.layout
            widened = reference.in_layout(before, now)
            difference = self._compare(widened, _look_up(stored, now, widened.rows.ids))
            if not difference or self._matches_in_layout(stored, before, reference):
                return None
            finding = f"{self._file} does not compute what the parent {run} trained: {difference}."
            if self._trainer.job.train.allow_changed_model:
                return f"{finding} The parent's metrics are those of this code on its weights."
            raise InputError(
                f"train.init_from: {finding} Restore the file and what it imports; the parent's code is in "
                f"{RunFolder(Path(run)).model_code / str(code_digest(stored.notes))}. If the change is intended, "
                "set train.allow_changed_model=true."
            )

        return from_rank_zero(self._comm, describe_change)

    def _compare(self, reference: ReferenceOutputs, embedded: Array) -> str | None:
        return reference.find_difference(self._predictor, self._trainer.weights, embedded)

    def _matches_in_layout(
        self, stored: StoredCheckpoint, layout: Layout, reference: ReferenceOutputs
    ) -> bool:
        """Build the model for the parent's features, since its outputs may depend on a vocabulary's size."""
        keras.backend.clear_session(free_memory=False)
        try:
            bundle = build_model(self._trainer.job.model, layout, self._trainer.data.classes)
            weights, arrays = Weights(bundle.model), stored.dense("weights/")
            if any(
                name not in arrays or arrays[name].shape != own.shape
                for name, own in weights.arrays().items()
            ):
                return False
            for name, own in weights.arrays().items():
                own[...] = arrays[name]
            predictor = Predictor(bundle, weights, layout, lambda ids: _look_up(stored, layout, ids))
            return not reference.find_difference(
                predictor, weights, _look_up(stored, layout, reference.rows.ids)
            )
        except InputError:
            return False

    def _store_code(self) -> None:
        with writing_to(self._folder.model_code):
            StoredCode(self._folder).store(self._code, _launched_at(self._folder))
        self._digest = self._code.digest


def _launched_at(folder: RunFolder) -> float:
    return read_snapshot(folder).state.launched_at or 0.0


def _look_up(stored: StoredCheckpoint, layout: Layout, ids: Array) -> Array:
    """Return embeddings from a checkpoint's tables, in which no id has been evicted since. A new table gives zeros."""
    pooling = Pooling(layout)
    dims = {table.name: table.dim for table in pooling.tables}

    def read_rows(table: str, rows: Array) -> Array:
        is_stored = table in stored.table_names
        return (
            stored.table(table).weights(rows) if is_stored else np.zeros((len(rows), dims[table]), np.float32)
        )

    return pooling.fetch_and_look_up(ids, read_rows)
