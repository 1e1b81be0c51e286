"""A feature in the job file."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator

from evenkeel.jobs.spec.paths import DataPath
from evenkeel.jobs.spec.shorthands import Names, ShorthandSection
from evenkeel.monitor.common.settings import Section

FeatureKind = Literal["id", "ids", "number", "numbers", "text"]
Tokens = Literal["words", "characters", "trigrams"]

MAX_LIST_WIDTH = 10_000
MAX_BUCKETS = 1000
TEXT_VOCABULARY_SIZE = 30_000
MAX_UNSEEN_RUNS = 2**16 - 1
# In column patterns, `seen_*` matches by name, and `x1..x9` is a range of the header.
WILDCARD, RANGE = "*", ".."

_WITH_A_TABLE: tuple[FeatureKind, ...] = ("id", "ids", "text")
_TABLE_OPTIONS = (
    "dim",
    "hash_buckets",
    "min_count",
    "vocabulary_size",
    "evict_after_runs",
    "pretrained",
    "tokens",
    "lowercase",
)

_OPTIONS: dict[str, tuple[FeatureKind, ...]] = {
    "separator": ("ids", "numbers"),
    "table": _WITH_A_TABLE,
    "columns": ("ids", "numbers"),
    "hash_buckets": _WITH_A_TABLE,
    "min_count": _WITH_A_TABLE,
    "vocabulary_size": _WITH_A_TABLE,
    "evict_after_runs": ("id", "ids"),
    "unknown_rate": ("id", "ids"),
    "pretrained": _WITH_A_TABLE,
    "buckets": ("number",),
    "max_length": ("ids", "text"),
    "pooling": ("ids", "text"),
    "encoder": ("ids", "text"),
    "tokens": ("text",),
    "lowercase": ("text",),
    "history": ("ids",),
    "weights": ("ids",),
    "normalize": ("number", "numbers"),
    "serving_value": ("id", "number"),
    "mask": ("ids", "text"),
}


class History(Section):
    of: str
    """The feature or column whose ids the history lists, such as the item."""
    by: str
    """The feature or column that the history is grouped by, such as the user."""
    time: str
    """A column of numbers or ISO dates. A row's history holds only rows with earlier times."""
    rows: Literal["positive", "all"] = "positive"
    """Whether the history lists only rows with a positive label, or all rows."""


class FeatureSpec(ShorthandSection):
    kind: FeatureKind
    """The feature's type: a categorical id, a list of ids (multi-hot), a number, a fixed-length vector, or text."""
    column: str | None = None
    """The column to read. The default is the feature's name."""
    columns: Names | None = Field(None, min_length=1, max_length=MAX_LIST_WIDTH)
    """Columns to gather into one list: names, patterns such as `seen_*`, or ranges such as `x1..x9`."""
    exclude: Names | None = None
    """Columns to remove from this feature's pattern or range, as names, patterns or ranges."""
    missing: Names | None = None
    """Values that mean missing or padding, such as -1, in addition to the source's `missing`."""
    separator: str | None = Field(None, min_length=1)
    """The separator between the items of a list in a text cell. The default is any of space, `|`, `,` and `;`."""
    weights: str | None = Field(None, min_length=1)
    """A column with a weight for each id of the list, for weighted pooling. A map column has its own weights."""
    table: str | None = None
    """Another feature, whose vocabulary and embedding table this feature shares (shared embeddings)."""
    dim: int | None = Field(None, ge=1, le=4096)
    """The embedding dimension. The default is that of the shared `table`, or else the model's `embedding_dim`."""
    hash_buckets: int | None = Field(None, ge=1, le=2_000_000_000)
    """The number of buckets for feature hashing (the hashing trick), which replaces the vocabulary."""
    min_count: int = Field(1, ge=1)
    """The minimum frequency of an id in the training rows. Rarer ids become the unknown (out-of-vocabulary) id."""
    vocabulary_size: int | None = Field(None, ge=1, le=2_000_000_000)
    """The maximum vocabulary size. The most frequent ids are kept. The default is no limit, or 30,000 for text."""
    evict_after_runs: int | None = Field(None, ge=1, le=MAX_UNSEEN_RUNS)
    """A warm start evicts ids unseen in this many runs, itself included, and reuses their embedding rows."""
    unknown_rate: float = Field(0.0, ge=0, lt=1)
    """Id dropout for cold start: the fraction of ids that training replaces by the unknown id, to train its row."""
    pretrained: DataPath | None = None
    """A file of pretrained embeddings to start from: GloVe, word2vec or fastText text, or Parquet."""
    tokens: Tokens = "words"
    """The unit of tokenization. `trigrams` are the letter trigrams of `#word#` (word hashing)."""
    lowercase: bool = True
    """Whether the text is lowercased."""
    history: History | None = None
    """Builds the list as a user history (behaviour sequence), from the same user's earlier training rows."""
    buckets: int | list[float] | None = None
    """Bucketizes a number into an id. Give the number of quantile buckets, or their increasing boundaries."""
    max_length: int = Field(100, ge=1, le=MAX_LIST_WIDTH)
    """The maximum sequence length. A longer list keeps its last items, and a longer text its first tokens."""
    pooling: Literal["mean", "sum", "none"] = "mean"
    """How a list's embeddings are pooled into one. An empty list gives zeros."""
    encoder: Literal["mean", "lstm"] = "mean"
    """How a list or a text is encoded. `mean` applies `pooling`, and `lstm` takes the order into account."""
    normalize: Literal["standard", "minmax", "log", "none"] = "standard"
    """How numbers are scaled, by statistics of the training rows. `log` is a signed log, then `standard` (z-score)."""
    serving_value: str | None = Field(None, min_length=1)
    """The value that `predict` and the export use for a training-only feature, as for position bias."""
    mask: bool = False
    """Whether a custom model also gets `NAME_mask`, which is false where the list is padded."""

    @field_validator("buckets")
    @classmethod
    def _check_buckets(cls, buckets: int | list[float] | None) -> int | list[float] | None:
        if isinstance(buckets, list) and buckets != sorted(set(buckets)):
            raise ValueError("each boundary must be above the one before it")
        count = len(buckets) + 1 if isinstance(buckets, list) else buckets
        if count is not None and not 2 <= count <= MAX_BUCKETS:
            raise ValueError(f"there must be 2 to {MAX_BUCKETS:,} buckets")
        return buckets

    @model_validator(mode="after")
    def _check_options(self) -> "FeatureSpec":
        for option, kinds in _OPTIONS.items():
            if self.kind not in kinds and self.sets(option):
                raise ValueError(f"`{option}` is for {' and '.join(kinds)} features, and this is {self.kind}")
        if self.dim and not self.has_ids:
            raise ValueError("`dim` is for ids, and for a number with `buckets`")
        if self.buckets and self.normalize != "standard":
            raise ValueError("set either `buckets` or `normalize`")
        for option in ("min_count", "vocabulary_size", "evict_after_runs", "pretrained"):
            if self.hash_buckets and self.sets(option):
                raise ValueError(f"`{option}` needs a vocabulary, and `hash_buckets` keeps none")
        if self.encoder == "lstm" and self.pooling == "sum":
            raise ValueError("set either `encoder` or `pooling`")
        if self.weights and (self.history or self.columns):
            raise ValueError(
                "`weights` is for a list that one column holds, and not for `history` or `columns`"
            )
        if self.weights and (self.encoder == "lstm" or self.pooling == "none"):
            raise ValueError("`weights` needs `pooling: mean` or `sum`; a sequence of ids has no weights")
        if self.kind == "number" and self.serving_value and not _is_finite_number(self.serving_value):
            raise ValueError(f"`serving_value` must be a number here, not {self.serving_value!r}")
        if self.mask and self.pooling != "none":
            raise ValueError("`mask` needs `pooling: none`; a pooled list has no positions")
        if self.history and self.unknown_rate:
            raise ValueError("a history holds no unknown ids, so it needs no `unknown_rate`")
        if self.history and self.columns:
            raise ValueError("set either `history` or `columns`")
        if self.columns and (self.column or self.separator):
            raise ValueError(
                "`columns` takes one item from each column, so it needs no `column` or `separator`"
            )
        return self

    def sets(self, option: str) -> bool:
        """Return whether an option differs from its default. Being present is not enough: stored jobs hold every
        default."""
        return bool(getattr(self, option) != type(self).model_fields[option].default)

    @property
    def max_vocabulary_size(self) -> int | None:
        """The limit on the size of the vocabulary that this feature owns, if any."""
        return self.vocabulary_size or (TEXT_VOCABULARY_SIZE if self.kind == "text" else None)

    @property
    def has_ids(self) -> bool:
        """Whether the model gets ids for this feature, which includes the buckets of a number."""
        return self.kind in _WITH_A_TABLE or self.buckets is not None


Features = Annotated[dict[str, FeatureSpec], Field(min_length=1)]


def _is_finite_number(text: str) -> bool:
    try:
        return abs(float(text)) < 1e38
    except ValueError:
        return False


def is_pattern(name: str) -> bool:
    return WILDCARD in name or RANGE in name


def declares_many(name: str, feature: FeatureSpec) -> bool:
    return is_pattern(name) and not (feature.column or feature.columns)


def has_patterns(name: str, feature: FeatureSpec) -> bool:
    return declares_many(name, feature) or bool(feature.columns or feature.exclude)


def fill_in_defaults(declared: dict[str, FeatureSpec], default_dim: int | None) -> dict[str, FeatureSpec]:
    filled = {}
    for name, feature in declared.items():
        update: dict[str, Any] = {"column": feature.column or name}
        if feature.has_ids:
            table = feature.table or _history_table(feature, declared) or name
            owner = declared.get(table, feature)
            update |= {"table": table, "dim": feature.dim or owner.dim or default_dim}
            if feature.kind == "text":
                for key in ("tokens", "lowercase"):
                    update[key] = getattr(feature if feature.sets(key) else owner, key)
        filled[name] = feature.model_copy(update=update)
    return filled


def find_id_feature(name: str, features: dict[str, FeatureSpec]) -> str | None:
    """Return the id feature of that name, or else the first that reads that column."""
    ids = {key: feature for key, feature in features.items() if feature.kind == "id"}
    return name if name in ids else next((key for key, f in ids.items() if f.column == name), None)


def _history_table(feature: FeatureSpec, declared: dict[str, FeatureSpec]) -> str | None:
    """Return the embedding table that a history shares with its items, unless it sets options of its own table."""
    if not feature.history or any(feature.sets(option) for option in _TABLE_OPTIONS if option != "dim"):
        return None
    items = find_id_feature(feature.history.of, declared)
    return items and (declared[items].table or items)


def check_shared_tables(declared: dict[str, FeatureSpec], inputs: dict[str, FeatureSpec]) -> None:
    owners = [name for name, f in inputs.items() if f.kind in _WITH_A_TABLE and f.table == name]
    for name, feature in declared.items():
        if feature.table and feature.table not in owners:
            choice = ", ".join(owners) or "none"
            raise ValueError(
                f"{name} shares the table of {feature.table!r}, but those with a table are: {choice}"
            )
    for name, feature in inputs.items():
        owner = inputs[feature.table or name]
        for option in _TABLE_OPTIONS:
            if feature.sets(option) and getattr(feature, option) != getattr(owner, option):
                raise ValueError(
                    f"{name} shares the table of {feature.table}, so set `{option}` on {feature.table} alone"
                )
        if feature.unknown_rate and owner.hash_buckets:
            raise ValueError(
                f"{name} is hashed, so a new id never takes the unknown row; remove `unknown_rate` or `hash_buckets`"
            )
        if owner.evict_after_runs and not feature.dim:
            raise ValueError(
                f"`evict_after_runs` needs a `dim` for {name}: the rows of a model's own embedding cannot be reset"
            )
