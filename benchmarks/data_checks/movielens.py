"""The findings on real drift: MovieLens "latest small", cut by time into periods of equally many ratings.

python -m benchmarks.data_checks.movielens FOLDER [--periods 10] [--files 1]
"""

import argparse
import tempfile
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pyarrow.csv
import pyarrow.parquet

from benchmarks.data_checks.chain import check_day


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="holds ratings.csv and movies.csv")
    parser.add_argument("--periods", type=int, default=10)
    parser.add_argument("--files", type=int, default=1, help="for each period")
    options = parser.parse_args()
    ratings = pyarrow.csv.read_csv(options.folder / "ratings.csv").sort_by("timestamp")
    with tempfile.TemporaryDirectory() as name:
        folder, parent = Path(name), None
        for number, rows in enumerate(np.array_split(np.arange(len(ratings)), options.periods), 1):
            (logs := folder / f"period-{number}").mkdir()
            for part, own in enumerate(np.array_split(rows, options.files)):
                pyarrow.parquet.write_table(ratings.take(own), logs / f"{part:02}.parquet")
            job = {
                "data": {
                    "train": str(logs),
                    "join": {"files": str((options.folder / "movies.csv").absolute()), "key": "movieId"},
                    "label": {"column": "rating", "at_least": 4},
                    "validation": {"share": 0.1, "by_time": "timestamp"},
                    "cache": "cache",
                },
                "model": {
                    "kind": "dssm",
                    "user": {"userId": "id"},
                    "item": {"movieId": "id", "genres": {"kind": "ids", "separator": "|"}},
                },
            }
            report = check_day(job, folder / f"run-{number}", parent)
            parent, profile = folder / f"run-{number}", report.profile()["train"]
            first, last = (
                datetime.fromtimestamp(ratings["timestamp"][n].as_py(), UTC) for n in rows[[0, -1]]
            )
            users = profile["columns"]["userId"]["distinct"]
            print(f"{first:%Y-%m} to {last:%Y-%m}: {users} users, {profile['label_rate']:.0%} liked")
            for finding in report.findings:
                print(f"    {finding.describe()}")


if __name__ == "__main__":
    main()
