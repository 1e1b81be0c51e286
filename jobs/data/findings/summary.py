"""Profiles as users read them: plain values for JSON, and the figures of the page and the metrics."""

from itertools import islice
from typing import Any

import numpy as np

from evenkeel.jobs.data.findings.reference import TableReference
from evenkeel.jobs.data.findings.table import ProfiledTable
from evenkeel.jobs.data.findings.unknown_ids import unknown_share
from evenkeel.jobs.data.profiles.numbers import Numbers
from evenkeel.jobs.data.profiles.profile import WHOLE_ROWS, ColumnProfile, Profile
from evenkeel.monitor.journal.events import FeatureStats, FileStats

_QUANTILES = {"p01": 0.01, "p25": 0.25, "p50": 0.5, "p75": 0.75, "p99": 0.99}
_LISTED_IDS = 5
_MAX_COLUMNS_BY_FILE, _MAX_CHARTED_FILES, _MAX_CHARTED_VALUES = 20_000, 500, 50_000


def describe_table(table: ProfiledTable) -> dict[str, Any]:
    """Return the table's profile in all and by file. Files have their columns only up to a limit on their number."""
    has_columns = len(table.files) * len(table.roles) <= _MAX_COLUMNS_BY_FILE
    files = [
        {"file": path, **_describe_profile(table, profile, has_columns)}
        for path, profile in zip(table.paths, table.profiles(), strict=True)
    ]
    return {**_describe_profile(table, table.total, True), "files": files}


def feature_stats(
    table: ProfiledTable,
    parent: TableReference | None,
    validation: ProfiledTable | None,
    held_out: float | None,
) -> dict[str, FeatureStats]:
    """A feature of several columns has the worst figures of any."""
    found = {}
    for feature, names in table.features.items():
        columns = {name: table.total.columns[name] for name in names}
        usual = parent.columns if parent else validation.total.columns if validation else {}
        usual = {name: own if isinstance(own, ColumnProfile) else own.profile for name, own in usual.items()}
        unknown = [
            _unknown_ratio(own, usual.get(name), bool(parent), held_out) for name, own in columns.items()
        ]
        found[feature] = FeatureStats(
            missing_ratio=max(own.missing / own.rows for own in columns.values()),
            unknown_ratio=_largest(unknown),
            drift=_largest([_drift(own, usual.get(name, own)) for name, own in columns.items()]),
            columns=list(names),
        )
    return found


def file_stats(table: ProfiledTable, parent: TableReference | None) -> list[FileStats]:
    """Return each file's drift from the parent's rows, or else from all of today's. Of many files, return some."""
    usual = table.total.columns | {
        name: own.profile for name, own in (parent.columns if parent else {}).items()
    }
    most = min(_MAX_CHARTED_FILES, _MAX_CHARTED_VALUES // max(len(table.features), 1))
    found = []
    for number in np.unique(np.linspace(0, len(table.files) - 1, most).round().astype(int)).tolist():
        profile = table.profile(number)
        drifts = {
            feature: _largest(
                [_drift(profile.columns[own], usual[own]) for own in names if own in profile.columns]
            )
            for feature, names in table.features.items()
        }
        drift = {name: round(own, 4) for name, own in drifts.items() if own is not None}
        rate = _label_rate(table, profile)
        found.append(FileStats(file=table.paths[number], rows=profile.rows, label_rate=rate, drift=drift))
    return found


def _drift(column: ColumnProfile, usual: ColumnProfile) -> float | None:
    """Return the largest of the distance between the values, the change of the missing share, and the new ids."""
    missing = abs(column.missing / column.rows - usual.missing / usual.rows)
    unknown = unknown_share(column.ids.sample, usual.ids.sample) if column.ids and usual.ids else None
    return _largest([column.distance(usual), missing, unknown])


def _unknown_ratio(
    column: ColumnProfile, other: ColumnProfile | None, is_parent: bool, held_out: float | None
) -> float | None:
    """Return the share of today's ids that the parent lacks, or else of the validation ids that training lacks."""
    if not column.ids:
        return None
    if other and other.ids:
        new, known = (column.ids, other.ids) if is_parent else (other.ids, column.ids)
        return unknown_share(new.sample, known.sample)
    if not held_out:
        return None
    counts = column.ids.sample.counts
    return float((held_out**counts).sum() / (1 - (1 - held_out) ** counts).sum())


def _largest(values: list[float | None]) -> float | None:
    return max((own for own in values if own is not None), default=None)


def _label_rate(table: ProfiledTable, profile: Profile) -> float | None:
    label = profile.columns.get(table.label or "")
    return label.ids.share("1") if label and label.ids and len(table.classes) == 2 else None


def _describe_profile(table: ProfiledTable, profile: Profile, has_columns: bool) -> dict[str, Any]:
    described: dict[str, Any] = {
        "rows": profile.rows,
        "label_rate": _label_rate(table, profile),
        "repeated_share": profile.columns[WHOLE_ROWS].repeated_share if profile.rows else 0.0,
    }
    if has_columns:
        described["columns"] = {
            name: _describe_column(column, table.classes if name == table.label else None)
            for name, column in profile.columns.items()
            if name != WHOLE_ROWS
        }
    return described


def _describe_column(column: ColumnProfile, classes: list[str] | None) -> dict[str, Any]:
    described: dict[str, Any] = {"missing_share": column.missing / column.rows, "label_auc": column.label_auc}
    if column.numbers:
        described |= _describe_numbers(column.numbers)
    if column.ids:
        described["distinct"] = column.ids.sample.distinct
        described["most_frequent"] = [
            {"id": classes[int(name)] if classes else name, "share": column.ids.share(name)}
            for name in islice(column.ids.frequent, _LISTED_IDS)
        ]
    if column.lengths:
        described["list_lengths"] = _describe_numbers(column.lengths)
    return described


def _describe_numbers(numbers: Numbers) -> dict[str, Any]:
    def rounded(value: float) -> float:
        return float(f"{value:.7g}")

    return {
        "mean": rounded(numbers.mean),
        "std": rounded(numbers.variance**0.5),
        "min": rounded(numbers.low),
        "max": rounded(numbers.high),
        "quantiles": {name: rounded(numbers.quantile(share)) for name, share in _QUANTILES.items()},
    }
