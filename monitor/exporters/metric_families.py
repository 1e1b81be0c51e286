"""Every metric of a run, computed from its state at the time of a scrape."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, get_args

from prometheus_client.metrics_core import Metric

from evenkeel.monitor.common.errors import EXIT_STATUS
from evenkeel.monitor.common.metric_names import main_auc
from evenkeel.monitor.common.settings import MonitorSettings
from evenkeel.monitor.exporters.liveness import LivenessSnapshot
from evenkeel.monitor.journal.events import Action, Cause, FindingKind
from evenkeel.monitor.journal.run_state import RunState
from evenkeel.monitor.journal.status import STATUS_NAMES

LAST_SUCCESS = "evenkeel_last_success_timestamp_seconds"

Series = Iterable[tuple[dict[str, str], float | None]]


@dataclass(frozen=True)
class RunCollector:
    """A prometheus-client collector for one scrape. Gauges are finite or absent, and counters start at 0."""

    state: RunState
    liveness: LivenessSnapshot
    settings: MonitorSettings
    now: float

    def collect(self) -> Iterator[Metric]:
        groups = (
            self._run,
            self._data,
            self._progress,
            self._evaluation,
            self._ranks,
            self._faults,
            self._checkpoints,
        )
        for group in groups:
            yield from (family for family in group() if family.samples)

    def _run(self) -> Iterator[Metric]:
        state = self.state
        yield self._gauge("info", "Always 1. Names the engine.", [({"engine": state.engine}, 1)])
        yield self._gauge(
            "state",
            "1 for the state that the run is in, 0 for the others.",
            (({"state": name}, name == state.state) for name in ("running", *EXIT_STATUS)),
        )
        status = state.status.name
        yield self._gauge(
            "status",
            "1 for the status that the page shows, 0 for the others. It refines the state running.",
            (({"state": name}, name == status) for name in STATUS_NAMES),
        )
        yield self._gauge("ranks", "How many ranks the run has.", state.ranks)
        yield self._gauge("start_timestamp_seconds", "When the run was last launched.", state.launched_at)
        yield self._gauge("updated_timestamp_seconds", "When these metrics were computed.", self.now)
        yield self._gauge("last_success_timestamp_seconds", "When the run finished.", state.succeeded_at)

    def _data(self) -> Iterator[Metric]:
        if (check := self.state.data_check) is None:
            return
        counts = Counter((finding.kind, finding.waived) for finding in check.findings)
        yield self._gauge(
            "data_findings",
            "Findings about the data that are not waived, by kind.",
            (({"kind": kind}, counts[kind, False]) for kind in get_args(FindingKind)),
        )
        yield self._gauge(
            "waived_data_findings",
            "Findings about the data that the job waives, by kind.",
            (({"kind": kind}, counts[kind, True]) for kind in get_args(FindingKind)),
        )
        yield self._gauge(
            "feature_missing_ratio",
            "The share of the training rows in which a feature is missing.",
            (({"feature": name}, stats.missing_ratio) for name, stats in check.features.items()),
        )
        yield self._gauge(
            "feature_unknown_ratio",
            "The share of a feature's distinct ids that its reference data lacks.",
            (({"feature": name}, stats.unknown_ratio) for name, stats in check.features.items()),
        )
        yield self._gauge(
            "feature_drift",
            "The distance, from 0 to 1, of a feature's distribution from its reference.",
            (({"feature": name}, stats.drift) for name, stats in check.features.items()),
        )

    def _progress(self) -> Iterator[Metric]:
        state, window, age = self.state, self.state.window, self.liveness.progress_age
        yield self._gauge("step", "Updates that the weights hold. A rollback lowers it.", state.step)
        yield self._gauge("last_step", "The step at which training is to end.", state.last_step)
        yield self._gauge("learning_rate", "The learning rate, after any cuts.", state.learning_rate)
        yield self._gauge(
            "update_ratio",
            "For each layer and table, the norm of its latest measured update over the norm of its weights.",
            (({"layer": layer}, ratio) for layer, ratio in state.update_ratios.items()),
        )
        yield self._gauge(
            "task_loss",
            "Each task's mean loss over the latest window, before its weight.",
            (({"task": task}, loss) for task, loss in (window.task_losses if window else {}).items()),
        )
        yield self._counter("examples", "Rows trained on, replayed ones included.", state.examples)
        yield self._gauge(
            "examples_per_second",
            "Throughput over the latest window of steps.",
            window.examples / window.seconds if window and window.seconds else None,
        )
        yield self._gauge(
            "goodput_ratio",
            "The share of the run's time that went into steps that were not rolled back.",
            state.goodput.ratio(self.now if state.state == "running" else None),
        )
        yield self._gauge(
            "time_left_seconds", "Time to the last step, while steps finish.", state.seconds_left
        )
        yield self._gauge(
            "last_progress_timestamp_seconds",
            "When the ranks last completed a step or a collective.",
            None if age is None else self.now - age,
        )
        yield self._gauge(
            "hang_limit_seconds",
            "A rank that makes no progress for this long hangs.",
            self.settings.recovery.hang_seconds,
        )

    def _evaluation(self) -> Iterator[Metric]:
        state = self.state
        sets = state.evaluation.metrics if state.evaluation else {}
        aucs = {"train": state.training_auc} | {
            name: values.get(main_auc(values)) for name, values in sets.items()
        }
        yield self._gauge(
            "auc",
            "The latest AUC of each set, over all ranks.",
            (({"set": name}, auc) for name, auc in aucs.items()),
        )
        yield self._gauge(
            "evaluation",
            "Every metric of the latest evaluation.",
            (({"set": name, "metric": key}, value) for name in sets for key, value in sets[name].items()),
        )
        yield self._gauge(
            "gate_failed",
            "1 for each gate of the job's accept section that the run failed, 0 for each that it passed.",
            (({"gate": gate.name}, not gate.passed) for gate in (state.ending.gates if state.ending else ())),
        )
        thresholds = state.window.thresholds if state.window else {}
        yield self._gauge(
            "detector_threshold",
            "The value at which a detector fires.",
            (({"detector": name}, value) for name, value in thresholds.items()),
        )

    def _ranks(self) -> Iterator[Metric]:
        state, window, alive = self.state, self.state.window, self.liveness.alive
        is_running = state.state == "running"
        yield self._gauge(
            "rank_up",
            "1 while a rank is alive.",
            (
                ({"rank": str(rank), "host": host}, is_running and rank in alive)
                for rank, host in enumerate(state.hosts[: state.ranks])
            ),
        )
        yield self._gauge(
            "rank_heartbeat_age_seconds",
            "Time since a rank's last heartbeat or step.",
            (({"rank": str(rank)}, age) for rank, age in self.liveness.heartbeat_ages.items() if is_running),
        )
        exchanged = state.exchanged_bytes + [0] * (state.ranks - len(state.exchanged_bytes))
        yield self._counter(
            "rank_exchanged_bytes",
            "The bytes that a rank has sent to other ranks, plus those that it has received.",
            (({"rank": str(rank)}, total) for rank, total in enumerate(exchanged)),
        )
        yield self._gauge(
            "rank_table_bytes",
            "The memory of a rank's rows of the embedding tables, with their optimizer slots.",
            (({"rank": str(rank)}, size) for rank, size in enumerate(state.table_bytes)),
        )
        if window is None:
            return

        def by_rank(values: Iterable[float | None], **labels: str) -> Series:
            # A dead rank's last numbers would be mistaken for current ones.
            return [
                ({"rank": str(rank), **labels}, value) for rank, value in enumerate(values) if rank in alive
            ]

        yield self._gauge("rank_loss", "Mean loss over the latest window.", by_rank(window.loss_mean))
        yield self._gauge(
            "rank_gradient_norm",
            "Mean gradient norm over the latest window.",
            by_rank(window.gradient_norm_mean),
        )
        yield self._gauge("rank_memory_bytes", "A rank's resident memory.", by_rank(window.memory_bytes))
        yield self._gauge(
            "straggler_slowdown_ratio",
            "For each straggler, its data and compute time over the median of the other ranks.",
            (({"rank": str(slow.rank)}, slow.slowdown) for slow in state.stragglers if slow.rank in alive),
        )
        steps = window.last - window.first + 1
        parts = {"data": window.data_seconds, "compute": window.compute_seconds, "wait": window.wait_seconds}
        yield self._gauge(
            "rank_step_seconds",
            "The time of a mean step, split into data, compute and waiting for other ranks.",
            (
                series
                for part, totals in parts.items()
                for series in by_rank((total / steps for total in totals), part=part)
            ),
        )

    def _faults(self) -> Iterator[Metric]:
        state, incidents = self.state, self.state.incidents
        kinds = Counter((incident.cause, incident.action) for incident in incidents)
        yield self._counter(
            "incidents",
            "Faults and notices, by cause and action.",
            (
                ({"cause": cause, "action": action}, kinds[cause, action])
                for cause in get_args(Cause)
                for action in get_args(Action)
            ),
        )
        latest = {(incident.cause, incident.action): incident.time for incident in incidents}
        yield self._gauge(
            "last_incident_timestamp_seconds",
            "When the latest incident of a kind happened.",
            (({"cause": cause, "action": action}, time) for (cause, action), time in latest.items()),
        )
        yield self._gauge(
            "open_incidents",
            "Incidents, other than notices, that no healthy step has got past yet.",
            sum(incident.action != "notice" for incident in state.open_incidents),
        )
        nonfinite = Counter(rank for incident in incidents for rank in incident.nonfinite_ranks)
        yield self._counter(
            "nonfinite",
            "Incidents in which a rank produced NaN or infinity.",
            (({"rank": str(rank)}, nonfinite[rank]) for rank in sorted({*range(state.ranks), *nonfinite})),
        )
        yield self._counter("rollbacks", "Returns to a good checkpoint.", state.count("rollback"))
        yield self._counter("restarts", "Restarts of the ranks.", state.count("restart"))
        yield self._counter(
            "discarded_steps", "Steps undone by rollbacks, restarts and rewinds.", state.discarded_steps
        )
        yield self._gauge(
            "left_out_rows",
            "Rows that are quarantined or skipped now, less those that were released or rewound.",
            [({"kind": "quarantined"}, state.quarantined_rows), ({"kind": "skipped"}, state.skipped_rows)],
        )
        yield self._counter(
            "quarantined_rows",
            "Rows that were quarantined, including any that were released later.",
            sum(one.quarantined_rows for one in incidents),
        )
        yield self._counter(
            "released_rows",
            "Rows released from quarantine because the weights were at fault.",
            sum(one.released_rows for one in incidents),
        )
        yield self._counter(
            "skipped_rows",
            "Rows in skipped steps and in excluded ranges.",
            sum(one.skipped_rows for one in incidents),
        )

    def _checkpoints(self) -> Iterator[Metric]:
        state, save, every = self.state, self.state.last_save, self.settings.checkpoint
        yield self._gauge(
            "last_good_checkpoint_step", "The step that a rollback would go to.", state.last_good_step
        )
        yield self._counter("checkpoint_failures", "Saves that did not reach the disk.", state.failed_saves)
        yield self._gauge(
            "checkpoint_failing",
            "1 if the latest save did not reach the disk.",
            state.save_failure is not None,
        )
        by_steps = (every.every_steps or 0) * (state.seconds_per_step or 0)
        yield self._gauge(
            "checkpoint_interval_seconds",
            "The time expected between two saves.",
            min((seconds for seconds in (every.seconds, by_steps) if seconds), default=None),
        )
        if save is None:
            return
        yield self._gauge("last_checkpoint_step", "The step of the latest save.", save.step)
        yield self._gauge("last_checkpoint_timestamp_seconds", "When the latest save ended.", save.time)
        yield self._gauge(
            "checkpoint_age_seconds", "Time since the latest save.", max(0, self.now - save.time)
        )
        yield self._gauge("checkpoint_duration_seconds", "How long the latest save took.", save.seconds)
        yield self._gauge(
            "checkpoint_pause_seconds", "How long the latest save paused training.", save.pause_seconds
        )

    def _gauge(self, name: str, help_text: str, series: Series | float | None) -> Metric:
        return self._family("gauge", name, help_text, series)

    def _counter(self, name: str, help_text: str, series: Series | float) -> Metric:
        return self._family("counter", name, help_text, series)

    def _family(
        self, kind: Literal["gauge", "counter"], name: str, help_text: str, series: Series | float | None
    ) -> Metric:
        family = Metric(f"evenkeel_{name}", help_text, kind)
        sample = family.name + ("_total" if kind == "counter" else "")
        constant = {"run": self.state.name, **self.settings.metrics.labels}
        for labels, value in series if isinstance(series, Iterable) else [({}, series)]:
            if value is not None and math.isfinite(value):
                family.add_sample(sample, constant | labels, float(value))
        return family
