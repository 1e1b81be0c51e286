"""Evaluates the model during training, and tracks the training AUC."""

from collections.abc import Sequence
from dataclasses import replace

from evenkeel.jobs.data.features import Rows
from evenkeel.jobs.evaluation.evaluator import Report
from evenkeel.jobs.evaluation.metric_names import check_metric_names
from evenkeel.jobs.optim.schedule import tracked_metric
from evenkeel.jobs.training.trainer import Trainer
from evenkeel.jobs.training.validation_rows import examine_failed_rows
from evenkeel.monitor import Guard
from evenkeel.monitor.common.metric_names import slice_name, sliced_set
from evenkeel.monitor.common.rank_status import RankStatus
from evenkeel.monitor.health.auc import AucSketch
from evenkeel.monitor.journal.events import Confusion, Evaluated, ParentScored, Scores, TrainingAuc

_MIN_STEPS_BETWEEN_EVALUATIONS = 10
_TRAINING_AUC_POINTS = 2048


class Validator:
    """Evaluates the validation sets and publishes their metrics. All methods are collective."""

    def __init__(self, trainer: Trainer, guard: Guard, status: RankStatus) -> None:
        self._trainer, self._guard, self._status = trainer, guard, status
        data, spec = trainer.data, trainer.job.train
        self._every = spec.evaluate_every_steps or max(
            data.order.steps_per_epoch, _MIN_STEPS_BETWEEN_EVALUATIONS
        )
        self._window_steps = min(max(data.last_step // 20, 10), 200)
        self._window = AucSketch(_TRAINING_AUC_POINTS)
        self._window_step = 0
        trainer.candidates.quarantined = lambda: guard.quarantined(guard.step)
        if data.validation and trainer.job.names_metrics:
            check_metric_names(trainer.job, data, trainer.evaluate)

    def note_training_rows(self, step: int, rows: Rows) -> None:
        """Add an applied step's predictions to the training AUC, and publish that at intervals."""
        if self._trainer.network.bundle.output == "other":
            return
        if step != self._window_step + 1:
            self._window.clear()
        self._window_step = step
        self._window.add(self._trainer.outputs, rows.labels, rows.weights * (rows.labels >= 0))
        if step % self._window_steps == 0:
            self._guard.publish(TrainingAuc(step=step, auc=self._window.over_ranks(self._trainer.comm).auc()))
            self._window.clear()

    def is_due(self, step: int) -> bool:
        data = self._trainer.data
        return bool(data.validation) and (step % self._every == 0 or step == data.last_step)

    def evaluate(self, step: int, *, may_be_best: bool = True) -> Evaluated | None:
        """Evaluate every validation set. Return None if that found a fault, and recovery has run."""
        trainer = self._trainer
        reports = self._reports()
        for name, report in reports.items():
            if not self._account_for_failed_rows(step, name, report):
                return None
        first = next(iter(reports.values())).values
        event = Evaluated(
            step=step,
            metrics=_metrics_by_set(reports),
            curves={name: report.curve for name, report in reports.items() if report.curve}
            | {
                f"{name} {task}": own
                for name, report in reports.items()
                for task, own in report.task_curves.items()
            },
            confusions={
                name: Confusion(classes=report.classes, weights=report.confusion)
                for name, report in reports.items()
                if report.confusion
            },
            chosen_by=tracked_metric(first, trainer.job.train),
            best=may_be_best
            and trainer.evaluations.record(
                step, first, trainer.job.train, is_regular=step % self._every == 0
            ),
        )
        self._guard.publish(event)
        return event

    def evaluate_parent(self, new_tasks: Sequence[str]) -> None:
        """Publish the parent's metrics on this run's validation rows. The trainer then needs a reset or restore."""
        self._trainer.reset(new_ids_are_unknown=True)
        reports = self._reports()
        metrics = _metrics_by_set(reports)
        # If one task's name is a prefix of another's, a metric belongs to the longer name that matches.
        tasks = sorted(self._trainer.tasks, key=len, reverse=True)
        for set_name, values in metrics.items():
            has_failed = reports[
                set_name if set_name in reports else str(sliced_set(set_name, reports))
            ].fault
            for name in values:
                task = next((own for own in tasks if name.startswith(f"{own}_")), None)
                if has_failed or task in new_tasks or (new_tasks and name == "loss"):
                    values[name] = None
        self._guard.publish(ParentScored(metrics=metrics))

    def _reports(self) -> dict[str, Report]:
        with self._status.in_phase("evaluating"):
            return {
                name: self._trainer.evaluate(rows) for name, rows in self._trainer.data.validation.items()
            }

    def _account_for_failed_rows(self, step: int, name: str, report: Report) -> bool:
        """Report rows that no incident has named yet. Return False if the weights were at fault and rolled back."""
        guard, fault = self._guard, report.fault
        if fault and fault.kind == "out_of_range":
            guard.recover(fault)
            return False
        new = guard.unreported(name, report.nonfinite_keys)
        if not new:
            return True
        # One broken row of a table looks just like a few bad rows of data.
        failed = examine_failed_rows(self._trainer, guard, name, new) if guard.state_is_sound() else None
        if failed is None:
            return False
        if fault and (failed.innocent > len(failed.bad_rows) or not failed.is_training_healthy):
            guard.recover(replace(fault, evidence=failed.evidence))
            return False
        total = int(report.values["left_out_rows"] or 0) - len(report.nonfinite_keys) + len(new)
        for incident in failed.incidents(step, total):
            guard.report_left_out(name, new, incident)
        return True


def _metrics_by_set(reports: dict[str, Report]) -> dict[str, Scores]:
    """Return the metrics of the whole sets, and after them those of their slices."""
    of_slices = {
        slice_name(name, part): values
        for name, report in reports.items()
        for part, values in report.slices.items()
    }
    return {name: report.values for name, report in reports.items()} | of_slices
