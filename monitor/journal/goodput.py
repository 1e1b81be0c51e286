"""Goodput: the share of a run's time that went into steps that were not rolled back."""

from evenkeel.monitor.journal.events import Record

_MAX_MARKS = 128


class Goodput(Record):
    up_seconds: float = 0.0
    up_until: float | None = None
    # (step, seconds of training that led to it). Older marks thin out, since rollbacks are mostly short.
    marks: list[tuple[int, float]] = [(0, 0.0)]

    def record_time(self, time: float, *, is_launch: bool) -> None:
        if is_launch or self.up_until is None:
            self.up_until = time
        elif time > self.up_until:
            self.up_seconds += time - self.up_until
            self.up_until = time

    def advance(self, step: int, seconds: float) -> None:
        marks, older = self.marks, _MAX_MARKS // 2
        if len(marks) >= _MAX_MARKS:
            marks = marks[:older:2] + marks[older:]
        self.marks = [*marks, (step, marks[-1][1] + seconds)]

    def roll_back_to(self, step: int) -> None:
        kept = [mark for mark in self.marks if mark[0] <= step]
        if len(kept) < len(self.marks) and kept[-1][0] < step:
            (before, spent), (after, spent_after) = kept[-1], self.marks[len(kept)]
            kept.append((step, spent + (spent_after - spent) * (step - before) / (after - before)))
        self.marks = kept

    def keep_all_steps(self) -> None:
        """Count steps from 0 again, for a script's next guard. No rollback reaches the steps so far."""
        self.marks = [(0, self.marks[-1][1])]

    def ratio(self, now: float | None = None) -> float | None:
        """Pass `now` for a run that is still up, so that a stall lowers the ratio."""
        since = max(0.0, now - self.up_until) if now is not None and self.up_until is not None else 0.0
        total = self.up_seconds + since
        return min(1.0, self.marks[-1][1] / total) if total else None
