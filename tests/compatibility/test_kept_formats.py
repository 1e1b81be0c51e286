"""The kept run folders cover the installed release, and each version of a format that it writes.

If a test here fails before a release, run make_run_folders.py.
"""

import json
import re
from importlib.metadata import version

from support.common import ROOT
from support.compatibility import RELEASED, RELEASED_KINDS

FILES = {
    "CATALOGUE_FORMAT": "features/catalogue.json",
    "CHECKPOINT_FORMAT": "checkpoints/*/manifest.json",
    "EXCLUSIONS_FORMAT": "excluded.json",
    "FEATURES_FORMAT": "features/features.json",
    "GUARDS_FORMAT": "guards.json",
    "HISTORY_FORMAT": "history.json",
    "IDENTITY_FORMAT": "identity.json",
    "INCIDENT_FORMAT": "incidents/*/incident.json",
    "INJECTED_FORMAT": "injected.json",
    "JOB_FORMAT": "job.yaml",
    "JOURNAL_FORMAT": "events.jsonl",
    "MODEL_CODE_FORMAT": "model_code/launches.json",
    "PARENT_FORMAT": "inherited/parent.json",
    "PROFILE_FORMAT": "features/profile.json",
    "RECOVERY_FORMAT": "recovery.json",
    "SNAPSHOT_FORMAT": "snapshot.json",
    "STAGES_FORMAT": "stages.json",
    "SUMMARY_FORMAT": "summary.json",
}
# The cache is built again, and no release reads the others.
NOT_KEPT = {
    f"{name}_FORMAT"
    for name in ("CACHE", "CHECK", "COMPARISON", "EVALUATION", "EXPORT", "TARGETS", "TEXTFILE", "WEBHOOK")
}


def version_of(path):
    text = path.read_text()
    if path.suffix == ".yaml":
        return int(re.search(r"(?m)^format: (\d+)$", text)[1])
    return json.loads(text.splitlines()[0] if path.suffix == ".jsonl" else text)["format"]


def test_the_installed_release_has_kept_folders():
    assert version("evenkeel") in [release.name for release in RELEASED]


def test_each_stored_format_is_in_a_kept_folder_in_its_present_version():
    sources = [path for part in ("launcher", "jobs", "monitor") for path in (ROOT / part).rglob("*.py")]
    formats = dict(
        found for path in sources for found in re.findall(r"(?m)^(\w+_FORMAT) = (\d+)$", path.read_text())
    )
    assert formats.keys() == FILES.keys() | NOT_KEPT
    runs = [stored / "run" for stored in RELEASED + RELEASED_KINDS]
    missing = [
        f"{name} = {formats[name]}"
        for name, pattern in FILES.items()
        if int(formats[name]) not in {version_of(path) for run in runs for path in run.glob(pattern)}
    ]
    assert not missing
