"""Events on their way from a rank to the launcher, through mpirun's standard output.

Each is cut into short framed lines, written one at a time: mpirun passes those on whole.
"""

import json
import os
import threading
from collections import defaultdict
from contextlib import suppress
from typing import Any

from evenkeel.monitor.journal.events import Event, parse_event

_MARK = b"@evenkeel "
_REPLY_MARK = "@evenkeel-reply "
_PIECE_BYTES = 900
_LAST, _MORE = b"$", b"+"


class EventSender:
    """Takes standard output for itself. Whatever else is printed goes to standard error."""

    def __init__(self) -> None:
        self._descriptor = os.dup(1)
        os.dup2(2, 1)
        self._lock = threading.Lock()

    def publish(self, event: Event) -> None:
        text = event.model_dump_json().encode()
        with self._lock:
            for start in range(0, len(text), _PIECE_BYTES):
                end = start + _PIECE_BYTES
                suffix = _LAST if end >= len(text) else _MORE
                line = b"%s%d %s%s\n" % (_MARK, os.getpid(), text[start:end], suffix)
                while line:
                    line = line[os.write(self._descriptor, line) :]


class EventReceiver:
    def __init__(self) -> None:
        self._pieces: defaultdict[bytes, bytes] = defaultdict(bytes)

    @staticmethod
    def is_frame(line: bytes) -> bool:
        return _MARK in line

    def receive(self, line: bytes) -> Event | None:
        """Return the event that this frame completes, if any. What precedes the mark must tell hosts apart."""
        origin, _, rest = line.rstrip(b"\r\n").partition(_MARK)
        process, _, piece = rest.partition(b" ")
        self._pieces[origin + process] += piece[:-1]
        if piece.endswith(_MORE):
            return None
        try:
            return parse_event(self._pieces.pop(origin + process))
        except ValueError:
            return None


def send_reply(value: object) -> None:
    """Answer a launcher that ran this process only to ask it something. One write keeps ranks' lines apart."""
    print(f"{_REPLY_MARK}{json.dumps(value)}\n", end="", flush=True)


def parse_replies(output: str) -> list[Any]:
    replies = []
    for line in output.splitlines():
        with suppress(ValueError):
            replies.append(json.loads(line.partition(_REPLY_MARK)[2]))
    return replies
