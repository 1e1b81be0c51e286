"""Turns a change of a statistic into a finding: its kind, and a sentence with the column, the sizes and the file."""

import math
from dataclasses import dataclass
from itertools import compress

import numpy as np

from evenkeel.jobs.data.findings import statistics
from evenkeel.jobs.data.findings.placeholders import find_placeholder
from evenkeel.jobs.data.findings.statistics import UP, Statistic
from evenkeel.jobs.data.findings.table import ProfiledTable
from evenkeel.jobs.data.profiles.numbers import Numbers
from evenkeel.jobs.data.profiles.profile import WHOLE_ROWS, ColumnProfile
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.formatting import counted
from evenkeel.monitor.journal.events import DataFinding, FindingKind


@dataclass(frozen=True)
class Found:
    """A finding, with its place in its table."""

    kind: FindingKind
    column: str
    files: Array
    """A mask of the table's files."""
    text: str
    statistic: Statistic | None = None
    """The statistic that changed, if the finding comes from one."""
    also_spoils: tuple[str, ...] = ()
    """Other columns whose profiles in these files are wrong through the same fault."""

    @property
    def spoiled_columns(self) -> tuple[str, ...]:
        return self.column, *self.also_spoils

    def paths_in(self, table: ProfiledTable) -> list[str]:
        return list(compress(table.paths, self.files))

    def as_finding(self, table: ProfiledTable) -> DataFinding:
        paths = self.paths_in(table)
        column = None if self.column == WHOLE_ROWS else self.column
        return DataFinding(
            kind=self.kind,
            column=column,
            file=paths[0],
            message=f"{column}: {self.text}" if column else self.text,
            files=[] if table.name == "train" and self.files.all() else paths,
        )


def format_number(value: float) -> str:
    return f"{value:,.0f}" if 100 <= abs(value) < 1e12 else f"{value:.3g}"


def format_share(share: float) -> str:
    return f"{100 * share:.{3 if share > 0.9 else 2}g}%" if 0 < share < 0.9995 else f"{share:.0%}"


def format_id(name: str) -> str:
    return repr(name[:40])


def describe_files(table: ProfiledTable, files: Array) -> str:
    """Say where the files of a mask are, as in `from 12.parquet on`."""
    numbers = np.flatnonzero(files)
    first, last = table.short_names[numbers[0]], table.short_names[numbers[-1]]
    if len(numbers) == 1:
        place = f"in {first}"
    elif (files | (table.rows == 0))[numbers[0] :].all():
        place = f"from {first} on"
    else:
        place = f"in {len(numbers):,} files from {first} to {last}"
    is_validation = table.name.startswith(("set ", "held-out"))
    return f"{place} (validation)" if is_validation else place


def describe_change(
    table: ProfiledTable,
    name: str,
    statistic: Statistic,
    direction: int,
    files: Array,
    before: ColumnProfile,
    there: str,
) -> Found:
    """`before` is what the files are compared with, and `there` says where that is, as in `in the parent`."""
    after, here = table.pooled(name, files), describe_files(table, files)

    def found(kind: FindingKind, text: str) -> Found:
        return Found(kind, name, files, text, statistic)

    if statistic is statistics.MISSING:
        shares = [format_share(own.missing / own.rows) for own in (before, after)]
        return found("missing", f"missing in {shares[0]} of the rows {there}, {shares[1]} {here}")
    if statistic in (statistics.LABEL_AUC, statistics.LABEL_AUC_OF_IDS):
        aucs = f"an AUC of {before.label_auc or 0.5:.3f} {there}, {after.label_auc:.3f} {here}"
        if direction == UP:
            return found("leak", f"alone it predicts the label with {aucs}")
        return found("distribution", f"it no longer predicts the label: {aucs}")
    if statistic is statistics.VARIETY:
        assert after.values
        value = format_id(after.ids.mode) if after.ids else format_number(float(after.values.mode))
        text = f"{_typical(before)} {there}, {value} in {format_share(1 - after.variety)} of the rows {here}"
        return found("constant" if after.variety <= before.variety / 10 else "distribution", text)
    if statistic is statistics.REPEATS:
        shares = [format_share(own.repeated_share) for own in (before, after)]
        return found("duplicates", f"{shares[0]} of the rows repeat another row {there}, {shares[1]} {here}")
    if statistic is statistics.REPEATS_OF_EARLIER_FILES:
        share = np.mean(np.sin(table.repeats_of_earlier_files.values[files]) ** 2)
        return found(
            "duplicates", f"{format_share(float(share))} of the rows {here} are in an earlier file too"
        )
    if table.roles[name] == "label":
        return found(
            "label_rate",
            _describe_labels(
                table.classes if name == table.label else ["0", "1"], before, after, there, here
            ),
        )
    if before.lengths and after.lengths and statistic is statistics.LIST_LENGTH:
        sizes = [format_number(own.mean) for own in (before.lengths, after.lengths)]
        return found("distribution", f"{sizes[0]} items a row {there}, {sizes[1]} {here}")
    if before.numbers and after.numbers:
        if statistic is statistics.PLACEHOLDER and (odd := find_placeholder(after.numbers, before.numbers)):
            low, high = format_number(before.numbers.low), format_number(before.numbers.high)
            text = (
                f"{format_number(odd[0])} is {format_share(odd[1])} of the values {here}, and all lie from {low} "
                f"to {high} {there}. If it stands for a missing value, list it under the feature's `missing`"
            )
            return found("outlier", text)
        return found(*describe_numbers(before.numbers, after.numbers, there, here))
    assert before.ids and after.ids
    if statistic is statistics.DISTINCT:
        return found("distribution", f"{_typical(before)} {there}, only {_typical(after)} {here}")
    kept_share = sum(after.ids.share(own) for own in before.ids.frequent)
    is_unknown = kept_share < 0.5
    if is_unknown and not after.ids.are_categories:
        # The new ids are many and rare, so no single one shows the change.
        text = f"{_typical(before)} {there}, {_typical(after)} {here}"
        return found(
            "unknown_ids", f"{text}, where the old ones are only {format_share(kept_share)} of the values"
        )
    changes = []
    for own in (_most_changed(before, after, 1), _most_changed(before, after, -1)):
        shares = [format_share(ids.share(own)) for ids in (before.ids, after.ids)]
        changes.append(f"{format_id(own)} is {shares[0]} {there}, {shares[1]} {here}")
    return found("unknown_ids" if is_unknown else "distribution", "; ".join(changes))


def describe_numbers(before: Numbers, after: Numbers, there: str, here: str) -> tuple[FindingKind, str]:
    """Return the finding's kind and text. The kind is `scale` if the values and their spread have changed alike."""
    medians = [own.quantile(0.5) for own in (before, after)]
    if before.magnitude and after.magnitude:
        size = math.log(after.magnitude / before.magnitude)
        spreads = [float(np.ptp(np.quantile(own.quantiles, [0.1, 0.9]))) for own in (before, after)]
        spread = math.log(spreads[1] / spreads[0]) if all(spreads) else size
        is_alike = abs(spread - size) < abs(size) / 2 and abs(size) > math.log(1.5)
        if is_alike or (size * spread > 0 and min(abs(size), abs(spread)) > math.log(2.5)):
            if all(
                abs(median) > own.magnitude / 2 for median, own in zip(medians, (before, after), strict=True)
            ):
                noun, sizes = "median", medians
            else:
                noun, sizes = "typical size", [before.magnitude, after.magnitude]
            if abs(math.log(abs(sizes[1] / sizes[0]))) > abs(size) / 2:
                factor = format_number(float(f"{sizes[1] / sizes[0]:.2g}"))
                values = f"{format_number(sizes[0])} {there}, {format_number(sizes[1])} {here}"
                return "scale", f"{noun} {values}: {factor} times"
            tops = [format_number(own.quantile(0.95)) for own in (before, after)]
            lows = [format_number(own.quantile(0.05)) for own in (before, after)]
            return "scale", f"from {lows[0]} to {tops[0]} {there}, from {lows[1]} to {tops[1]} {here}"
    return "distribution", f"{_summarize(before)} {there}, {_summarize(after)} {here}"


def _summarize(numbers: Numbers) -> str:
    low, median, high = (format_number(numbers.quantile(share)) for share in (0.1, 0.5, 0.9))
    return f"median {median} (80% from {low} to {high})"


def _typical(column: ColumnProfile) -> str:
    if column.numbers:
        return _summarize(column.numbers)
    return counted(column.ids.sample.distinct, "distinct id") if column.ids else "no value"


def _most_changed(before: ColumnProfile, after: ColumnProfile, direction: int) -> str:
    old, new = before.ids, after.ids
    assert old and new
    return max([*old.frequent, *new.frequent], key=lambda own: direction * (new.share(own) - old.share(own)))


def _describe_labels(
    classes: list[str], before: ColumnProfile, after: ColumnProfile, there: str, here: str
) -> str:
    assert before.ids and after.ids
    number = "1" if len(classes) == 2 else _most_changed(before, after, 1)
    rates = [own.share(number) for own in (before.ids, after.ids)]
    name = classes[int(number)]
    subject = "the label rate" if name == "1" and len(classes) == 2 else f"the share of {format_id(name)}"
    return f"{subject} is {format_share(rates[0])} {there}, {format_share(rates[1])} {here}"
