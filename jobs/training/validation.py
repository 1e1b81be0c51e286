"""When the model is scored, and what follows from the scores."""

from dataclasses import replace

from evenkeel.jobs.data.dataset import ValidationSet
from evenkeel.jobs.data.features import Rows
from evenkeel.jobs.evaluation.evaluator import Report, evaluate
from evenkeel.jobs.spec.accept import set_and_score
from evenkeel.jobs.training.trainer import Trainer
from evenkeel.monitor import Guard, InputError
from evenkeel.monitor.common.formatting import counted, list_rows
from evenkeel.monitor.common.metric_names import COUNTS, as_stored
from evenkeel.monitor.health.auc import AucSketch
from evenkeel.monitor.journal.events import Confusion, Evaluated, Incident, Row, TrainingAuc

_LEAST_STEPS_BETWEEN_EVALUATIONS = 10
_TRAINING_AUC_POINTS = 2048


class Validator:
    """All methods are collective."""

    def __init__(self, trainer: Trainer, guard: Guard) -> None:
        self._trainer, self._guard = trainer, guard
        data, spec = trainer.data, trainer.job.train
        self._every = spec.evaluate_every_steps or max(
            data.order.steps_per_epoch, _LEAST_STEPS_BETWEEN_EVALUATIONS
        )
        self._window_steps = min(max(data.last_step // 20, 10), 200)
        self._window = AucSketch(_TRAINING_AUC_POINTS)
        self._window_step = 0
        if data.validation and (spec.best_by != "auc" or trainer.job.accept.scores):
            self._check_names(next(iter(data.validation.values())))

    def note_training_rows(self, step: int, rows: Rows) -> None:
        """Their predictions have passed the guard."""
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
        """None if the evaluation found a fault, and recovery has run."""
        trainer = self._trainer
        reports = {
            name: evaluate(trainer, validation) for name, validation in trainer.data.validation.items()
        }
        if fault := next((report.fault for report in reports.values() if report.fault), None):
            self._guard.recover(fault)
            return None
        for name, report in reports.items():
            if not self._account_for_left_out_rows(step, name, report):
                return None
        first = next(iter(reports.values())).values
        event = Evaluated(
            step=step,
            metrics={name: report.values for name, report in reports.items()},
            curves={name: report.curve for name, report in reports.items() if report.curve},
            confusions={
                name: Confusion(classes=report.classes, weights=report.confusion)
                for name, report in reports.items()
                if report.confusion
            },
            chosen_by=trainer.job.train.best_by,
            best=may_be_best
            and trainer.scoreboard.record(step, first, trainer.job.train, is_regular=step % self._every == 0),
        )
        self._guard.publish(event)
        return event

    def _check_names(self, validation: ValidationSet) -> None:
        """Now, and not after training. An evaluation of no rows names every score."""
        job, known = self._trainer.job, evaluate(self._trainer, replace(validation, size=0)).values
        choice = f"this model's scores are: {', '.join(own for own in known if own not in COUNTS)}."
        if job.train.best_by not in (*known, "auc"):
            raise InputError(f"train.best_by is {job.train.best_by}, and {choice}")
        for gate in job.accept.scores:
            if as_stored(set_and_score(gate)[1], known) not in known:
                raise InputError(f"accept names the score {gate}, and {choice}")

    def _account_for_left_out_rows(self, step: int, name: str, report: Report) -> bool:
        new = self._guard.unreported(name, report.left_out_keys)
        if not new:
            return True
        # One broken row of a table looks just like a few bad rows of data.
        if not self._guard.state_is_sound():
            return False
        places = [self._trainer.data.validation[name].rows.place(key) for key in new]
        lines = [
            f"step {step}: the model gives NaN or infinity for {counted(len(new), 'row')} of the set {name}:",
            *list_rows([f"{file}, line {line}" for file, line in places]),
            "Such rows are left out of the metrics, and counted there as left_out_rows.",
        ]
        rows = [Row(file=file, line=line) for file, line in places]
        self._guard.report_left_out(
            name,
            new,
            Incident(
                step=step,
                tensor="predictions",
                cause="data",
                action="quarantine",
                rows=rows,
                message="\n".join(lines),
            ),
        )
        return True
