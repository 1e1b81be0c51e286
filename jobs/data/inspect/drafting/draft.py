"""What `init` has decided about a table, and how sure it is."""

from dataclasses import dataclass, field
from typing import Any

from evenkeel.jobs.data.inspect.drafting.columns import Guess
from evenkeel.jobs.data.inspect.drafting.evidence import Baseline
from evenkeel.jobs.data.inspect.drafting.label import Label
from evenkeel.jobs.data.inspect.drafting.pairs import Pair
from evenkeel.jobs.data.inspect.drafting.sample import TableSample

ENOUGH_ROWS = 200
"""With fewer rows, a baseline may learn nothing even from good features."""
LITTLE_OVERLAP = 0.1
"""Below this recall of token overlap, a matcher must learn which tokens go together."""


@dataclass
class Draft:
    table: TableSample
    source: dict[str, Any]
    """The source's options other than its files."""
    columns: dict[str, Guess]
    """Every column but the label's."""
    label: Label | None = None
    file_classes: list[str] = field(default_factory=list)
    """The class of each file, if the files are the label."""
    pair: Pair | None = None
    """The two sides of a `dssm`. Without them the model is a classifier."""
    ranks_items: bool = False
    baseline: Baseline | None = None
    guesses: list[str] = field(default_factory=list)
    """What was decided by position or by values alone, in sentences."""
    doubts: list[str] = field(default_factory=list)
    """The reasons to doubt the draft, in sentences."""

    @property
    def used(self) -> list[str]:
        return [name for name, guess in self.columns.items() if guess.options]

    def drop_column(self, name: str, reason: str) -> None:
        self.columns[name] = Guess({}, reason)
