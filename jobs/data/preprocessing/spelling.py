"""What the training files show about how cells are written, so that new rows and the export read them alike."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from evenkeel.jobs.data.cache.column import Column
from evenkeel.jobs.data.cache.date_order import find_date_orders
from evenkeel.jobs.data.cache.decimal_marks import find_comma_columns
from evenkeel.jobs.data.cache.tables import Table, Tables
from evenkeel.jobs.data.parsing import MISSING_WORDS, MissingStrings


@dataclass(frozen=True)
class Spelling:
    """Each field is by the name of a column. Features before format 4 stored none of it."""

    missing: dict[str, MissingStrings] = field(default_factory=dict)
    """The strings that every training file takes for missing."""
    binary: list[str] = field(default_factory=list)
    """The columns that hold their ids as bytes."""
    date_orders: dict[str, str] = field(default_factory=dict)
    comma_columns: list[str] = field(default_factory=list)
    """The columns that a training file or a side table has with a decimal comma."""

    def missing_in(self, column: Column) -> MissingStrings:
        return self.missing.get(column.name, MissingStrings())

    def to_record(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Spelling":
        missing = {
            name: MissingStrings(own["has_usual_words"], tuple(own["listed"]))
            for name, own in record.get("missing", {}).items()
        }
        return cls(
            missing, record.get("binary", []), record.get("date_orders", {}), record.get("comma_columns", [])
        )


def find_spelling(tables: Tables) -> Spelling:
    missing, binary = dict[str, MissingStrings](), set[str]()
    for table in (*tables.side_tables, tables.train):
        # A file without rows shows nothing.
        files = [file for file in table.files if file.rows]
        for column in _columns_of(table, tables):
            missing[column.name] = MissingStrings.common_to(list({f.missing_strings(column) for f in files}))
        if not all(file.options.legacy_types for file in table.files):
            binary |= {name for file in table.files for name in file.binary_columns}
    commas = find_comma_columns(
        [file for table in (tables.train, *tables.side_tables) for file in table.files]
    )
    return Spelling(missing, sorted(binary), find_date_orders(tables.train.files), commas)


def describe_new_ids(tables: Tables, spelling: Spelling, parent: Spelling) -> list[str]:
    """Name the ids such as `NA` that the files hold, and that the parent of a warm start took for missing."""
    remarks = []
    for table in (tables.train, *tables.side_tables):
        for column in (own for own in table.columns.values() if own.kind in ("id", "ids") and not own.tokens):
            if parent.missing_in(column).has_usual_words and not spelling.missing_in(column).has_usual_words:
                found = {
                    word
                    for ids in (part.dictionary(column) for part in table.parts)
                    for word in ids.filter(pc.is_in(pc.utf8_lower(ids), pa.array(MISSING_WORDS))).to_pylist()
                }
                if found:
                    remarks.append(
                        f"In {column.name}, the parent took {', '.join(sorted(found))} for missing, and this run "
                        "for an id. If it is missing, list it in the source's `missing`."
                    )
    return remarks


def _columns_of(table: Table, tables: Tables) -> Iterator[Column]:
    yield from table.columns.values()
    if table is tables.train:
        yield from (*tables.keys, *tables.labels.columns)
        for history in table.histories.values():
            yield from (history.of, history.by, history.time)
