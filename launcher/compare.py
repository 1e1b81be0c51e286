"""Sets runs side by side: the metrics of the model that each leaves, and the settings in which they differ."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from evenkeel.jobs.data.cache.store import digest
from evenkeel.jobs.data.sources.exclusions import Exclusions
from evenkeel.jobs.spec.data import CACHE_KEYS
from evenkeel.jobs.spec.job import Job
from evenkeel.jobs.spec.loading import load_stored_job, read_identity
from evenkeel.jobs.stored_code import StoredCode
from evenkeel.launcher.runs.fingerprint import Settings, flatten
from evenkeel.launcher.runs.settings import find_differences, format_setting
from evenkeel.monitor.common.formatting import align_columns
from evenkeel.monitor.common.metric_names import brief_metrics, display_name, sliced_set
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.journal.reader import read_state
from evenkeel.monitor.journal.run_state import RunState

COMPARISON_FORMAT = 1
# The other sections say where a run is placed and who is told of it. They shape no model, and may hold secrets.
_SECTIONS = {"seed", "data", "model", "train", "checkpoint", "recovery", "accept"}
_MAX_VALUE_WIDTH, _DIGEST_DIGITS = 48, 12


class _Run:
    def __init__(self, path: Path) -> None:
        self.path, self.folder = path, RunFolder.existing(path)
        self.state: RunState = read_state(self.folder)
        self.evaluation = self.state.final_evaluation()
        self.identity = read_identity(self.folder)
        self.job: Job | None = load_stored_job(self.folder.job) if self.folder.identity.exists() else None

    def describe(self) -> dict[str, Any]:
        state, evaluation, summary = self.state, self.evaluation, self.state.summary()
        return {
            "run": str(self.path),
            **{key: summary[key] for key in ("name", "state", "step", "last_step", "best", "warnings")},
            "kind": self.job.model.kind if self.job else "script",
            "evaluated_step": evaluation.step if evaluation else None,
            "metrics": evaluation.metrics if evaluation else {},
            "best_by": (evaluation.chosen_by if evaluation else "") or None,
            "examples_per_second": state.examples_per_second,
            "incidents": len(state.incidents),
        }

    def settings(self, *, exclude_defaults: bool = False) -> Settings:
        """Return the job's settings, and digests of what it only names: its files and its code."""
        if self.job is None:
            return {}
        content = self.job.model_dump(
            mode="json",
            include=_SECTIONS,
            exclude={"data": set(CACHE_KEYS)},
            exclude_defaults=exclude_defaults,
        )
        settings = flatten(_number_sources(content))
        settings["train.init_from"] = self.state.parent.run if self.state.parent else None
        settings["model.code"] = StoredCode(self.folder).digest_at(math.inf)
        settings["data.content"] = digest(self._contents())[:_DIGEST_DIGITS] if self.identity else None
        settings["--exclude"] = sorted(path for own in self.state.rewinds for path in own.excluded) or None
        return settings

    def identify_rows(self, name: str) -> str | None:
        """Return what is equal for runs whose sets of this name hold the same rows and labels, if that is known."""
        if not (self.job and self.identity and self.evaluation and name in self.evaluation.metrics):
            return None
        data, contents = self.job.data, self._contents()
        masked = Exclusions.load(self.folder).masked
        rows: list[Any]
        if name in data.validation.sets:
            sources = data.validation.sets[name]
            rows = [contents.get(f"set {name}"), masked.get(f"set {name}")]
        else:
            split = data.validation.model_dump(exclude={"sets"})
            sources, seed = data.train, None if split["by_time"] else self.job.seed
            rows = [contents.get("train"), masked.get("train"), split, seed]
        return digest([rows, [source.where for source in sources], data.label.model_dump()])

    def _contents(self) -> dict[str, list[str]]:
        files = self.identity["files"] if self.identity else {}
        return {table: [content for _, content in own] for table, own in files.items()}


def compare_runs(paths: Sequence[Path]) -> dict[str, Any]:
    """Return what `--json` prints. It only reads, so the runs may be training."""
    runs = [_Run(path) for path in paths]
    described = [run.describe() for run in runs]
    launches = [{"ranks": run.state.ranks, "engine": run.state.engine} for run in runs]
    return {
        "format": COMPARISON_FORMAT,
        "runs": described,
        "settings": find_differences(launches) | _find_job_differences(runs),
        "sets_with_different_rows": [
            name
            for name in _whole_sets(described)
            if len({run.identify_rows(name) for run in runs} - {None}) > 1
        ],
    }


def format_comparison(comparison: dict[str, Any]) -> list[str]:
    runs = comparison["runs"]
    lines = align_columns(
        [
            ["run", "kind", "state", "step", "incidents"],
            *(
                [run["run"], run["kind"], run["state"], f"{run['step']:,}", f"{run['incidents']:,}"]
                for run in runs
            ),
        ]
    )
    for name in _whole_sets(runs):
        lines += ["", *_format_set(name, runs)]
        if name in comparison["sets_with_different_rows"]:
            lines.append(
                f"The runs have different rows or labels as {name}, so these metrics are not comparable."
            )
    if settings := comparison["settings"]:
        rows = [[key, *map(_shorten, values)] for key, values in settings.items()]
        lines += ["", *align_columns([["setting", *(run["run"] for run in runs)], *rows])]
    elif len(runs) > 1:
        has_scripts = any(run["kind"] == "script" for run in runs)
        lines += [
            "",
            "The settings of a script are not known." if has_scripts else "The settings do not differ.",
        ]
    warnings = [f"Warning: in {run['run']}, {own['message']}" for run in runs for own in run["warnings"]]
    return [*lines, "", *warnings] if warnings else lines


def _find_job_differences(runs: Sequence[_Run]) -> dict[str, list[Any]]:
    """Compare the runs of job files. Of a section that only some of them have, the defaults are ignored."""
    settings = [run.settings() for run in runs]
    of_jobs = [own for own in settings if own]
    chosen = {key for run in runs for key in run.settings(exclude_defaults=True)}
    return {
        key: [own.get(key) for own in settings]
        for key in find_differences(of_jobs)
        if key in chosen or key.endswith(".kind") or all(key in own for own in of_jobs)
    }


def _number_sources(value: Any) -> Any:
    """Turn each list of sections into a mapping, so that a difference is named as `--set` would name it."""
    if isinstance(value, list) and value and all(isinstance(own, dict) for own in value):
        value = {str(number): own for number, own in enumerate(value)}
    return {key: _number_sources(own) for key, own in value.items()} if isinstance(value, dict) else value


def _whole_sets(runs: Sequence[dict[str, Any]]) -> list[str]:
    names = (name for run in runs for name in run["metrics"] if not sliced_set(name, run["metrics"]))
    return list(dict.fromkeys(names))


def _format_set(name: str, runs: Sequence[dict[str, Any]]) -> list[str]:
    """Return a table of the main metrics of any of the runs, with the baseline of each that has one."""
    evaluated = [(run, run["metrics"][name]) for run in runs if name in run["metrics"]]
    shown = dict.fromkeys(
        own
        for run, values in evaluated
        for metric in (*brief_metrics(values), run["best_by"])
        for own in (metric, f"popularity_{metric}")
        if own in values
    )
    rows = [
        [run["run"], f"{run['evaluated_step']:,}", *(_format_metric(values, own) for own in shown)]
        for run, values in evaluated
    ]
    return align_columns([[name, "step", *map(display_name, shown)], *rows])


def _format_metric(values: dict[str, float | None], name: str) -> str:
    return "-" if name not in values else "undefined" if values[name] is None else f"{values[name]:.4f}"


def _shorten(value: Any) -> str:
    """Keep the end of a long value, since that is where paths differ."""
    text = " ".join(format_setting(value).split())
    return text if len(text) <= _MAX_VALUE_WIDTH else f"...{text[3 - _MAX_VALUE_WIDTH :]}"
