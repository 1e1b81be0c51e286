"""The `data` section of the job file."""

import codecs
import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import chain
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PrivateAttr, field_validator, model_validator

from evenkeel.jobs.spec.paths import DataPath, JobPath
from evenkeel.jobs.spec.shorthands import Names, ShorthandSection, as_list
from evenkeel.jobs.spec.where import MAX_WHERE_CHARACTERS, parse_where
from evenkeel.monitor.common.settings import Section
from evenkeel.monitor.common.text_decoding import LEGACY_ENCODING


def is_share_as_text(value: Any) -> bool:
    """Detect a share that a quoted number or a variable gave as text. A file of such a name is written `./0.1`."""
    return isinstance(value, str) and bool(re.fullmatch(r"\s*(0|0?\.\d+)\s*", value))


def _check_date_format(pattern: str) -> str:
    moment = datetime(2001, 2, 3, tzinfo=UTC)
    with suppress(ValueError, re.error):
        if datetime.strptime(moment.strftime(pattern), pattern).timetuple()[:2] == (2001, 2):
            return pattern
    raise ValueError("write it in the codes of strptime, with the year and the month, such as '%d/%m/%Y'")


Format = Literal[
    "csv",
    "tsv",
    "parquet",
    "orc",
    "arrow",
    "jsonl",
    "tfrecord",
    "hdf5",
    "excel",
    "slots",
    "libsvm",
    "libffm",
    "text",
]

MAX_REWEIGHTING_CELLS = 100_000
# The keys that say which files there are, and not how they are read or where they are kept.
LISTING_KEYS = {"files", "where", "version", "min_files", "marker"}
_SPELLED_DELIMITERS = {"\\t": "\t", "tab": "\t", "\\x01": "\x01", "\\001": "\x01", "\\u0001": "\x01"}
_SECONDS = {"s": 1, "h": 3600, "d": 86_400, "w": 604_800}
CACHE_KEYS = {"cache", "cache_gigabytes"}


@dataclass(frozen=True)
class FrozenListing:
    """What a run has stored of how its files were found, so that it finds the same ones again."""

    is_legacy: bool = False
    """Whether the run began before folders were read as tables."""
    delta_versions: Mapping[str, int] = field(default_factory=dict)


class Files(ShorthandSection):
    shorthand_key = "files"
    files: Annotated[list[DataPath], BeforeValidator(as_list), Field(min_length=1)]
    """A file, a folder, a Delta table or a glob, as a path or a URL, or a list of them."""
    where: str | None = Field(None, min_length=1, max_length=MAX_WHERE_CHARACTERS)
    """A row filter in SQL, such as `dt >= '2026-03-01'`. Partitions that cannot match are not read."""
    version: int | None = Field(None, ge=0, lt=1 << 63)
    """The version of a Delta table to read (time travel). The default is the latest when the run begins."""
    format: Format | None = None
    """The file format. By default, it is detected from content and name. `text` (a row per line) must be set."""
    delimiter: str | None = Field(None, min_length=1)
    """The field separator of delimited text. By default, it is detected from the header."""
    columns: list[str] | None = Field(None, min_length=1)
    """The column names of files without a header. For record formats, the fields that a whole file may lack."""
    encoding: str | None = None
    """The encoding of text files, such as `gbk`. UTF-8, UTF-16 and Windows-1252 are detected."""
    decimal: Literal[".", ","] | None = None
    """The decimal separator, for ambiguous numbers such as `1,234`. The other mark then separates thousands."""
    quotes: bool = True
    """Whether fields of delimited text may be quoted. If false, `"` is an ordinary character."""
    escape: Literal['"', "\\"] | None = None
    """The escape character for a quote in a quoted field: a quote, or Spark's backslash. By default, it is detected."""
    slot_order: Literal["slot:value", "value:slot"] | None = None
    """Which side of the colon names the slot, in PaddlePaddle's slot format. By default, it is detected."""
    group: str | None = None
    """The HDF5 group that has a dataset for each column. By default, it is found by the column names."""
    sheet: str | None = None
    """The sheet of an Excel workbook. By default, it is found by the column names."""
    missing: Names | None = None
    """The strings that mean a missing value (null), beside the empty string. The default is `NA` and similar words,
    except in typed formats such as Parquet."""
    date_format: Annotated[str, AfterValidator(_check_date_format)] | None = None
    """The format of dates and times, in `strptime` codes, such as `%d/%m/%Y`. By default, it is detected."""
    legacy_types: bool = False
    """Whether missing values, dates, binary ids, nested fields, escapes and slots are read by the rules of earlier
    releases. Evenkeel sets it for runs that began with those rules."""
    min_files: int | None = Field(None, ge=1)
    """The minimum number of non-empty files for a run to start, such as 24 for a day of hourly files."""
    marker: str | None = Field(None, min_length=1, pattern="^[^\x00]*$")
    """A marker file, such as `_SUCCESS`. A run starts only if each folder of the files, or its table, has it."""

    _listed: tuple[Any, ...] = PrivateAttr(())
    _frozen: FrozenListing = PrivateAttr(FrozenListing())

    @property
    def listed(self) -> tuple[Any, ...]:
        """The `DataFile`s that `with_files` was given, which need no second listing."""
        return self._listed

    @property
    def frozen(self) -> FrozenListing:
        return self._frozen

    def with_files(self, files: Sequence[object]) -> Self:
        source = self.model_copy(update={"files": list(map(str, files))})
        source._listed = tuple(files)
        return source

    def with_frozen_listing(self, frozen: FrozenListing) -> Self:
        source = self.model_copy()
        source._frozen = frozen
        return source

    @field_validator("where")
    @classmethod
    def _check_where(cls, where: str | None) -> str | None:
        if where is not None:
            parse_where(where)
        return where

    @field_validator("delimiter")
    @classmethod
    def _check_delimiter(cls, delimiter: str | None) -> str | None:
        if delimiter and set(delimiter) & set('"\r\n\0'):
            raise ValueError("a delimiter cannot hold a quote or a line break")
        return _SPELLED_DELIMITERS.get(delimiter or "", delimiter)

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, encoding: str | None) -> str | None:
        if encoding == LEGACY_ENCODING:
            return encoding
        try:
            "".encode(encoding or "utf-8")
            return encoding and codecs.lookup(encoding).name
        except (LookupError, ValueError):
            raise ValueError(f"{encoding!r} is not an encoding; try utf-8, cp1252 or gbk") from None


class Source(Files):
    weight: float = Field(1.0, ge=1e-20, le=1e20)
    """The sample weight of these rows, in the loss and the metrics."""
    weight_column: str | None = None
    """A column of per-row sample weights. They are multiplied by `weight`."""
    label: int | Annotated[str, Field(min_length=1)] | None = None
    """A constant label for files that have no label column: 0, 1 or the name of a class."""
    labelled: bool = True
    """If false, these rows are unlabelled, and only a classifier's `adversary` learns from them."""
    domain: str | None = Field(None, min_length=1)
    """A constant domain for a classifier's `adversary`, for files that have no domain column."""

    @model_validator(mode="after")
    def _check_label(self) -> "Source":
        if self.label is not None and not self.labelled:
            raise ValueError("set either `label` or `labelled: false`")
        return self

    @property
    def reads_labels(self) -> bool:
        return self.labelled and self.label is None


class Join(Files):
    key: str
    """The join key: the column that this side table shares with the rows."""


Sources = Annotated[list[Source], BeforeValidator(as_list), Field(min_length=1)]


class Validation(Section):
    share: float | None = Field(None, ge=0, lt=1)
    """The fraction of the training rows to hold out. The split is random unless `by_time` or `by_group` is set."""
    by_time: str | None = None
    """A column of numbers or ISO dates for a temporal split, which holds out the latest rows."""
    by_group: str | None = None
    """A column of ids for a group split, which keeps all rows with the same id on the same side."""
    sets: dict[str, Sources] = {}
    """Validation sets from other files, by name. The first chooses the best model, unless `share` holds rows out."""

    @model_validator(mode="before")
    @classmethod
    def _from_share_or_source(cls, value: Any) -> Any:
        if value is None or isinstance(value, int | float) or is_share_as_text(value):
            return {"share": value}
        if not isinstance(value, dict) or "files" in value:
            return {"sets": {"validation": value}}
        return value

    @model_validator(mode="after")
    def _check_split(self) -> "Validation":
        if "train" in self.sets or (self.share and "validation" in self.sets):
            raise ValueError("the names `train`, and `validation` beside a share, are taken; choose another")
        if self.by_time and self.by_group:
            raise ValueError("set either by_time or by_group")
        if (self.by_time or self.by_group) and self.share is None:
            raise ValueError("say how much to hold out, such as `share: 0.1`")
        return self


class Label(ShorthandSection):
    shorthand_key = "column"
    column: str
    """The label (target) column: 0 and 1, -1 and 1, words such as `yes` and `false`, or a classifier's classes."""
    at_least: float | None = None
    """A threshold that turns a rating into a binary label. This value and higher ones are positive."""
    positive: str | None = None
    """The positive class, which turns class names into a binary label. All other classes are negative."""

    @model_validator(mode="after")
    def _check_one_rule(self) -> "Label":
        if self.at_least is not None and self.positive is not None:
            raise ValueError("set either at_least or positive")
        return self


class Downsample(Section):
    negatives: float = Field(1.0, ge=1e-6, le=1)
    """The fraction of the negative training rows to keep (negative downsampling)."""
    positives: float = Field(1.0, ge=1e-6, le=1)
    """The fraction of the positive training rows to keep."""

    @property
    def drops_rows(self) -> bool:
        return min(self.negatives, self.positives) < 1


class Reweight(Section):
    columns: Names = Field(min_length=1)
    """The numeric columns of the training files whose joint histogram is made equal in both classes."""
    label: Literal[0, 1] = 0
    """The class that is reweighted, so that its histogram matches that of the other class."""
    bins: int = Field(20, ge=2, le=1000)
    """The number of quantile bins for each column."""

    @model_validator(mode="after")
    def _check_histogram_size(self) -> "Reweight":
        if self.bins ** len(self.columns) > MAX_REWEIGHTING_CELLS or len(self.columns) > 6:
            raise ValueError(
                f"at most 6 columns and {MAX_REWEIGHTING_CELLS:,} cells; use fewer columns or bins"
            )
        return self


class Recency(Section):
    time: str = Field(min_length=1)
    """The timestamp column of the training files, which holds numbers or dates."""
    half_life: float | str
    """The age at which a row's weight is halved: a number in the column's unit, or for dates and Unix times a
    duration such as `90s`, `12h`, `30d` or `2w`."""
    min_weight: float = Field(0.01, ge=1e-6, lt=1)
    """The minimum weight of a row, however old it is. The newest rows have weight 1."""

    @field_validator("half_life")
    @classmethod
    def _check_half_life(cls, half_life: float | str) -> float | str:
        """Return a number as it is, and a duration in seconds, such as `3600.0s`."""
        text = str(half_life).strip()
        with suppress(ValueError):
            is_duration = text[-1:] in _SECONDS
            number = float(text[:-1]) * _SECONDS[text[-1]] if is_duration else float(text)
            if 0 < number < math.inf:
                return f"{number}s" if is_duration else number
        raise ValueError("write a number above 0, or a duration such as 90s, 12h, 30d or 2w")


class Slice(ShorthandSection):
    shorthand_key = "column"
    column: str | None = Field(None, min_length=1)
    """A column to slice by. Metrics are reported for each of its values."""
    max_values: int = Field(20, ge=1, le=100)
    """How many of the column's most frequent values get a slice. All other values share one slice."""
    unseen: str | None = None
    """An `id` feature for cold-start metrics: rows with an unknown id form one slice, and the rest another."""

    @model_validator(mode="after")
    def _check_one_rule(self) -> "Slice":
        if bool(self.column) == bool(self.unseen):
            raise ValueError("set either `column` or `unseen`")
        return self


class DataSpec(Section):
    train: Sources
    """The training data: a path, a glob, a mapping with `files`, or a list of these."""
    join: Annotated[list[Join], BeforeValidator(as_list)] = []
    """Side tables, such as user or item features, which are joined to the rows by a key."""
    validation: Validation = Field(default_factory=lambda: Validation(share=0.1))
    """The validation data: a fraction to hold out (0.1 by default, 0 for none), files, or `{sets: {NAME: FILES}}`."""
    label: Label = Field(default_factory=lambda: Label(column="label"))
    """The label: a column name (`label` by default), or a mapping with `column`."""
    slices: Annotated[list[Slice], BeforeValidator(as_list), Field(max_length=10)] = []
    """Slices (segments) of each validation set that get their own metrics: a column, or `{unseen: FEATURE}`."""
    downsample: Downsample = Field(default_factory=Downsample)
    """Downsampling of a class. The kept rows get larger weights, so that probabilities stay calibrated."""
    reweight: Reweight | None = None
    """Histogram reweighting of one class, so that chosen columns have the same distribution in both classes."""
    recency: Recency | None = None
    """Time decay: older training rows get smaller sample weights, so that the model follows recent trends."""
    balance: bool = False
    """Whether to use balanced class weights, so that each class has the same total weight in training."""
    leading_zeros: Literal["keep", "ignore"] | None = None
    """Whether leading zeros count in ids, as in `007`. By default they do, and files must agree on them."""
    order: Literal["shuffled", "files"] = "shuffled"
    """Whether the rows are shuffled anew in each epoch, or read in the order of the files."""
    shuffle_window: int | None = Field(None, ge=1, le=1 << 40)
    """With `order: files`, the number of consecutive rows that are shuffled together. By default, none are."""
    cache: JobPath | None = None
    """The folder that caches prepared data. The default is `$EVENKEEL_CACHE`, or else `evenkeel` in
    `$XDG_CACHE_HOME` or `~/.cache`."""
    cache_gigabytes: float | None = Field(None, gt=0)
    """The size limit of the cache. It evicts the least recently used entries, but none that a running job uses."""

    @property
    def has_default_label(self) -> bool:
        """Whether `label` is unset. Stored jobs hold every default, so `label: label` counts as that."""
        return self.label == Label(column="label")

    @property
    def labelled_sources(self) -> list[Source]:
        """The sources of the training rows and of all validation sets."""
        return [*self.train, *chain(*self.validation.sets.values())]

    @property
    def all_sources(self) -> list[Files]:
        return [*self.labelled_sources, *self.join]

    def with_sources(self, change: Callable[[Any], Files]) -> "DataSpec":
        """Return the same data, with each source and join replaced by what `change` makes of it."""
        sets = {name: list(map(change, sources)) for name, sources in self.validation.sets.items()}
        update = {
            "train": list(map(change, self.train)),
            "join": list(map(change, self.join)),
            "validation": self.validation.model_copy(update={"sets": sets}),
        }
        return self.model_copy(update=update)

    @model_validator(mode="after")
    def _check_shuffle_window(self) -> "DataSpec":
        if self.shuffle_window and self.order != "files":
            raise ValueError("`shuffle_window` needs `order: files`; otherwise all rows are shuffled")
        return self
