"""The numbers behind the charts by file, as JSON: rows, the label rate, and each feature's drift."""

from itertools import takewhile

from evenkeel.monitor.journal.events import DataChecked, DataFinding, FeatureStats
from evenkeel.monitor.page.charts import Json, rounded

_ROW_KINDS, _LABEL_KINDS = ("row_count", "duplicates"), ("label_rate",)


def build_file_data(check: DataChecked | None) -> Json | None:
    """Each series has a value for each file, and `flagged`: the positions of the files that a finding concerns.

    Features with a finding come first, and then those that drift furthest.
    """
    if check is None or not check.files:
        return None
    paths = [stats.file for stats in check.files]
    findings = [finding for finding in check.findings if not finding.waived]

    def series(values: list[float | None], about: list[DataFinding]) -> Json:
        named = {path for finding in about for path in finding.files or paths}
        return {"values": values, "flagged": [at for at, path in enumerate(paths) if path in named]}

    features: list[Json] = []
    for name in dict.fromkeys(name for stats in check.files for name in stats.drift):
        drift = [round(stats.drift[name], 3) if name in stats.drift else None for stats in check.files]
        overall = check.features.get(name) or FeatureStats()
        features.append(
            {"name": name, "missing": overall.missing_ratio, "unknown": overall.unknown_ratio}
            | series(
                drift, [finding for finding in findings if finding.column in (overall.columns or [name])]
            )
        )
    features.sort(key=lambda one: (not one["flagged"], -max(value or 0 for value in one["values"])))
    folder = _common_folder(paths)
    return {
        "folder": folder,
        "names": [path.removeprefix(f"{folder}/") for path in paths],
        "rows": series(
            [stats.rows for stats in check.files], [one for one in findings if one.kind in _ROW_KINDS]
        ),
        "label_rate": series(
            rounded([stats.label_rate for stats in check.files]),
            [one for one in findings if one.kind in _LABEL_KINDS],
        ),
        "features": features,
    }


def _common_folder(paths: list[str]) -> str:
    """Return the folder that holds all the files. They may be URLs, whose `//` the path functions would change."""
    levels = zip(*(path.split("/")[:-1] for path in paths), strict=False)
    return "/".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))
