"""Checks one day's data as a run does before it trains, and leaves what the next day needs of it."""

from pathlib import Path
from typing import Any

import yaml

from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.data.findings.report import DataReport
from evenkeel.jobs.job_file import load_job
from evenkeel.monitor.common.run_folder import RunFolder


def check_day(
    content: dict[str, Any], run: Path, parent: Path | None = None, unread_files: int = 0
) -> DataReport:
    """Relative paths in the job's `content` start from the folder that holds `run`."""
    run.mkdir(parents=True)
    job_file = run.with_name(f"{run.name}.yaml")
    job_file.write_text(yaml.safe_dump(content, sort_keys=False))
    job = load_job(job_file)
    data = Dataset(job.inheriting_from(parent))
    report = DataReport(job, data, parent, unread_files={"train": unread_files})
    data.store_features(RunFolder(run).features)
    report.store(RunFolder(run))
    return report
