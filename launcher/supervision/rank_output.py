"""Sorts what mpirun prints: events go to the journal, and everything else to the log of its rank."""

import os
import re
import selectors
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import IO

from evenkeel.launcher.cluster.mpirun import RANK_TAG
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.journal.events import Event
from evenkeel.monitor.journal.pipe import EventReceiver

_MAX_LINE_BYTES = 1 << 16
_KEPT_MESSAGES = 100
# Colours, and the backspaces with which a progress bar draws itself again.
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\x08")

Echo = Callable[[int, str], None]


class RankOutput:
    def __init__(self, folder: RunFolder, pipes: list[IO[bytes]], echo: Echo | None = None) -> None:
        """`pipes` are mpirun's standard output and error. `echo` also gets each line of a rank's log."""
        self._error_pipe = pipes[-1]
        self._folder, self._echo = folder, echo
        self._receiver = EventReceiver()
        self._selector = selectors.DefaultSelector()
        for pipe in pipes:
            self._selector.register(pipe, selectors.EVENT_READ, bytearray())
        self.mpirun_messages: deque[str] = deque(maxlen=_KEPT_MESSAGES)
        """The last lines that mpirun itself printed."""
        self.error_lines: defaultdict[int, deque[str]] = defaultdict(lambda: deque(maxlen=_KEPT_MESSAGES))
        """The last lines of each rank's standard error. They are kept only along with `echo`."""

    @property
    def is_open(self) -> bool:
        return bool(self._selector.get_map())

    def events(self, timeout: float) -> Iterator[Event]:
        """Yield the events that have arrived, after waiting at most `timeout` seconds for any output."""
        for key, _ in self._selector.select(timeout):
            read = os.read(key.fd, 1 << 16)
            *lines, rest = bytes(key.data + read).split(b"\n")
            if rest and (not read or len(rest) > _MAX_LINE_BYTES):
                lines, rest = [*lines, rest], b""
            key.data[:] = rest
            if not read:
                self._selector.unregister(key.fileobj)
            for line in lines:
                if not self._receiver.is_frame(line):
                    self._log(line, is_error=key.fileobj is self._error_pipe)
                # mpirun tags each piece that it reads, so a frame that it read in two has a tag inside.
                elif event := self._receiver.receive(_with_one_tag(line)):
                    yield event

    def close(self) -> None:
        self._selector.close()

    def _log(self, line: bytes, *, is_error: bool) -> None:
        """Ranks that print at once may share a line, each piece with its own tag."""
        own, *tagged = RANK_TAG.split(line + b"\n")
        logs = [self._folder.rank_log(int(rank)) for rank in tagged[::2]]
        pieces = list(zip(logs, tagged[1::2], strict=True))
        if self._echo:
            for rank, shown in zip(map(int, tagged[::2]), map(_as_displayed, tagged[1::2]), strict=True):
                self._echo(rank, shown)
                if is_error:
                    self.error_lines[rank].append(shown)
        if own.strip():
            self.mpirun_messages.append(own.decode(errors="replace").rstrip())
            pieces.append((self._folder.launch_log, own))
        for path, text in pieces:
            with suppress(OSError), path.open("ab") as log:
                log.write(text)


def _as_displayed(line: bytes) -> str:
    """Return what a terminal would show in the end: of a progress bar, only its last state."""
    return _TERMINAL_CODES.sub("", line.decode(errors="replace")).rstrip("\r\n").rpartition("\r")[2]


def _with_one_tag(line: bytes) -> bytes:
    first = RANK_TAG.match(line)
    return first[0] + RANK_TAG.sub(b"", line) if first else line
