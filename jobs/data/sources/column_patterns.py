"""Resolves the column patterns and ranges of a job file against the headers of its files."""

from fnmatch import fnmatchcase

from evenkeel.jobs.data.cache.headers import read_stored_names
from evenkeel.jobs.data.cache.rows import with_partition
from evenkeel.jobs.data.cache.store import Cache
from evenkeel.jobs.data.files import find_files
from evenkeel.jobs.data.readers.chunk import column_hint, normalize_name, struct_fields
from evenkeel.jobs.spec.data import Files
from evenkeel.jobs.spec.features import RANGE, WILDCARD, FeatureSpec, declares_many, is_pattern
from evenkeel.jobs.spec.job import Job
from evenkeel.monitor.common.errors import InputError

MAX_FEATURES = 2000


def resolve_patterns(job: Job) -> dict[str, dict[str, FeatureSpec]]:
    """Return the model's sections of features, with one feature for each column that a pattern matches."""
    data, declared = job.data, job.model.declared()
    named = [f.column or name for name, f in declared.items() if not (declares_many(name, f) or f.columns)]
    roles = [*job.label_columns, data.validation.by_time, *(source.weight_column for source in data.train)]
    roles += [feature.history.time for feature in declared.values() if feature.history]
    roles += [data.recency.time] if data.recency else []
    roles += [feature.weights for feature in declared.values()]
    taken = [name for name in (*named, *roles) if name]
    patterns = [*declared, *(pattern for f in declared.values() for pattern in f.columns or ())]
    ends = [end for pattern in patterns for end in pattern.split(RANGE) if WILDCARD not in end]
    wanted, cache = [*taken, *ends, *(join.key for join in data.join)], Cache(data.cache)
    headers = [_read_header(cache, source, wanted) for source in (data.train[0], *data.join)]
    names = list(dict.fromkeys(name.strip() for header in headers for name in header if name.strip()))

    def select_columns(patterns: list[str], feature: FeatureSpec) -> list[str]:
        excluded = [name for pattern in feature.exclude or () for name in _match_columns(pattern, names)]
        excluded += [field for name in excluded if name not in names for field in struct_fields(name, names)]
        excluded_names = set(map(normalize_name, excluded))
        skipped = excluded_names | set(map(normalize_name, taken))
        found = [
            name
            for pattern in patterns
            for name in _match_columns(pattern, names)
            if normalize_name(name) not in (excluded_names if name == pattern else skipped)
        ]
        if not found:
            raise InputError(
                f"{', '.join(patterns)} matches only columns that are excluded or have another use."
            )
        return list(dict.fromkeys(found))

    sections = {}
    for section, features in job.model.feature_sections().items():
        resolved: dict[str, FeatureSpec] = {}
        for name, feature in features.items():
            options = feature.model_dump(exclude={"exclude"})
            if declares_many(name, feature):
                # Of two patterns that match a column, the first wins.
                for column in select_columns([name], feature):
                    resolved.setdefault(column, FeatureSpec(**options))
            elif feature.columns:
                options["columns"] = select_columns(feature.columns, feature)
                resolved[name] = FeatureSpec(**options)
            elif feature.exclude:
                raise InputError(
                    f"model.{section}.{name}: `exclude` needs a pattern or a range to exclude from."
                )
            else:
                resolved[name] = feature
        sections[section] = resolved
    if (count := sum(map(len, sections.values()))) > MAX_FEATURES:
        raise InputError(
            f"The patterns declare {count:,} features, and the limit is {MAX_FEATURES:,}. "
            "Gather columns into one feature: NAME: {kind: numbers, columns: PATTERN}"
        )
    return sections


def _read_header(cache: Cache, source: Files, wanted: list[str]) -> list[str]:
    """Return the first file's columns. Those of a whole table include its partitions' and its last file's."""
    first, *others = find_files(source)
    names = read_stored_names(cache, first, source, wanted)
    if not first.is_by_folder or not (first.partition or first.table == "delta"):
        return names
    later = [name for last in others[-1:] for name in read_stored_names(cache, last, source, wanted)]
    return with_partition(first, list(dict.fromkeys([*names, *later])))


def _match_columns(pattern: str, names: list[str]) -> list[str]:
    if not is_pattern(pattern) or pattern in names:
        return [pattern]
    if WILDCARD in pattern:
        only_stars = normalize_name(pattern).replace("[", "[[]").replace("?", "[?]")
        if found := [name for name in names if fnmatchcase(normalize_name(name), only_stars)]:
            return found
        raise InputError(f"No column matches {pattern}. {column_hint(pattern, names)}")
    order, ends = [normalize_name(name) for name in names], pattern.split(RANGE, 1)
    for end in ends:
        if normalize_name(end) not in order:
            raise InputError(f"The range {pattern} names no column {end}. {column_hint(end, names)}")
    first, last = (order.index(normalize_name(end)) for end in ends)
    if first > last:
        raise InputError(f"The range {pattern} runs backwards: {ends[1]} comes first in the file.")
    return names[first : last + 1]
