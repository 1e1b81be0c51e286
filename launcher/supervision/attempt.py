"""One attempt to run the ranks, from the start of `mpirun` to its end."""

import math
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from evenkeel.launcher.cluster.processes import start_mpirun
from evenkeel.launcher.supervision.rank_output import Echo, RankOutput
from evenkeel.launcher.supervision.watchdog import Hang, Watchdog
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.common.stop_requests import StopRequests
from evenkeel.monitor.journal import events
from evenkeel.monitor.journal.events import Event, Publish

_POLL_SECONDS = 0.1
# How long mpirun may take to exit after the ending and after a rank has raised, and its pipes to drain.
_EXIT_SECONDS, _CRASH_SECONDS, _DRAIN_SECONDS = 10.0, 3.0, 0.5


@dataclass
class AttemptResult:
    """All the evidence of how an attempt ended."""

    ending: events.Ended | None = None
    crashes: list[events.Crashed] = field(default_factory=list)
    hang: Hang | None = None
    status: int | None = None
    """The exit status of mpirun, if it exited by itself."""
    mpirun_messages: list[str] = field(default_factory=list)
    error_lines: Mapping[int, Sequence[str]] = field(default_factory=dict)
    """The last lines of each rank's standard error, for a script."""
    heartbeats: dict[int, events.Heartbeat] = field(default_factory=dict)
    has_trained: bool = False


class Attempt:
    """Publishes the ranks' events, except their ending and their crashes, on which the supervisor decides."""

    def __init__(
        self,
        folder: RunFolder,
        publish: Publish,
        watchdog: Watchdog,
        stops: StopRequests,
        *,
        is_script: bool = False,
        echo: Echo | None = None,
    ) -> None:
        self._is_script, self._echo = is_script, echo
        self._folder, self._publish = folder, publish
        self._watchdog, self._stops = watchdog, stops
        self._result = AttemptResult(heartbeats=watchdog.heartbeats)
        self._deadline = math.inf
        self._has_asked_to_save = self._is_stopping = self._is_training = False

    def run(self, command: Sequence[str], wants_pause: Callable[[], bool]) -> AttemptResult:
        """Run until no process is left. If `wants_pause` returns True, the ranks save and end, as on a stop."""
        with start_mpirun(command) as mpirun:
            assert mpirun.stdout and mpirun.stderr
            output = RankOutput(self._folder, [mpirun.stdout, mpirun.stderr], self._echo)
            while time.monotonic() < self._deadline and (output.is_open or mpirun.poll() is None):
                for event in output.events(_POLL_SECONDS):
                    self._handle_event(event)
                if mpirun.poll() is not None:
                    self._end_within(_DRAIN_SECONDS)
                self._handle_stop_request(mpirun)
                if wants_pause():
                    self._request_save(mpirun)
                self._check_for_hang()
            self._result.status, self._result.mpirun_messages = mpirun.poll(), list(output.mpirun_messages)
            self._result.error_lines = output.error_lines
            output.close()
        return self._result

    def _handle_event(self, event: Event) -> None:
        match event:
            case events.Ended(state="finished") if self._is_script:
                # The script goes on for as long as it likes: to export, to evaluate, or to train another model.
                self._result.ending = event
                event = events.GuardFinished(step=event.step, weights_sha256=event.weights_sha256)
            case events.GuardEntered():
                self._result.ending, self._is_training = None, False
                self._watchdog.record_new_guard()
            case events.Ended():
                self._result.ending = event
                self._end_within(_EXIT_SECONDS)
                return
            case events.Crashed():
                self._result.crashes.append(event)
                self._end_within(_CRASH_SECONDS)
                return
            case events.Heartbeat():
                self._watchdog.record_heartbeat(event)
            case events.Training():
                self._result.has_trained = self._is_training = True
            case events.Steps():
                self._watchdog.record_steps()
        self._publish(event)

    def _handle_stop_request(self, mpirun: subprocess.Popen[bytes]) -> None:
        if not self._stops.is_made:
            return
        if self._stops.is_urgent or not self._is_training:
            self._end_within(0)
        elif self._result.ending:
            # Training is over, so nothing is left to save. A script gets a little time to write its model.
            self._end_within(_EXIT_SECONDS)
        elif not self._is_stopping:
            self._is_stopping = True
            self._publish(events.Notice(message="Saving, then stopping. Press Ctrl-C again to stop at once."))
            self._request_save(mpirun)

    def _request_save(self, mpirun: subprocess.Popen[bytes]) -> None:
        is_training = self._is_training and not self._result.ending
        if is_training and not self._has_asked_to_save and self._deadline == math.inf:
            self._has_asked_to_save = True
            # Not SIGTERM: on that, mpirun kills the ranks before they can save.
            mpirun.send_signal(signal.SIGUSR1)

    def _check_for_hang(self) -> None:
        if self._deadline == math.inf and (hang := self._watchdog.check()):
            self._result.hang = hang
            self._end_within(0)

    def _end_within(self, seconds: float) -> None:
        self._deadline = min(self._deadline, time.monotonic() + seconds)
