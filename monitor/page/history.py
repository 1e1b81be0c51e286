"""What the page draws: the events of a run, rolled up so that their size does not follow its length."""

from itertools import pairwise

from pydantic import Field

from evenkeel.monitor.common.metric_names import headline
from evenkeel.monitor.journal import events
from evenkeel.monitor.journal.events import Event, Record
from evenkeel.monitor.journal.run_state import RunState
from evenkeel.monitor.page.buckets import Bucket
from evenkeel.monitor.page.series import Series

MOST_CHECKPOINTS = 120
_RECENT_CHECKPOINTS = 20
_MOST_SPANS = 100
_MOST_REMARKS = 30


class CheckpointMark(Record):
    """A checkpoint's latest news. `retired`: the run went back to an earlier step."""

    step: int
    status: str
    seconds: float = 0.0
    message: str = ""


class History(Record):
    state: RunState = Field(default_factory=RunState)
    loss: Series = Field(default_factory=Series)
    gradient_norm: Series = Field(default_factory=Series)
    learning_rate: Series = Field(default_factory=Series)
    throughput: Series = Field(default_factory=Series)
    training_auc: Series = Field(default_factory=Series)
    # The charted score is the AUC for a binary label, and else the model's first.
    score_name: str = "auc"
    auc_by_set: dict[str, Series] = {}
    checkpoints: list[CheckpointMark] = []
    # From the step restored to the step at which the run turned back.
    discarded_spans: list[tuple[int, int]] = []
    discarded_steps: int = 0
    remarks: list[events.Notice | events.Crashed] = []
    last_event_at: float | None = None

    def apply(self, event: Event) -> None:
        self.last_event_at = event.time
        match event:
            case events.Training():
                self._go_back_to(event.step, self.state.step)
            case events.Incident() if event.restored_step is not None:
                self._go_back_to(event.restored_step, max(self.state.step, event.step))
            case events.Steps():
                self._add_window(event)
            case events.TrainingAuc():
                _add_number(self.training_auc, event.step, event.step, event.auc)
            case events.Evaluated():
                self.score_name = headline(next(iter(event.metrics.values()), {}))
                for name, scores in event.metrics.items():
                    trail = self.auc_by_set.setdefault(name, Series())
                    _add_number(trail, event.step, event.step, scores.get(self.score_name))
            case events.Checkpoint():
                self._mark(event)
            case events.Notice() | events.Crashed():
                self.remarks = [*self.remarks, event][-_MOST_REMARKS:]
        self.state.apply(event)

    def _add_window(self, window: events.Steps) -> None:
        first, last, steps = window.first, window.last, window.last - window.first + 1
        self.loss.add(Bucket.of(first, last, window.loss_min, window.loss_mean, window.loss_max, steps))
        norm = window.gradient_norm_mean
        self.gradient_norm.add(Bucket.of(first, last, norm, norm, window.gradient_norm_max, steps))
        _add_number(self.learning_rate, first, last, window.learning_rate, steps)
        if window.seconds > 0:
            # Weighted by time, a pooled mean is still examples over seconds.
            _add_number(self.throughput, first, last, window.examples / window.seconds, window.seconds)

    def _go_back_to(self, step: int, turned_at: int) -> None:
        trails = self.loss, self.gradient_norm, self.learning_rate, self.throughput, self.training_auc
        for trail in (*trails, *self.auc_by_set.values()):
            trail.go_back_to(step)
        for mark in self.checkpoints:
            if mark.step > step and mark.status in ("saved", "good"):
                mark.status = "retired"
        self.discarded_steps += max(self.state.step - step, 0)
        if turned_at > step:
            self.discarded_spans = _joined([*self.discarded_spans, (step, turned_at)])

    def _mark(self, event: events.Checkpoint) -> None:
        mark = next((mark for mark in self.checkpoints if mark.step == event.step), None)
        if mark is None:
            mark = CheckpointMark(step=event.step, status=event.status)
            self.checkpoints = sorted([*self.checkpoints, mark], key=lambda mark: mark.step)
        mark.status, mark.message, mark.seconds = event.status, event.message, event.seconds or mark.seconds
        if len(self.checkpoints) > MOST_CHECKPOINTS:
            self._drop_a_crowded_mark()

    def _drop_a_crowded_mark(self) -> None:
        marks = self.checkpoints

        def worth(at: int) -> tuple[bool, int]:
            return marks[at].status in ("failed", "damaged"), marks[at + 1].step - marks[at - 1].step

        del marks[min(range(1, len(marks) - _RECENT_CHECKPOINTS), key=worth)]


def _add_number(trail: Series, first: int, last: int, number: float | None, weight: float = 1) -> None:
    if number is not None:
        trail.add(Bucket.of(first, last, [number], [number], [number], weight))


def _joined(spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Spans that overlap become one. If there are still too many, so do the two closest."""
    apart: list[tuple[int, int]] = []
    for start, end in sorted(spans):
        if apart and start < apart[-1][1]:
            apart[-1] = apart[-1][0], max(end, apart[-1][1])
        else:
            apart.append((start, end))
    if len(apart) > _MOST_SPANS:
        gaps = [later[0] - earlier[1] for earlier, later in pairwise(apart)]
        at = gaps.index(min(gaps))
        apart[at : at + 2] = [(apart[at][0], apart[at + 1][1])]
    return apart
