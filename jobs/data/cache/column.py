"""The description of a column, by which the cache parses and stores it."""

import json
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Literal

from evenkeel.jobs.data.text.tokenizer import Tokenizer
from evenkeel.jobs.spec.features import FeatureKind, Tokens


@dataclass(frozen=True, order=True)
class Column:
    """A column of a file, and how its cells are parsed. Its field names are stored in runs and in cache keys."""

    name: str
    kind: FeatureKind | Literal["label", "time", "verbatim", "weights"]
    separator: str = ""
    missing: tuple[str, ...] = ()
    gathered: tuple[str, ...] = ()
    """If set, this is a list with one item from each of these columns of the file."""
    positive: str = ""
    """The name of the positive class, if labels are names."""
    strip_zeros: bool = False
    keeps_none: bool = False
    """Whether `none` is a name, as it may be for a class, and not a missing value."""
    tokens: Tokens | Literal[""] = ""
    """If set, the cell is a text, and its tokens are the ids of the list."""
    lowercase: bool = False
    window: int = 0
    """If set, whole files are split into rows of this many tokens."""
    weights: str = ""
    """The column of the file with a weight for each id of the list. A map needs none."""

    @cached_property
    def key(self) -> str:
        """The column's name in the cache. It omits defaults, so that a new field leaves stored keys as they are."""
        values = {own.name: getattr(self, own.name) for own in fields(self)}
        return json.dumps({name: value for name, value in values.items() if value})

    @property
    def tokenizer(self) -> Tokenizer:
        assert self.tokens
        return Tokenizer(self.tokens, self.lowercase, keeps_lines=bool(self.window))

    @property
    def sources(self) -> tuple[str, ...]:
        return self.gathered or ((self.name, self.weights) if self.weights else (self.name,))

    @cached_property
    def item_weights(self) -> "Column":
        """The column of the cache that has the weight of each id. A part has it only if its ids came with weights."""
        return replace(self, kind="weights")
