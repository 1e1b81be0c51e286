"""`--inject KIND@STEP[:RANK]`: faults on request, to rehearse recovery."""

import re
from dataclasses import dataclass

from evenkeel.jobs.spec.validation_errors import closest_match
from evenkeel.monitor.common.errors import InputError

KINDS: tuple[str, ...] = ("nan-prediction", "nan-gradient", "inf-gradient", "nan-weight", "drift", "lr-surge")
KINDS += ("crash", "hang", "slow", "wrong-rank", "nan-embedding", "embedding-drift")


@dataclass(frozen=True)
class Injection:
    kind: str
    step: int
    rank: int = 0

    def __str__(self) -> str:
        return f"{self.kind}@{self.step}:{self.rank}"

    @classmethod
    def parse(cls, text: str) -> "Injection":
        found = re.fullmatch(r"([\w-]+)@([0-9]{1,12})(?::([0-9]{1,6}))?", text.strip())
        if not found:
            raise InputError(f"--inject {text}: write it as KIND@STEP[:RANK], such as nan-prediction@120:1.")
        if found[1] not in KINDS:
            meant = closest_match(found[1], KINDS)
            hint = f"Did you mean {meant}?" if meant else f"The kinds are {', '.join(KINDS)}."
            raise InputError(f"--inject {text}: there is no kind {found[1]}. {hint}")
        return cls(found[1], int(found[2]), int(found[3] or 0))

    def check_fits(self, ranks: int, last_step: int) -> None:
        if self.rank >= ranks:
            raise InputError(f"--inject {self}: the ranks are 0 to {ranks - 1}.")
        if not 1 <= self.step <= last_step:
            raise InputError(f"--inject {self}: the steps are 1 to {last_step}.")
