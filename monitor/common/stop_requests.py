"""The ways to ask a run to stop: a signal to its launcher, or a file in its folder."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from evenkeel.monitor.common.run_folder import RunFolder

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
_LOOK_SECONDS = 0.2


def stop_file(folder: RunFolder) -> Path:
    """Return the file that asks a run to stop. Unlike a signal, it reaches a launcher on another host."""
    return folder.path / "stop"


class StopRequests:
    def __init__(self, folder: RunFolder) -> None:
        self.is_urgent = False
        """Only a repeated Ctrl-C gives up the save: schedulers repeat their signals without meaning that."""
        self._is_made = False
        self._file = stop_file(folder)
        self._next_look_at = 0.0
        self._withdraw_file()

    @property
    def is_made(self) -> bool:
        if not self._is_made and time.monotonic() > self._next_look_at:
            self._next_look_at = time.monotonic() + _LOOK_SECONDS
            if self._withdraw_file():
                self._is_made = True
        return self._is_made

    @contextmanager
    def by_signal(self) -> Iterator[None]:
        # Under nohup a closed terminal is no request.
        numbers = [n for n in _SIGNALS if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN]
        before = {number: signal.signal(number, self._on_signal) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _on_signal(self, number: int, frame: object) -> None:
        self.is_urgent |= self._is_made and number == signal.SIGINT
        self._is_made = True

    def _withdraw_file(self) -> bool:
        with suppress(OSError):
            self._file.unlink()
            return True
        return False


def watch_stop_file(folder: RunFolder, stop: Callable[[], None]) -> None:
    """Call `stop` from a thread once the stop file appears. It is for a rank 0 that has no launcher."""
    requests = StopRequests(folder)

    def watch() -> None:
        while not requests.is_made:
            time.sleep(_LOOK_SECONDS)
        stop()

    threading.Thread(target=watch, name="evenkeel-stop-file", daemon=True).start()
