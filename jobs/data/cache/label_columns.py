"""Which columns hold a job's labels."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from evenkeel.jobs.data.cache.column import Column
from evenkeel.jobs.data.cache.profiling import LabelRule
from evenkeel.jobs.data.readers.chunk import has_column
from evenkeel.jobs.spec.job import Job
from evenkeel.jobs.spec.tasks import TaskSpec
from evenkeel.monitor.common.errors import InputError


@dataclass(frozen=True)
class LabelColumns:
    main: LabelRule | None = None
    """The label by which rows are balanced, sampled and put in histories: `data.label`, or the first binary task's."""
    tasks: Mapping[str, LabelRule] = field(default_factory=dict)

    @property
    def columns(self) -> list[Column]:
        return [rule.column for rule in (self.main, *self.tasks.values()) if rule]

    @property
    def binary_tasks(self) -> list[LabelRule]:
        return [rule for rule in self.tasks.values() if rule.column.kind == "label"]

    def profiled(self, read: list[Column]) -> LabelRule | None:
        """Return what the profile of a file with these columns takes for labels."""
        main = self.main if self.main and self.main.column in read else None
        if not self.tasks:
            return main
        rules = [rule for rule in (main, *self.binary_tasks) if rule and rule.column in read]
        if not rules:
            return None
        # A column has one profile, so the first label that is made of it counts.
        by_name: dict[str, LabelRule] = {}
        for rule in rules:
            by_name.setdefault(rule.column.name, rule)
        first, *others = by_name.values()
        return LabelRule(first.column, first.at_least, tuple(others))


def find_label_columns(job: Job, features: Mapping[str, Column]) -> LabelColumns:
    """Return the columns of the labels. Raise `InputError` if a feature reads one, since it would give it away."""
    label, kind = job.data.label, job.model.labels()
    if kind == "none":
        return LabelColumns()
    tasks = {name: _task_rule(task) for name, task in job.model.task_specs().items()}
    for name, column in features.items():
        for task, rule in tasks.items():
            if has_column(column.sources, rule.column.name):
                raise InputError(
                    f"The feature {name} reads {rule.column.name}, the label of the task {task}. Remove the feature."
                )
    if kind == "tasks":
        return LabelColumns(next(iter(LabelColumns(None, tasks).binary_tasks), None), tasks)
    if any(source.reads_labels for source in job.data.train):
        for name, column in features.items():
            if has_column(column.sources, label.column):
                raise InputError(
                    f"The feature {name} reads the label's column, {label.column}. Remove the feature."
                )
    if kind == "classes" and label.at_least is None and label.positive is None:
        main = Column(label.column, "id", strip_zeros=job.data.leading_zeros == "ignore", keeps_none=True)
    else:
        main = Column(label.column, "label", positive=label.positive or "")
    return LabelColumns(LabelRule(main, label.at_least), tasks)


def _task_rule(task: TaskSpec) -> LabelRule:
    label, missing = task.label, tuple(task.missing or ())
    if not task.is_binary:
        return LabelRule(Column(label.column, "number", missing=missing))
    return LabelRule(
        Column(label.column, "label", missing=missing, positive=label.positive or ""), label.at_least
    )
