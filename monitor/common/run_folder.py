"""Every file name in a run folder, and the lock that gives the folder one writer."""

from contextlib import AbstractContextManager
from itertools import count
from pathlib import Path

from evenkeel.monitor.common import writer_lock
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.retries import exists, with_retries


class RunFolder:
    def __init__(self, path: Path, guard: int = 1, stage: int = 1) -> None:
        """Each stage of each guard of a script has its own checkpoints and recovery state. All else is the run's."""
        self.path, self.guard = path, guard
        self.guard_path = path if guard == 1 else path / f"guard-{guard}"
        self.guards = path / "guards.json"
        self.stages = self.guard_path / "stages.json"
        self.stage_path = self.guard_path if stage == 1 else self.guard_path / f"stage-{stage}"
        self.early_stopping = self.stage_path / "early_stopping.safetensors"
        self.job = path / "job.yaml"
        self.identity = path / "identity.json"
        self.events = path / "events.jsonl"
        self.snapshot = path / "snapshot.json"
        self.summary = path / "summary.json"
        self.recovery_state = self.stage_path / "recovery.json"
        self.injected = path / "injected.json"
        self.excluded = path / "excluded.json"
        self.inherited = path / "inherited"
        self.targets = path / "targets.json"
        self.textfile = path / "metrics.prom"
        self.history = path / "history.json"
        self.tensorboard = path / "tensorboard"
        self.features = path / "features"
        self.model_code = path / "model_code"
        self.checkpoints = self.stage_path / "checkpoints"
        self.best = self.stage_path / "best"
        self.incidents = path / "incidents"
        self.logs = path / "logs"
        self.launch_log = self.logs / "mpirun.log"
        self._lock = path / "lock"

    @classmethod
    def existing(cls, path: Path) -> "RunFolder":
        folder = cls(path)
        if not exists(folder.events) or not with_retries(folder.events, folder.events.is_file):
            inside = sorted(path.glob(f"*/{folder.events.name}"))
            hint = (
                f"Did you mean {inside[0].parent}?" if inside else "`evenkeel run` makes one, as runs/NAME."
            )
            if not inside and exists(folder.logs):
                # `evenkeel submit` makes this folder for Slurm's log, before the job starts.
                hint = (
                    "If its Slurm job is still pending, `squeue --me` lists it and `scancel JOB_ID` cancels it. "
                    f"If the job has ended, see {folder.logs}."
                )
            raise InputError(f"{path} is not a run folder: it has no {folder.events.name}. {hint}")
        return folder

    @property
    def results(self) -> list[Path]:
        """The results that every run overwrites, whether it is a job file's or a script's."""
        return [self.summary, self.checkpoints, self.best, self.incidents]

    @property
    def own_files(self) -> list[Path]:
        """The files and folders that the run of a job file overwrites."""
        records = [self.job, self.events, self.snapshot, self.history, self.recovery_state, self.injected]
        folders = [self.inherited, self.features, self.model_code, self.tensorboard]
        return [*records, *self.results, self.excluded, *folders]

    def rank_log(self, rank: int) -> Path:
        return self.logs / f"rank-{rank}.log"

    def incident(self, number: int) -> Path:
        return self.incidents / f"{number:04d}"

    def claim_incident(self) -> int:
        """Make the next incident's folder, and return its number."""
        self.incidents.mkdir(exist_ok=True)
        taken = [int(entry.name) for entry in self.incidents.iterdir() if entry.name.isdecimal()]
        for number in count(max(taken, default=0) + 1):
            try:
                self.incident(number).mkdir()
            except FileExistsError:
                continue
            return number
        raise AssertionError("unreachable")

    def held(self) -> AbstractContextManager[None]:
        """Be the folder's one writer until the block ends, or raise `InputError` if it has another."""
        return writer_lock.hold(self._lock, self.logs)

    def rank_variables(self) -> dict[str, str]:
        """Return the environment variables by which the ranks of this process can `exit_if_replaced`."""
        lease = writer_lock.own_lease(self._lock)
        return {writer_lock.LEASE_VARIABLE: lease} if lease else {}

    def exit_if_replaced(self) -> None:
        """End this process if another writer has taken the folder from it or its launcher. Call it before a write."""
        writer_lock.exit_if_replaced(self._lock)

    def has_writer(self) -> bool:
        """Return whether a launcher, or a script without one, is using the folder, on this host or another.

        A writer that was killed on another host counts until its lease expires, after 30 s. This call writes nothing.
        If a lease has just expired, the first call in a process takes some seconds.
        """
        return writer_lock.is_held(self._lock)
