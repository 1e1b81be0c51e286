"""The record of a guard's stages, by which a script that is started again knows what it has already trained.

A stage is one call of `guard.fit`, or the calls of `guard.step` between two of those.
"""

import shutil
import uuid
from typing import Any, Literal

from pydantic import ValidationError

from evenkeel.monitor.checkpoints.directory import CheckpointDirectory
from evenkeel.monitor.common.errors import InputError, writing_to
from evenkeel.monitor.common.retries import exists
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.common.storage import read_record, write_record
from evenkeel.monitor.distributed.communicator import Communicator, from_rank_zero
from evenkeel.monitor.journal.events import Record
from evenkeel.monitor.journal.reader import read_snapshot

STAGES_FORMAT = 1
# A script may call `fit` once for each of a thousand epochs.
_STAGES_WITH_CHECKPOINTS = 10

Kind = Literal["fit", "loop"]

_THIS_LAUNCH = uuid.uuid4().hex


class ArraysDigest(Record):
    """The arrays that rank 0 passed to `fit`."""

    ranks: int
    rows: int
    values: str
    """A hash of some of the rows."""
    launch: str = _THIS_LAUNCH


class StageRecord(Record):
    kind: Kind | None
    """None in a folder of release 0.2.0, which did not record it."""
    is_finished: bool = False
    steps: int = 0
    """How many steps a finished stage made."""
    planned: int | None = None
    """The epochs that `fit` was asked for, or the `steps` that a loop announced. None after an early stop."""
    calls: int = 0
    """How often the launch that finished a loop called `guard.step`."""
    history: list[tuple[int, dict[str, Any]]] = []
    """Each epoch of a finished `fit`, with its logs."""
    arrays: ArraysDigest | None = None
    has_all_optimizers: bool = True
    """False if the checkpoints hold only the optimizer that the guard was given, as those of release 0.2.0 do."""

    def is_done(self, asked: int | None) -> bool:
        """Return whether there is nothing to train, now that the script asks for this many epochs or steps."""
        return self.is_finished and (self.planned is None or (asked or 0) <= self.planned)


class StageLog:
    """The log is equal on all ranks. Only rank 0 touches the folder, and the methods that do so are collective."""

    def __init__(self, folder: RunFolder, comm: Communicator) -> None:
        self._folder, self._comm = folder, comm
        self._records = from_rank_zero(comm, self._read)
        self.number = 1
        """The stage that is running, or that comes next."""
        self.offset = 0
        """How many steps the stages before it made."""

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self._folder.path, self._folder.guard, self.number)

    @property
    def record(self) -> StageRecord | None:
        """What is known of this stage, from this launch or an earlier one."""
        return self._records[self.number - 1] if self.number <= len(self._records) else None

    @property
    def is_latest(self) -> bool:
        """Whether no earlier launch got beyond this stage."""
        return self.number >= len(self._records)

    def has_trained(self) -> bool:
        """Return whether the stage has a checkpoint after step 0."""
        directory = CheckpointDirectory(self.folder.checkpoints)
        return self.record is not None and from_rank_zero(self._comm, lambda: any(directory.steps()))

    def begin(self, kind: Kind, asked: int | None) -> StageRecord:
        """Return the record of the stage. It is marked finished only if there is nothing to train."""
        record = self.record
        if record and (record.kind or "loop") == kind and record.is_done(asked):
            return record
        is_other = record is not None and record.kind not in (kind, None)
        if not self.is_latest or (is_other and self.has_trained()):
            change = (
                f"was a {'call of guard.fit' if kind == 'loop' else 'loop'}" if is_other else "was shorter"
            )
            raise InputError(
                f"{self._folder.path} holds another training: its stage {self.number} {change}. "
                "Undo the change, or use another run folder."
            )
        is_of_0_2_0 = record is not None and record.kind is None
        record = StageRecord(
            # The guard opens such a folder as a loop's before it knows what the script will call.
            kind=None if is_of_0_2_0 and kind == "loop" else kind,
            has_all_optimizers=record is None or record.has_all_optimizers,
        )
        self._records[self.number - 1 :] = [record]
        from_rank_zero(self._comm, self._write)
        return record

    def compare_arrays(self, now: ArraysDigest | None) -> str | None:
        """Refuse to take a finished `fit` for one on other arrays. Return a notice if they may only be reshuffled."""
        then = self.record.arrays if self.record else None
        if (
            not then
            or not now
            or then.ranks != now.ranks
            or (then.rows, then.values) == (now.rows, now.values)
        ):
            return None
        problem = f"Stage {self.number} of {self._folder.path} finished on other arrays than fit is given now"
        if then.rows != now.rows or then.launch == now.launch:
            raise InputError(f"{problem}. To train on these, use another run folder.")
        return f"{problem}, or on the same in another order. For new ones, use another run folder."

    def finish(self, **facts: Any) -> None:
        assert self.record
        self._records[self.number - 1] = self.record.model_copy(update={"is_finished": True, **facts})
        from_rank_zero(self._comm, self._write)
        if self._comm.rank == 0 and (old := self.number - _STAGES_WITH_CHECKPOINTS) > 0:
            shutil.rmtree(
                RunFolder(self._folder.path, self._folder.guard, old).checkpoints, ignore_errors=True
            )

    def advance(self) -> None:
        assert self.record
        self.offset += self.record.steps
        self.number += 1

    def _read(self) -> list[StageRecord]:
        folder = self._folder
        if exists(folder.stages):
            try:
                return [StageRecord(**own) for own in read_record(folder.stages, STAGES_FORMAT)["stages"]]
            except (ValidationError, KeyError, TypeError) as error:
                raise InputError(f"{folder.stages} cannot be read: {error}") from None
        if not CheckpointDirectory(folder.checkpoints).steps():
            return []
        found = read_snapshot(folder).state.describe_guard(folder.guard)
        return [
            StageRecord(
                kind=None,
                is_finished=found.is_finished,
                steps=found.step,
                calls=found.step,
                planned=max(found.step, found.last_step or 0),
                has_all_optimizers=False,
            )
        ]

    def _write(self) -> None:
        with writing_to(self._folder.stages):
            self.folder.stage_path.mkdir(exist_ok=True)
            stages = [record.model_dump() for record in self._records]
            write_record(self._folder.stages, STAGES_FORMAT, {"stages": stages}, keeps_copy=True)
