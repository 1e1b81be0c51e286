"""Writes a run's scalars as TensorBoard event files, without TensorFlow."""

import threading
import time
from importlib import import_module
from pathlib import Path
from queue import SimpleQueue
from typing import BinaryIO

from evenkeel.monitor.exporters.tasks import warn_on_failure
from evenkeel.monitor.exporters.tensorboard_scalars import extract_scalars
from evenkeel.monitor.journal.events import Event, Incident, Training

_MAX_QUEUED = 10_000

# An entry is a time, a step and its scalars. Scalars of None mean that training restarts at that step.
_Entry = tuple[float, int, dict[str, float] | None]


class TensorBoardWriter:
    """A journal listener. Each launch gets its own file, which only a background thread writes."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._entries: SimpleQueue[_Entry | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="evenkeel-tensorboard", daemon=True)
        self._thread.start()

    def listen(self, event: Event) -> None:
        if not self._thread.is_alive():
            return
        if isinstance(event, Training):
            self._entries.put((event.time, event.step + 1, None))
        elif isinstance(event, Incident) and event.restored_step is not None:
            self._entries.put((event.time, event.restored_step + 1, None))
        elif (found := extract_scalars(event)) and self._entries.qsize() < _MAX_QUEUED:
            self._entries.put((event.time, *found))

    def close(self, timeout: float) -> None:
        self._entries.put(None)
        self._thread.join(timeout)

    @warn_on_failure("write TensorBoard scalars")
    def _run(self) -> None:
        entry = self._entries.get()
        if entry is None:
            return
        # Imported here, on this thread, so that the launcher's start does not wait for it.
        event_pb2 = import_module("tensorboard.compat.proto.event_pb2")
        record_writer = import_module("tensorboard.summary.writer.record_writer")

        with self._new_file() as file:
            records = record_writer.RecordWriter(file)
            header = event_pb2.Event(wall_time=entry[0], file_version="brain.Event:2")
            records.write(header.SerializeToString())
            while entry:
                wall_time, step, values = entry
                record = event_pb2.Event(wall_time=wall_time, step=step)
                if values is None:
                    # TensorBoard drops what it has read from this step on.
                    record.session_log.status = event_pb2.SessionLog.START
                else:
                    for tag, value in values.items():
                        record.summary.value.add(tag=tag, simple_value=value)
                records.write(record.SerializeToString())
                if self._entries.empty():
                    file.flush()
                entry = self._entries.get()

    def _new_file(self) -> BinaryIO:
        # TensorBoard reads a folder's files in the order of their names.
        self._folder.mkdir(exist_ok=True)
        launch = len(list(self._folder.glob("events.out.tfevents.*")))
        return (self._folder / f"events.out.tfevents.{int(time.time())}.evenkeel.{launch:04d}").open("xb")
