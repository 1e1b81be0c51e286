"""Runs the drill's cases as real jobs, each in a folder of its own."""

import io
import shutil
from importlib.resources import as_file, files
from pathlib import Path

import numpy as np

from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.debug.injections import Injection
from evenkeel.jobs.examples.clicks import ClickLog, write_csv
from evenkeel.jobs.job_file import load_job
from evenkeel.jobs.spec.job import Job
from evenkeel.launcher.console.progress import Terminal
from evenkeel.launcher.drill.cases import Case
from evenkeel.launcher.drill.scorecard import CaseResult, score_case
from evenkeel.launcher.launch import launch
from evenkeel.monitor.common.errors import EXIT_STATUS
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.journal.reader import read_events, read_state
from evenkeel.monitor.journal.run_state import RunState

# The header is line 1, and rows count from 0.
_LINE_OF_ROW_ZERO = 2


class Runner:
    """Runs cases against a baseline. The constructor runs that baseline: the job without a fault."""

    def __init__(self, folder: Path, *, seed: int, ranks: int) -> None:
        self._folder = folder.absolute()
        self._ranks = ranks
        self._settings = [f"seed={seed}", f"ranks={ranks}", "data.cache=" + str(self._folder / "cache")]
        log = ClickLog(seed=seed)
        self._columns = log.columns() | {"blank": np.full(log.rows, "")}
        job = self._job("clean", {}, None)
        self._order = Dataset(job).order
        self.steps_per_epoch = self._order.steps_per_epoch
        self.clean = self._launch("clean", job, [])

    def run(self, number: int, case: Case) -> CaseResult:
        name, cells, line = f"{number:02d}-{case.kind}", {}, None
        if case.cells:
            keys = self._order.shares(range(case.step, case.step + 1), case.rank or 0, self._ranks)[0]
            row = int(keys[case.step % len(keys)])
            cells = {(column, row): value for column, value in case.cells.items()}
            line = row + _LINE_OF_ROW_ZERO
        injections = [Injection.parse(case.injection)] if case.injection else []
        run = self._launch(name, self._job(name, cells, case.override), injections)
        journal = [event for event, _ in read_events(RunFolder(self._folder / name).events)]
        return score_case(case, line, run, self.clean, journal)

    def _job(self, name: str, cells: dict[tuple[str, int], object], override: str | None) -> Job:
        inputs = self._folder / name / "generated"
        inputs.mkdir(parents=True)
        columns = {column: values.copy() for column, values in self._columns.items()}
        for (column, row), value in cells.items():
            columns[column][row] = value
        write_csv(columns, inputs / "clicks.csv")
        for file in ("fragile.yaml", "fragile.py"):
            with as_file(files("evenkeel.jobs.examples") / file) as example:
                shutil.copyfile(example, inputs / file)
        return load_job(inputs / "fragile.yaml", [*self._settings, f"name={name}", *filter(None, [override])])

    def _launch(self, name: str, job: Job, injections: list[Injection]) -> RunState:
        folder = RunFolder(self._folder / name)
        if launch(job, folder, injections, Terminal(io.StringIO())) == EXIT_STATUS["stopped"]:
            raise KeyboardInterrupt
        return read_state(folder)
