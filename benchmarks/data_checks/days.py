"""Findings on clean days, and faults that are named rightly. docs/design/accuracy.md has the method.

python -m benchmarks.data_checks.days [--first-seed 1000] [--sites 10] [--days 10]
"""

import argparse
import shutil
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

from benchmarks.data_checks.chain import check_day
from benchmarks.data_checks.faults import Fault, plant_fault
from benchmarks.data_checks.site import Hour, Site, job_of_day, write_day
from evenkeel.monitor.journal.events import DataFinding


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--sites", type=int, default=10)
    parser.add_argument("--days", type=int, default=10, help="of each site; the first has no parent")
    options = parser.parse_args()
    tally: Counter[str] = Counter()
    for seed in range(options.first_seed, options.first_seed + options.sites):
        with tempfile.TemporaryDirectory() as folder:
            tally += _check_site(seed, options.days, Path(folder))
    days = options.sites * options.days
    print(f"{days} clean days: {tally['false']} findings")
    print(f"{days} days with a fault: {tally['rejected']} rejected, {tally['right']} named rightly")
    print(f"other findings on those days: {tally['other']}")


def _check_site(seed: int, days: int, folder: Path) -> Counter[str]:
    """Check each day twice from the last accepted run: as it is, and with a fault."""
    site, rng, tally, parent = Site(seed), np.random.default_rng([seed, 1 << 20]), Counter[str](), None

    def findings_of(hours: list[Hour], name: str) -> list[DataFinding]:
        job = job_of_day(write_day(hours, folder / "logs" / name), folder / "cache")
        found = check_day(job, folder / name, parent).findings
        shutil.rmtree(folder / "logs" / name)
        return found

    for day in range(days):
        hours = site.day(day)
        fault, broken = plant_fault(rng, hours)
        found = findings_of(broken, f"broken-{day}")
        right = [finding for finding in found if _is_right(finding, fault, hours)]
        tally.update(rejected=bool(found), right=bool(right), other=len(found) - len(right))
        if not right or len(found) > 1:
            print(
                f"site {seed}, day {day}, {'also' if right else 'MISSED'}: {fault}", *_lines(found), sep="\n"
            )
        if found := findings_of(hours, f"clean-{day}"):
            print(f"site {seed}, day {day}, CLEAN:", *_lines(found), sep="\n")
        else:
            parent = folder / f"clean-{day}"
        tally.update(false=len(found))
    return tally


def _is_right(finding: DataFinding, fault: Fault, hours: list[Hour]) -> bool:
    """The kind, the column and the first file must all be right. A tiny file at the start may go either way."""
    named = int(Path(finding.file or "").stem)
    between = range(min(named, fault.first_hour), max(named, fault.first_hour))
    is_first = all(len(hours[hour]["click"]) < 60 for hour in between)
    return (finding.kind, finding.column) == (fault.kind, fault.column) and is_first


def _lines(findings: list[DataFinding]) -> list[str]:
    return [f"    {finding.describe()}" for finding in findings]


if __name__ == "__main__":
    main()
