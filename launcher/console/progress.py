"""The run on the terminal: a live display, or plain lines in a file or a pipe."""

import queue
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from typing import TextIO

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from evenkeel.launcher.console.status_text import (
    format_data_findings,
    format_metrics,
    format_next_steps,
    format_progress,
    format_step,
    format_summary,
)
from evenkeel.monitor.common.formatting import counted, printable
from evenkeel.monitor.journal import events
from evenkeel.monitor.journal.events import SCRIPT_ENGINE, Event
from evenkeel.monitor.journal.writer import Journal

# Off a terminal, progress lines come at intervals that double.
_FIRST_INTERVAL_SECONDS, _MAX_INTERVAL_SECONDS = 1.0, 30.0
# A paused terminal must not fill the launcher's memory with a script's output.
_MAX_WAITING_LINES = 100_000


class Terminal:
    def __init__(self, file: TextIO | None = None) -> None:
        self._file = file or sys.stdout
        self.console = Console(file=self._file, highlight=False, soft_wrap=True)
        self._printer: _ProgressPrinter | None = None

    @staticmethod
    def plain(text: str, style: str = "") -> Text:
        """Wrap text so that it is never read as markup."""
        return Text(printable(text), style)

    def say(self, text: str, style: str = "") -> None:
        """Print a line. A closed pipe is ignored, so that it does not stop training."""
        with suppress(OSError):
            if self.console.is_terminal:
                self.console.print(self.plain(text, style))
            else:
                print(printable(text), file=self._file, flush=True)

    def echo(self, rank: int, line: str) -> None:
        """Show a line that a rank printed, without waiting for the terminal. Call it inside `follow`."""
        assert self._printer
        self._printer.echo(rank, line)

    @contextmanager
    def follow(self, journal: Journal) -> Iterator[None]:
        """Show the journal's events, and on a terminal a progress bar, until the block ends."""
        printer = self._printer = _ProgressPrinter(journal, self)
        live = (
            Live(console=self.console, get_renderable=printer.render_progress, transient=True)
            if self.console.is_terminal
            else nullcontext()
        )
        with live, closing(printer), journal.subscribe(printer.listen):
            yield


class _ProgressPrinter:
    """Prints in a thread of its own, so that a paused terminal or a full pipe never holds up training."""

    def __init__(self, journal: Journal, terminal: Terminal) -> None:
        self._journal, self._terminal = journal, terminal
        self._lines: queue.SimpleQueue[tuple[str, str] | None] = queue.SimpleQueue()
        self._printer = threading.Thread(target=self._print, name="evenkeel-terminal", daemon=True)
        self._printer.start()
        self._interval, self._due_at = _FIRST_INTERVAL_SECONDS, 0.0
        self._stalled_since: float | None = None

    def listen(self, event: Event) -> None:
        state = self._journal.state
        match event:
            case events.Launched():
                ranks = counted(event.ranks, "rank")
                self._enqueue(f"{event.name}: starting {ranks} in {self._journal.folder.path}", "bold")
            case events.Steps() if not self._terminal.console.is_terminal and time.monotonic() > self._due_at:
                self._due_at = time.monotonic() + self._interval
                self._interval = min(2 * self._interval, _MAX_INTERVAL_SECONDS)
                self._enqueue("  ".join([format_step(state), *format_progress(state)]))
            case events.Evaluated():
                best = " (best)" if event.best else ""
                self._enqueue(f"step {event.step}: {format_metrics(event.metrics, event.chosen_by)}{best}")
            case events.Incident(action="notice"):
                self._enqueue(f"\nNotice: {event.message}\n", "cyan")
            case events.Incident():
                self._enqueue(f"\n{event.message}\n", "red" if event.action == "stop" else "yellow")
            case events.GuardEntered() if len(state.guards) > 1:
                self._enqueue(f"guard {event.number} ({event.name})", "bold")
            case events.ModelBuilt():
                self._enqueue(event.message, "yellow" if event.path == "graph" else "")
            case events.Inherited():
                self._enqueue(f"starting from {event.checkpoint} of {event.run}")
            case events.DataChecked():
                self._enqueue("\n".join(format_data_findings(event)), "yellow" if state.open_findings else "")
            case events.ParentScored():
                self._enqueue(f"the parent: {format_metrics(event.metrics)}")
            case events.Notice() | events.Rewound() | events.Checkpoint(status="failed" | "damaged"):
                self._enqueue(event.message, "yellow")
            case events.Crashed(is_input_error=False, is_storage_error=False):
                self._enqueue(f"\nrank {event.rank} failed:\n{event.message}\n", "red")
            case events.Ended() if not event.is_input_error:
                self._enqueue("\n".join(format_summary(state)), "green" if event.exit_status == 0 else "red")
                if event.state != "stopped" and (advice := format_next_steps(state)):
                    self._enqueue("\n".join(advice))
            case events.PhaseChanged(name="stalled") if event.since != self._stalled_since:
                self._stalled_since = event.since
                self._enqueue(f"{format_step(state)}: {state.status.reason}", "yellow")

    def echo(self, rank: int, line: str) -> None:
        if (waiting := self._lines.qsize()) < _MAX_WAITING_LINES:
            self._enqueue(f"[{rank}] {line}" if self._journal.state.ranks > 1 else line)
        elif waiting == _MAX_WAITING_LINES:
            self._enqueue(f"Some output is not shown. All of it is in {self._journal.folder.logs}.", "yellow")

    def render_progress(self) -> RenderableType:
        with self._journal.lock:
            state = self._journal.state
            if state.window is None:
                return Text("running..." if state.engine == SCRIPT_ENGINE else "starting the ranks...", "dim")
            line = Table.grid(padding=(0, 1))
            line.add_row(format_step(state), ProgressBar(state.last_step, state.step, width=30))
            text = "  ".join([*format_progress(state), state.status.reason]).rstrip()
            return Group(line, Text(printable(text), no_wrap=False, overflow="fold"))

    def close(self) -> None:
        self._lines.put(None)
        self._printer.join()

    def _enqueue(self, text: str, style: str = "") -> None:
        self._lines.put((text, style))

    def _print(self) -> None:
        for text, style in iter(self._lines.get, None):
            self._terminal.say(text, style)
