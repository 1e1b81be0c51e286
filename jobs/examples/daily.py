"""Writes a generated click log as hourly files, for daily.yaml: python -m evenkeel.jobs.examples.daily FOLDER"""

import sys
from pathlib import Path

import numpy as np

from evenkeel.jobs.examples.clicks import ClickLog, write_csv

DAYS, HOURS = 4, 24


def write_days(folder: Path, rows_per_hour: int = 2000) -> None:
    """Write `day-1/00.csv` and so on, with a `_SUCCESS` for each day. New users appear as the days go by."""
    log = ClickLog(rows=DAYS * HOURS * rows_per_hour, users=1000)
    columns = log.columns()
    joins_on = np.array([int(user[1:]) for user in columns["user"]]) // 100 - 5
    for number, rows in enumerate(np.split(np.arange(log.rows), DAYS * HOURS)):
        day, hour = 1 + number // HOURS, number % HOURS
        path = folder / f"day-{day}" / f"{hour:02d}.csv"
        path.parent.mkdir(parents=True, exist_ok=True)
        write_csv({name: values[rows[joins_on[rows] <= day]] for name, values in columns.items()}, path)
        if hour == HOURS - 1:
            path.with_name("_SUCCESS").touch()


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    write_days(Path(sys.argv[1]))
