"""A folder of checkpoints, by step. Only rank 0 touches it."""

import os
import re
import shutil
from pathlib import Path

from evenkeel.monitor.common.storage import commit

_GOOD_MARK = "good"


class CheckpointDirectory:
    """A checkpoint that is pruned while later increments need its rows stays as a base, under another name."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def path(self, step: int) -> Path:
        return self._folder / f"step-{step:08d}"

    def partial_path(self, step: int) -> Path:
        return self._folder / f".partial-{step:08d}"

    def base_path(self, step: int) -> Path:
        return self._folder / f"base-{step:08d}"

    def find(self, step: int) -> Path:
        """Return the folder of a step, whether that is a checkpoint or a base."""
        return self.base_path(step) if self.base_path(step).exists() else self.path(step)

    def steps(self) -> list[int]:
        return self._numbered("step")

    def bases(self) -> list[int]:
        return self._numbered("base")

    def steps_and_bases(self) -> list[int]:
        return sorted({*self.steps(), *self.bases()})

    def is_good(self, step: int) -> bool:
        return step == 0 or (self.find(step) / _GOOD_MARK).exists()

    def mark_good(self, step: int) -> None:
        (self.find(step) / _GOOD_MARK).touch()

    def make_base(self, step: int) -> None:
        self.find(step).rename(self.base_path(step))

    def make_checkpoint(self, step: int) -> None:
        self.find(step).rename(self.path(step))

    def publish(self, step: int) -> None:
        """Turn the partial folder into the checkpoint."""
        commit(self.partial_path(step), self.path(step), durable=True)

    def link_partial(self, step: int, source: Path) -> None:
        shutil.copytree(source, self.partial_path(step), copy_function=link_or_copy)

    def remove(self, step: int) -> None:
        # Renamed first, so that a kill never leaves half a checkpoint under a real name.
        if self.find(step).exists():
            shutil.rmtree(self.find(step).rename(self._folder / f".retired-{step:08d}"))

    def remove_after(self, step: int) -> None:
        for later in reversed(self.steps_and_bases()):
            if later > step:
                self.remove(later)

    def mark_damaged(self, step: int) -> None:
        """Keep a damaged checkpoint for its owner to look at, under a name that nothing reads."""
        aside = self._folder / f"damaged-{step:08d}"
        shutil.rmtree(aside, ignore_errors=True)
        self.find(step).rename(aside)

    def remove_partial(self) -> None:
        """Remove what an interrupted save or removal left."""
        for pattern in (".partial-*", ".retired-*"):
            for path in self._folder.glob(pattern):
                shutil.rmtree(path, ignore_errors=True)

    def _numbered(self, prefix: str) -> list[int]:
        names = (re.fullmatch(rf"{prefix}-(\d+)", path.name) for path in self._folder.glob(f"{prefix}-*"))
        return sorted(int(name[1]) for name in names if name)


def checkpoints_to_keep(steps: list[int], good: set[int], keep: int) -> set[int]:
    """Return the steps that pruning keeps: the newest, the last good one, and the next one to become good.

    Without that last one, frequent saves would remove each checkpoint before its probation ends.
    """
    last_good = max(good, default=-1)
    on_probation = [step for step in steps if step > last_good]
    return {*steps[-keep:], *on_probation[:1], last_good} - {-1}


def bests_to_keep(bests: list[int], checkpoints: set[int]) -> set[int]:
    """Return the best model so far, and the one that was best at each checkpoint, in case of a rollback to it."""
    moments = [*checkpoints, *bests[-1:]]
    return {max((best for best in bests if best <= moment), default=-1) for moment in moments} - {-1}


def link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
