"""Decides how each file of a new input is read: as the job reads it, or else like the training files."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePath
from typing import Any

from evenkeel.jobs.data.files import DataFile, find_files
from evenkeel.jobs.data.readers import delimited, detect_format, reader_for, text_file
from evenkeel.jobs.data.readers.chunk import count_wanted_names, has_column
from evenkeel.jobs.data.readers.compression import open_decompressed
from evenkeel.jobs.data.storage.locations import Location, to_location
from evenkeel.jobs.spec.data import LISTING_KEYS, Files, Source
from evenkeel.jobs.spec.job import Job
from evenkeel.jobs.spec.models.classifier import DOMAIN
from evenkeel.jobs.spec.paths import is_url
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.text_decoding import LEGACY_ENCODING, detect_encoding

TABLE_SUFFIXES = frozenset(
    ".csv .tsv .parquet .pq .orc .arrow .feather .jsonl .ndjson .json .tfrecord .tfrecords .h5 .hdf5 .xlsx".split()  # noqa: SIM905
)
_LABEL_KEYS = {"label", "labelled", "weight", "weight_column"}
_SAMPLED_LINES, _SAMPLED_BYTES = 30, 1 << 20


@dataclass(frozen=True)
class ReadOptions:
    """Chooses a `Source` for each file. `overrides` are keys that the user has set, and always win."""

    job: Job
    wanted: Sequence[str]
    """The columns that the model reads, which identify a header."""
    overrides: Mapping[str, Any]
    labels: bool = False
    text_column: str | None = None
    """If one column is enough, a plain text file gives that column, one row a line."""
    selection: Mapping[str, Any] = field(default_factory=dict)
    """The `where` and `version` that the user has set. A job's own never apply to an input."""
    _job_files: dict[bool, dict[Location, list[Files]]] = field(default_factory=dict)

    def for_job_file(self, path: DataFile) -> Source | None:
        """Return the options of the job's source that names this file, or None if no source does."""
        keys = Source.model_fields.keys() - LISTING_KEYS - self._ignored_keys
        choices = [source.model_dump(include=keys) for source in self._sources_of(path)]
        if not choices:
            return None
        for key, value in self.overrides.items():
            choices = [choice for choice in choices if choice.get(key) == value] or choices
        sources = [self._source(path, choice) for choice in choices]
        dumps = [source.model_dump() for source in sources]
        if differing := sorted(key for key in keys if any(dump[key] != dumps[0][key] for dump in dumps)):
            raise InputError(
                f"The job reads {path} as {len(sources)} sources, which differ in {', '.join(differing)}. "
                "Say which one you mean."
            )
        return self._as_lines(sources[0]) if self._is_language_model_text(path, sources[0]) else sources[0]

    def for_new_file(self, path: DataFile) -> Source:
        """Return those options of the training sources that fit this file. Labels and domains never carry over."""
        source = self._source(path, {"encoding": self.encoding_for(path)})
        source = self._inherit(source, self.job.data.train, "date_format", "legacy_types")
        if self.job.model.windowed():
            return self._as_lines(source) if self._is_language_model_text(path, source) else source
        if similar := [train for train, first in self._first_train_files if first.suffix == path.suffix]:
            source = self._inherit(source, similar, "quotes", "escape", "slot_order")
            located = self._inherit(source, similar, "format", "delimiter", "sheet", "group")
            with suppress(InputError):
                if located != source and located.format != "text" and self._has_header(path, located):
                    source = located
            if reader_for(path, source) is not delimited:
                source = self._inherit(source, similar, "columns")
        if self._is_plain_text(path, source):
            source = self._as_lines(source)
        elif self._headerless and not source.columns and not self._has_header(path, source):
            source = self._inherit(source, [self._headerless], "format", "columns", "quotes", "escape")
            source = self._fit_columns(path, source)
        if similar and similar[0].decimal and self._has_same_delimiter(path, source, similar[0]):
            source = self._inherit(source, similar, "decimal")
        return source

    def encoding_for(self, path: DataFile) -> str | None:
        """Return the training files' encoding, unless the file is evidently Unicode or cannot be in it."""
        encoding = self._inherit(self._source(path, {}), self.job.data.train, "encoding").encoding
        if encoding and "encoding" not in self.overrides:
            # The legacy encoding accepts any bytes, so it would turn a new file into garbage without an error.
            if encoding == LEGACY_ENCODING:
                return None
            with suppress(InputError), open_decompressed(path) as stream:
                found = detect_encoding(stream.read(_SAMPLED_BYTES)) or ""
                if found.startswith("utf") or encoding.startswith(("utf-16", "utf-32")):
                    return None
        return encoding

    @cached_property
    def _ignored_keys(self) -> set[str]:
        if self.labels:
            return set()
        is_domain_an_input = DOMAIN in self.job.model.inputs().keys() - self.job.model.targets()
        return _LABEL_KEYS if is_domain_an_input else _LABEL_KEYS | {"domain"}

    def _sources_of(self, path: DataFile) -> list[Files]:
        """Return the job's sources that name the file. A local file needs no request to an object store."""
        if (is_remote := is_url(str(path))) not in self._job_files:
            files = self._job_files[is_remote] = {}
            for source in self.job.data.all_sources:
                for file in existing_files([source], is_remote=is_remote):
                    files.setdefault(file.location.resolve(), []).append(source)
        return self._job_files[is_remote].get(path.location.resolve(), [])

    @cached_property
    def _first_train_files(self) -> list[tuple[Source, DataFile]]:
        """If a source's files are gone, its pattern stands in, since that still has their suffix."""
        train, keys = self.job.data.train, Files.model_fields.keys() - LISTING_KEYS - {"encoding"}
        # With no options to pass on, the files need not be listed.
        if not any(source.model_dump(include=keys, exclude_defaults=True) for source in train):
            return []
        return [(s, next(iter(existing_files([s])), DataFile(to_location(s.files[0])))) for s in train]

    @cached_property
    def _headerless(self) -> Source | None:
        return next((train for train in self.job.data.train if train.columns or train.format == "text"), None)

    def _source(self, path: DataFile, options: Mapping[str, Any]) -> Source:
        if self.overrides.keys() & {"label", "labelled"}:
            options = {**options, "label": None, "labelled": True}
        options = {**options, **self.overrides}
        return Source(files=[str(path)], **{key: options[key] for key in options.keys() - self._ignored_keys})

    def _inherit(self, source: Source, parents: Sequence[Source], *keys: str) -> Source:
        """Copy each of these options on which all `parents` agree."""
        agreed = {key for key in keys if all(getattr(p, key) == getattr(parents[0], key) for p in parents)}
        return source.model_copy(update=parents[0].model_dump(include=agreed - self.overrides.keys()))

    def _as_lines(self, source: Source) -> Source:
        return source.model_copy(update={"format": "text", "columns": [self.text_column]})

    def _is_language_model_text(self, path: DataFile, source: Source) -> bool:
        is_plain = source.format == "text" or not (source.format or has_table_suffix(path))
        return bool(self.job.model.windowed() and self.text_column and is_plain)

    def _is_plain_text(self, path: DataFile, source: Source) -> bool:
        if not self.text_column or source.format == "text":
            return bool(self.text_column)
        is_table = source.columns or source.delimiter or has_table_suffix(path)
        if is_table or detect_format(path, source) != "csv":
            return False
        first = next(iter(_first_lines(path, source)), "").strip()
        names = (name.strip('"') for delimiter in ",;|\t" for name in first.split(delimiter))
        train = self._headerless
        is_training_row = train and len(train.columns or ()) > 1 and (train.delimiter or "\t") in first
        return not (has_column(names, self.text_column) or is_training_row)

    def _has_header(self, path: DataFile, source: Source) -> bool:
        """A sentence with the word `text` in it is no header, so a line split at spaces needs several names."""
        if (reader := reader_for(path, source)) is not delimited:
            return count_wanted_names(reader.columns(path, source, self.wanted), self.wanted) > 0
        header = delimited.find_header(path, source, self.wanted)
        is_doubtful = header.lines > 1 or (header.delimiter == " " and len(header.names) > 1)
        return count_wanted_names(header.names, self.wanted) > (1 if is_doubtful else 0)

    def _fit_columns(self, path: DataFile, source: Source) -> Source:
        """Check that the training files' columns fit, with or without the label. Otherwise cells would shift."""
        if reader_for(path, source) is not delimited or not (self._headerless and source.columns):
            return source
        lines = _first_lines(path, source)
        unlabelled = [name for name in source.columns if not has_column(self.job.label_columns, name)]
        # Text may split at its spaces into as many pieces by chance, so a space comes last.
        for delimiter in filter(
            None, (source.delimiter, self._headerless.delimiter, *"\t\x01,;|", "::", " ")
        ):
            for columns in filter(None, (source.columns, unlabelled)):
                header = delimited.Header(columns, delimiter, source.quotes, 0, source.escape)
                fitting = sum(len(header.split(line)) == len(columns) for line in lines)
                if 2 * fitting >= len(lines) and (len(columns) > 1 or len(source.columns) == 1):
                    return source.model_copy(update={"columns": columns, "delimiter": delimiter})
        raise InputError(
            f"{path} has no header, and its lines do not have the training files' {len(source.columns)} columns. "
            "Add a header, or name its columns with --read columns=A,B."
        )

    def _has_same_delimiter(self, path: DataFile, source: Source, train: Source) -> bool:
        """A file with another delimiter comes from another program, which may write numbers in another way."""
        if reader_for(path, source) is not delimited:
            return True
        expected, train_path = train.delimiter, next(p for s, p in self._first_train_files if s is train)
        if not expected and train_path.exists():
            expected = delimited.find_header(train_path, train, self.wanted).delimiter
        delimiter = delimited.find_header(path, source, self.wanted).delimiter
        return delimiter == expected if expected else delimiter != train.decimal


def has_table_suffix(path: PurePath | DataFile) -> bool:
    return bool(TABLE_SUFFIXES & set(map(str.lower, path.suffixes)))


def existing_files(sources: Collection[Files], *, is_remote: bool | None = None) -> list[DataFile]:
    """Return the files of these sources, or their local or remote ones. A pattern that matches nothing is skipped."""
    found = []
    for source in sources:
        for pattern in source.files:
            if is_remote in (None, is_url(pattern)):
                with suppress(InputError):
                    found += find_files(source.with_files([]).model_copy(update={"files": [pattern]}))
    return found


def _first_lines(path: DataFile, source: Source) -> list[str]:
    with text_file.open_lines(path, source.encoding) as lines:
        return [line for _ in range(_SAMPLED_LINES) if (line := lines.read_lines()).strip()]
