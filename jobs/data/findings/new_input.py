"""Compares the input of `predict` and `evaluate` with the rows that the model was trained on."""

from evenkeel.jobs.data.artifacts.features import StoredFeatures
from evenkeel.jobs.data.cache.tables import Tables
from evenkeel.jobs.data.findings.checks import check_sample
from evenkeel.jobs.data.findings.columns import Comparison
from evenkeel.jobs.data.findings.reference import load_reference
from evenkeel.jobs.data.findings.table import ProfiledTable
from evenkeel.jobs.data.findings.wording import Found
from evenkeel.monitor.journal.events import DataFinding


def check_input(stored: StoredFeatures, tables: Tables) -> list[DataFinding]:
    """Return the findings in the input and in its side tables. A run without a profile gives none."""
    reference, findings = load_reference(stored.folder), []
    for table in tables.all if reference else ():
        assert reference
        profiled = ProfiledTable(table, tables, stored.label_encoder)
        is_side = table in tables.side_tables
        candidates = [own for name, own in reference.tables.items() if (name != "train") == is_side]
        if not profiled.roles or not candidates:
            continue
        usual = max(candidates, key=lambda own: len(own.columns.keys() & profiled.roles.keys()))
        found = check_sample(profiled, Comparison(usual, "in training", is_sample=True))
        if not is_side and _is_one_request(profiled, found):
            found = [own for own in found if own.kind in ("missing", "outlier", "scale")]
        findings += [own.as_finding(profiled) for own in found]
    return findings


def _is_one_request(table: ProfiledTable, found: list[Found]) -> bool:
    """One user's candidates, or one item's users, are a common input. Half of its columns are constant by design."""
    return any(
        own.kind == "constant" and (column := table.total.columns[own.column]).ids and not column.variety
        for own in found
    )
