"""Manual recovery: rewinds a run to a kept checkpoint, and excludes files from there on."""

import pickle
import subprocess
import sys
from dataclasses import dataclass, replace

import numpy as np

from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.data.sources.exclusions import Exclusions
from evenkeel.jobs.host.memory import HostMemory, TablePlan
from evenkeel.jobs.optim.schedule import EVALUATIONS_KEY
from evenkeel.jobs.spec.loading import load_stored_job
from evenkeel.jobs.spec.models import CustomSpec, DssmSpec
from evenkeel.launcher.runs.plan import Plan, refuse_empty_tables
from evenkeel.monitor.checkpoints import format as checkpoint_format
from evenkeel.monitor.checkpoints.directory import CheckpointDirectory
from evenkeel.monitor.checkpoints.format import TRAIN_STATE_KEY
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.formatting import counted, list_rows
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.journal.events import Notice, Publish, Rewound
from evenkeel.monitor.journal.pipe import parse_replies
from evenkeel.monitor.journal.run_state import RunState
from evenkeel.monitor.open_run import is_complete
from evenkeel.monitor.recovery.state import RecoveryState

_SEARCH_CHUNK_ROWS = 1 << 20


@dataclass(frozen=True)
class Rewind:
    folder: RunFolder
    data: Dataset
    step: int
    added: Exclusions
    """The files that were not excluded before."""
    ranks_catalogue: bool
    """Whether the metrics rank a catalogue. Its items and seen items come from the training files."""

    def apply(self, publish: Publish) -> None:
        """Rewind the run folder. The event comes last, so that after an interruption the same command redoes it."""
        folder, tables = self.folder, self.data.tables
        checkpoints, bests = CheckpointDirectory(folder.checkpoints), CheckpointDirectory(folder.best)
        evaluated = {tables.sets.get(name, tables.train).name for name in self.data.validation}
        if self.ranks_catalogue:
            evaluated.add(tables.train.name)
        voids_metrics = bool(evaluated & self.added.masked.keys())
        for directory, last_kept in ((checkpoints, self.step), (bests, -1 if voids_metrics else self.step)):
            directory.remove_after(last_kept)
        for step in checkpoints.steps_and_bases() if voids_metrics else ():
            _reset_best_metrics(checkpoints, step)
        rows = self.added.rows_of(tables.train)
        quarantined, skipped = self._rewind_recovery_state(rows)
        paths = [str(t.files[n].path) for t in tables.labelled for n in self.added.masked.get(t.name, ())]
        before = Exclusions.load(folder)
        masked = {
            table: sorted({*before.masked.get(table, ()), *self.added.masked.get(table, ())})
            for table in before.masked | self.added.masked
        }
        replace(before, masked=masked).save(folder)
        without = f", without {counted(len(paths), 'file')}:" if paths else "."
        publish(
            Rewound(
                step=self.step,
                excluded=paths,
                voids_scores=voids_metrics,
                quarantined_rows=quarantined + self._count_invalid_rows(),
                skipped_rows=skipped,
                message="\n".join([f"Rewinding to step {self.step}{without}", *list_rows(paths)]),
            )
        )
        if first := self._first_step_with(rows):
            earlier = max([0, *(step for step in checkpoints.steps() if step < first)])
            problem = f"Checkpoint {self.step} has trained on the excluded rows, from step {first} on."
            publish(Notice(message=f"{problem} To be rid of them, pass --from-step {earlier}."))

    def _rewind_recovery_state(self, excluded_rows: Array) -> tuple[int, int]:
        """Drop what recovery did after the step. Return the numbers of rows no longer quarantined and skipped."""
        before, step = RecoveryState.load(self.folder.recovery_state), self.step
        keys = np.array([key for key, since in before.quarantined.items() if since <= step], np.int64)
        kept = keys[~np.isin(keys, excluded_rows)].tolist()
        # A range lies within one file. Its rows no longer count as skipped once that file is excluded.
        ranges = [r for r in before.excluded if r.from_step <= step and r.first_key not in excluded_rows]
        # Cuts are withdrawn by a factor that undoes them.
        undoes_withdrawal = any(cut.factor >= 1 and cut.from_step > step for cut in before.cuts)
        # Budgets start full, and the steps that run again may have their notices again.
        after = RecoveryState(
            quarantined={key: before.quarantined[key] for key in kept},
            provisional=sorted(set(before.provisional).intersection(kept)),
            excluded=ranges,
            cuts=[cut for cut in before.cuts if cut.from_step <= step],
            cuts_failed=before.cuts_failed and not undoes_withdrawal,
            skipped=[
                s.model_copy(update={"last": min(s.last, step)}) for s in before.skipped if s.first <= step
            ],
            refilled_at=min(before.refilled_at, step),
            reported=before.reported,
            transients_by_host=before.transients_by_host,
        )
        after.save(self.folder.recovery_state)
        steps = [skipped for step_range in before.skipped for skipped in step_range.steps if skipped > step]
        in_ranges = sum(len(r.keys) for r in before.excluded) - sum(len(r.keys) for r in ranges)
        in_steps = sum(map(self.data.order.rows_in, steps))
        return len(before.quarantined) - len(after.quarantined), in_steps + in_ranges

    def _count_invalid_rows(self) -> int:
        """Count the rows of the newly excluded files that were found invalid when they were read."""
        data, count = self.data, 0
        users = [data.train, *(data.validation[name].rows for name in data.tables.sets)]
        for table, rows in zip(data.tables.labelled, users, strict=True):
            count += int(np.isin(rows.masked_keys, self.added.rows_of(table)).sum())
            count += sum(table.files[n].malformed_lines for n in self.added.masked.get(table.name, ()))
        return count

    def _first_step_with(self, rows: Array) -> int | None:
        """Return the first of the kept steps that trained on any of these rows."""
        order = self.data.order
        steps = range(1, min(self.step, order.steps_per_epoch) + 1) if len(rows) else range(0)
        at_once = max(1, _SEARCH_CHUNK_ROWS // order.batch_size)
        for start in range(0, len(steps), at_once):
            keys, sizes = order.shares(steps[start : start + at_once], 0, 1)
            hits = np.flatnonzero(rows[np.searchsorted(rows, keys) % len(rows)] == keys)
            if len(hits):
                return steps[start] + int(np.searchsorted(np.cumsum(sizes), hits[0], side="right"))
        return None


def plan_rewind(plan: Plan, data: Dataset, folder: RunFolder, state: RunState) -> Rewind | None:
    """Return the rewind that the flags ask for, or None if it has been done already. It changes nothing."""
    masked, tables = Exclusions.load(folder).masked, data.tables.labelled
    added: dict[str, list[int]] = {}
    for table in tables:
        for number, file in enumerate(table.files):
            if file.path in plan.to_mask and number not in masked.get(table.name, ()):
                added.setdefault(table.name, []).append(number)
    if not added and (plan.from_step is None or _is_repeated(plan, folder, state)):
        return None
    remaining = {
        t.name: [f.path for n, f in enumerate(t.files) if n not in masked.get(t.name, ())] for t in tables
    }
    refuse_empty_tables(remaining, plan.to_mask)
    kept = sorted({0, *CheckpointDirectory(folder.checkpoints).steps()})
    choices = f"{folder.path} can go back to these steps: {', '.join(map(str, kept))}."
    if plan.from_step is None and is_complete(state, data.last_step):
        raise InputError(f"--exclude needs --from-step here, since training is over. {choices}")
    if plan.from_step is not None and plan.from_step not in kept:
        raise InputError(f"--from-step {plan.from_step}: there is no such checkpoint. {choices}")
    step = kept[-1] if plan.from_step is None else plan.from_step
    if isinstance(plan.job.model, CustomSpec) and step < min(state.step, data.last_step):
        _check_custom_code(plan, data, folder, step)
    ranks_catalogue = isinstance(model := plan.job.model, DssmSpec) and bool(model.top_k_cutoffs)
    return Rewind(folder, data, step, Exclusions(masked=added), ranks_catalogue)


def _check_custom_code(plan: Plan, data: Dataset, folder: RunFolder, step: int) -> None:
    """Refuse code that the ranks would refuse, while the later checkpoints still exist.

    The ranks alone decide if the model is too large for one process of this host, or if that process dies.
    """
    job = plan.job.inheriting_from(plan.inherits_from)
    if TablePlan(data.layout, job, 1, [HostMemory.here(1)]).find_shortage():
        return
    command = [sys.executable, "-P", "-m", "evenkeel.jobs.training.rewind_check"]
    done = subprocess.run(command, input=pickle.dumps((job, folder, step)), capture_output=True)
    if refusals := parse_replies(done.stdout.decode(errors="replace")):
        raise InputError(f"{refusals[0]}\nThe run was not rewound, and has all of its checkpoints.")


def _is_repeated(plan: Plan, folder: RunFolder, state: RunState) -> bool:
    """A scheduler that runs the same command again means to resume, and not to lose the steps since."""
    if not state.rewinds or state.rewinds[-1].step != plan.from_step or state.state == "diverged":
        return False
    stored, now = (job.inheriting_from(folder.inherited) for job in (load_stored_job(folder.job), plan.job))
    return (stored.train, stored.recovery) == (now.train, now.recovery)


def _reset_best_metrics(checkpoints: CheckpointDirectory, step: int) -> None:
    """Metrics of other validation rows must not pick the best model, nor stop the run early."""
    try:
        notes = checkpoint_format.read_manifest(checkpoints.find(step))["notes"]
    except checkpoint_format.DamagedCheckpoint:
        return
    notes[TRAIN_STATE_KEY][EVALUATIONS_KEY] = {
        "plateaus": notes[TRAIN_STATE_KEY][EVALUATIONS_KEY]["plateaus"]
    }
    checkpoint_format.replace_notes(checkpoints.find(step), notes)
