"""Warm starts: checks the parent run that `train.init_from` names, and picks its checkpoint."""

import re
from contextlib import suppress
from pathlib import Path

from evenkeel.jobs.data.cache.store import digest
from evenkeel.jobs.spec.job import Job
from evenkeel.launcher.runs.fingerprint import (
    FEATURES_KEY,
    changed_settings,
    model_settings,
    read_fingerprint,
)
from evenkeel.monitor.checkpoints import format as checkpoint_format
from evenkeel.monitor.checkpoints.parent import Parent, ParentFiles
from evenkeel.monitor.checkpoints.selection import choose_checkpoint
from evenkeel.monitor.checkpoints.stored import StoredCheckpoint
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.formatting import list_rows
from evenkeel.monitor.common.retries import exists
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.journal.reader import read_state

# These say how a model is trained, or how its input is read, and leave the meaning of its weights alone.
_CHANGEABLE_SETTING = re.compile(
    r"model\.(dropout|loss|negatives.*|temperature|margin|negative_weight|log_q|top_k|user_id|item_id|window|vocabulary_size)"
    r"|model\.(exclude_seen|rank_new_items|max_age_runs|store_catalogue)"
    r"|model\.adversary\.(strength|schedule|ramp_steps)"
    r"|model\..+\.(columns?|separator|weights|missing|min_count|vocabulary_size|max_length|pretrained)"
    r"|model\..+\.(evict_after_runs|unknown_rate|serving_value|mask)"
    # The data layer compares the tasks, and knows what may be added.
    r"|model\.tasks.*"
)


def resolve_parent(job: Job) -> tuple[Parent, Path]:
    """Return the parent of a new run and the checkpoint to start from, or raise `InputError`."""
    assert job.train.init_from
    try:
        folder = RunFolder.existing(Path(job.train.init_from).resolve())
        _require_finished_run(folder)
        _require_compatible_model(folder, job)
        return _describe_parent(folder, job.train.init_from)
    except InputError as error:
        raise InputError(f"train.init_from: {error}") from None


def with_feature_order_of(folder: RunFolder, job: Job) -> Job:
    """Order the job's features as the run does, with new ones last, so that weights only grow at their end."""
    # A folder that is no run is reported where its checkpoint is chosen.
    with suppress(InputError):
        return job.with_feature_order(read_fingerprint(folder)["settings"].get(FEATURES_KEY, ()))
    return job


def diff_parent(job: Job, folder: RunFolder) -> list[str]:
    """Say if a resume names another parent. The old one may have moved or gone, and a link may lead elsewhere."""
    stored, named = ParentFiles(folder).parent(), job.train.init_from
    before = stored and stored.named_as
    if before == named:
        return []
    if stored and named:
        try:
            if _describe_parent(RunFolder.existing(Path(named)), named)[0].digest == stored.digest:
                return []
        except InputError:
            return []
    return [f"train.init_from was {before}, and is now {named}"]


def _describe_parent(folder: RunFolder, named_as: str) -> tuple[Parent, Path]:
    choice, grandparent = choose_checkpoint(folder), ParentFiles(folder).parent()
    try:
        checksums = checkpoint_format.read_manifest(choice.path)["checksums"]
        StoredCheckpoint(choice.path).open_files()
    except checkpoint_format.DamagedCheckpoint as error:
        raise InputError(f"{choice.path} is damaged: {error}.") from None
    parent = Parent(
        run=str(folder.path),
        named_as=named_as,
        step=choice.step,
        taken=choice.phrase,
        digest=digest(checksums),
        updates=choice.step + (grandparent.updates if grandparent else 0),
    )
    return parent, choice.path


def _require_finished_run(folder: RunFolder) -> None:
    if not exists(folder.identity):
        raise InputError(f"{folder.path} is the run of a script, and not of a job file.")
    state = read_state(folder)
    if state.state == "finished":
        return
    if state.ending and state.state == "rejected":
        problem = f"was rejected ({state.ending.message}). Start from the last run that was accepted"
    elif state.state == "running":
        problem = "is still running. Wait for it, or start from an earlier run"
    else:
        problem = f"has not finished: its state is {state.state}. Resume it, or start from an earlier run"
    raise InputError(f"{folder.path} {problem}.")


def _require_compatible_model(folder: RunFolder, job: Job) -> None:
    """Compare the model settings. What only the built model shows, as for a custom one, the ranks check."""
    stored, settings = read_fingerprint(folder)["settings"], model_settings(job)
    # A feature may be new, but an inherited one must stay in its part of the model.
    inherited = {name for part in stored.get(FEATURES_KEY, ()) for name in part}
    settings[FEATURES_KEY] = [[name for name in part if name in inherited] for part in job.feature_order]
    found = [
        f"{key} is {there} there and {here} here"
        for key, there, here in changed_settings(stored, settings)
        if not _CHANGEABLE_SETTING.fullmatch(key)
    ]
    if found:
        heading = f"the model of {folder.path} does not fit this one:"
        raise InputError("\n".join([heading, *list_rows(found), "Undo that, or start without it."]))
