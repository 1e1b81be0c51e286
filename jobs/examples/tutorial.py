"""Writes the partitioned click log of docs/tutorial.md: python -m evenkeel.jobs.examples.tutorial FOLDER"""

import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from evenkeel.jobs.examples.clicks import ClickLog

_DAYS = ("2026-03-01", "2026-03-02", "2026-03-03")
_FILES_A_DAY, _ROWS_A_FILE = 4, 15_000
_FILE_IN_CENTS = ("2026-03-03", 3)


def write_log(folder: Path) -> None:
    """Write `dt=DAY/part-N.parquet` for three days. The last file has its prices in cents by mistake."""
    files = [(day, part) for day in _DAYS for part in range(_FILES_A_DAY)]
    columns = ClickLog(rows=len(files) * _ROWS_A_FILE).columns()
    del columns["history"]
    for number, (day, part) in enumerate(files):
        rows = {name: values[number * _ROWS_A_FILE :][:_ROWS_A_FILE] for name, values in columns.items()}
        if (day, part) == _FILE_IN_CENTS:
            rows["price"] = (100 * rows["price"]).round()
        path = folder / f"dt={day}" / f"part-{part}.parquet"
        path.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(rows), path)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    write_log(Path(sys.argv[1]))
