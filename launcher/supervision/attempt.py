"""One life of the ranks, from the start of `mpirun` to its end."""

import math
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from evenkeel.launcher.cluster.processes import started
from evenkeel.launcher.supervision.rank_output import RankOutput
from evenkeel.launcher.supervision.watchdog import Hang, Watchdog
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.common.stop_requests import StopRequests
from evenkeel.monitor.journal import events
from evenkeel.monitor.journal.events import Event, Publish

_POLL_SECONDS = 0.1
# How long mpirun may take to go: after the ending, after a rank has raised, and for its pipes to drain.
_ENDING_SECONDS, _CRASH_SECONDS, _DRAIN_SECONDS = 10.0, 3.0, 0.5
# A script goes on after its training, to export or to evaluate, for as long as it likes.
_EPILOGUE_SECONDS = 1e9


@dataclass
class Outcome:
    """All the evidence of how a shift ended."""

    ending: events.Ended | None = None
    crashes: list[events.Crashed] = field(default_factory=list)
    hang: Hang | None = None
    status: int | None = None
    """Of mpirun, if it went by itself."""
    complaints: list[str] = field(default_factory=list)
    beats: dict[int, events.Heartbeat] = field(default_factory=dict)
    has_trained: bool = False


class Attempt:
    """Publishes the ranks' events, but for their ending and their crashes: those are for the caller to judge."""

    def __init__(
        self,
        folder: RunFolder,
        publish: Publish,
        watchdog: Watchdog,
        stops: StopRequests,
        *,
        is_script: bool = False,
    ) -> None:
        self._ending_seconds = _EPILOGUE_SECONDS if is_script else _ENDING_SECONDS
        self._folder, self._publish = folder, publish
        self._watchdog, self._stops = watchdog, stops
        self._outcome = Outcome(beats=watchdog.beats)
        self._deadline = math.inf
        self._has_asked_to_save = self._has_heeded_stop = False

    def run(self, command: Sequence[str], wants_pause: Callable[[], bool]) -> Outcome:
        """`wants_pause` has the ranks save and end, as a stop does. No process is left when this returns."""
        with started(command) as mpirun:
            assert mpirun.stdout and mpirun.stderr
            output = RankOutput(self._folder, [mpirun.stdout, mpirun.stderr])
            while time.monotonic() < self._deadline and (output.is_open or mpirun.poll() is None):
                for event in output.events(_POLL_SECONDS):
                    self._take(event)
                if mpirun.poll() is not None:
                    self._leave_within(_DRAIN_SECONDS)
                self._heed_stops(mpirun)
                if wants_pause():
                    self._ask_to_save(mpirun)
                self._look_for_hang()
            self._outcome.status, self._outcome.complaints = mpirun.poll(), output.complaints
            output.close()
        return self._outcome

    def _take(self, event: Event) -> None:
        match event:
            case events.Ended():
                self._outcome.ending = event
                self._leave_within(self._ending_seconds if event.state == "finished" else _ENDING_SECONDS)
                return
            case events.Crashed():
                self._outcome.crashes.append(event)
                self._leave_within(_CRASH_SECONDS)
                return
            case events.Heartbeat():
                self._watchdog.hear(event)
            case events.Training():
                self._outcome.has_trained = True
            case events.Steps():
                self._watchdog.note_steps()
        self._publish(event)

    def _heed_stops(self, mpirun: subprocess.Popen[bytes]) -> None:
        if not self._stops.is_made:
            return
        if self._stops.is_urgent or not self._outcome.has_trained:
            self._leave_within(0)
        elif not self._has_heeded_stop:
            self._has_heeded_stop = True
            self._publish(events.Notice(message="Saving, then stopping. Press Ctrl-C again to stop at once."))
            self._ask_to_save(mpirun)

    def _ask_to_save(self, mpirun: subprocess.Popen[bytes]) -> None:
        if not self._has_asked_to_save and self._deadline == math.inf:
            self._has_asked_to_save = True
            # Not SIGTERM: on that, mpirun kills the ranks before they can save.
            mpirun.send_signal(signal.SIGUSR1)

    def _look_for_hang(self) -> None:
        if self._deadline == math.inf and (hang := self._watchdog.check()):
            self._outcome.hang = hang
            self._leave_within(0)

    def _leave_within(self, seconds: float) -> None:
        self._deadline = min(self._deadline, time.monotonic() + seconds)
