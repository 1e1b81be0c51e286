"""A feature in the job file."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator

from evenkeel.jobs.spec.data import Names
from evenkeel.monitor.settings import Section

FeatureKind = Literal["id", "ids", "number", "numbers"]

MAX_LIST_WIDTH = 10_000
MAX_BUCKETS = 1000

_OPTIONS: dict[str, tuple[FeatureKind, ...]] = {
    "separator": ("ids", "numbers"),
    "table": ("id", "ids"),
    "columns": ("ids", "numbers"),
    "hash_buckets": ("id", "ids"),
    "min_count": ("id", "ids"),
    "buckets": ("number",),
    "max_length": ("ids",),
    "pooling": ("ids",),
    "normalize": ("number", "numbers"),
}


class FeatureSpec(Section):
    kind: FeatureKind
    """One id, a list of ids, one number, or a list of numbers of a fixed length."""
    column: str | None = None
    """The column that holds it, if that is not the feature's name."""
    columns: Names | None = Field(None, min_length=1, max_length=MAX_LIST_WIDTH)
    """Columns to gather into one list: names, patterns such as `seen_*`, or ranges such as `x1..x9`."""
    exclude: Names | None = None
    """Names, patterns or ranges of columns that this feature's own pattern or range passes over."""
    missing: Names | None = None
    """Values that mean missing or padding, such as -1, beside the empty cell, `NA` and `null`."""
    separator: str | None = Field(None, min_length=1)
    """Between the items of a list in a text cell. Else any of space, `|`, `,` and `;`."""
    table: str | None = None
    """Another feature, whose vocabulary and embeddings this one shares."""
    dim: int | None = Field(None, ge=1, le=4096)
    """The width of its embeddings."""
    hash_buckets: int | None = Field(None, ge=1, le=2_000_000_000)
    """Hash the ids into this many rows, and keep no vocabulary."""
    min_count: int = Field(1, ge=1)
    """An id that the training rows hold less often is the unknown id."""
    buckets: int | list[float] | None = None
    """Turns a number into an id: how many buckets of equally many rows, or their rising boundaries."""
    max_length: int = Field(100, ge=1, le=MAX_LIST_WIDTH)
    """A longer list keeps its last items."""
    pooling: Literal["mean", "sum", "none"] = "mean"
    """How a list's embeddings become one. An empty list gives zeros."""
    normalize: Literal["standard", "minmax", "log", "none"] = "standard"
    """`log` is a signed log, then `standard`. Statistics come from training rows alone."""

    @model_validator(mode="before")
    @classmethod
    def _from_kind(cls, value: Any) -> Any:
        return {"kind": value} if isinstance(value, str) else value

    @field_validator("buckets")
    @classmethod
    def _buckets_rise(cls, buckets: int | list[float] | None) -> int | list[float] | None:
        if isinstance(buckets, list) and buckets != sorted(set(buckets)):
            raise ValueError("each boundary must be above the one before it")
        count = len(buckets) + 1 if isinstance(buckets, list) else buckets
        if count is not None and not 2 <= count <= MAX_BUCKETS:
            raise ValueError(f"there must be 2 to {MAX_BUCKETS:,} buckets")
        return buckets

    @model_validator(mode="after")
    def _options_fit_the_kind(self) -> "FeatureSpec":
        for option, kinds in _OPTIONS.items():
            if self.kind not in kinds and getattr(self, option) != type(self).model_fields[option].default:
                raise ValueError(f"`{option}` is for {' and '.join(kinds)} features, and this is {self.kind}")
        if self.dim and not self.has_ids:
            raise ValueError("`dim` is for ids, and for a number with `buckets`")
        if self.buckets and self.normalize != "standard":
            raise ValueError("set either `buckets` or `normalize`")
        if self.hash_buckets and self.min_count > 1:
            raise ValueError("`min_count` needs a vocabulary, and `hash_buckets` keeps none")
        if self.columns and (self.column or self.separator):
            raise ValueError(
                "`columns` takes one item from each column, so it needs no `column` or `separator`"
            )
        return self

    @property
    def has_ids(self) -> bool:
        """As the model sees it."""
        return self.kind in ("id", "ids") or self.buckets is not None


Features = Annotated[dict[str, FeatureSpec], Field(min_length=1)]


def filled_in(declared: dict[str, FeatureSpec], default_dim: int | None) -> dict[str, FeatureSpec]:
    filled = {}
    for name, feature in declared.items():
        update: dict[str, Any] = {"column": feature.column or name}
        if feature.has_ids:
            table = feature.table or name
            update |= {"table": table, "dim": feature.dim or declared[table].dim or default_dim}
        filled[name] = feature.model_copy(update=update)
    return filled


def check_shared_tables(declared: dict[str, FeatureSpec], inputs: dict[str, FeatureSpec]) -> None:
    owners = [name for name, f in declared.items() if f.kind in ("id", "ids") and f.table in (None, name)]
    for name, feature in declared.items():
        if feature.table and feature.table not in owners:
            choice = ", ".join(owners) or "none"
            raise ValueError(
                f"{name} shares the table of {feature.table!r}, but those with a table are: {choice}"
            )
    for name, feature in inputs.items():
        for option, unset in (("dim", None), ("hash_buckets", None), ("min_count", 1)):
            if feature.table and getattr(feature, option) not in (
                unset,
                getattr(inputs[feature.table], option),
            ):
                raise ValueError(
                    f"{name} shares the table of {feature.table}, so set `{option}` on {feature.table} alone"
                )
