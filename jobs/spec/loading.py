"""Applies `--set` overrides and environment variables, and writes and reads a run's copy of its job."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from evenkeel.jobs.spec import yaml_parser
from evenkeel.jobs.spec.data import Files, FrozenListing, Validation, is_share_as_text
from evenkeel.jobs.spec.job import Job
from evenkeel.jobs.spec.paths import expand_home, is_url
from evenkeel.jobs.spec.validation_errors import format_validation_error
from evenkeel.jobs.spec.yaml_parser import Document, KeyPath
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.retries import exists
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.common.storage import intact_path, read_record
from evenkeel.monitor.common.text_decoding import LEGACY_ENCODING

IDENTITY_FORMAT = 1

_Schema = TypeVar("_Schema", bound=BaseModel)

_VARIABLE = re.compile(r"\$(\$?)\{(\w+)\}")


def load_overrides(schema: type[_Schema], overrides: Sequence[str], flag: str = "--set") -> _Schema:
    """Validate settings that come from the command line alone. Errors name `flag`."""
    document = Document(flag, {}, {(): 1}, flag=flag)
    overridden = {apply_override(document, override) for override in overrides}
    try:
        return schema.model_validate(expand_variables(document, document.value, ()))
    except ValidationError as error:
        raise InputError(format_validation_error(error, schema, document, overridden)) from None


def job_as_stored(job: Job) -> str:
    """Return the job as YAML, with every default filled in and without the alert URLs, which can hold a secret."""
    content = job.model_dump(mode="json", exclude={"alerts"}, exclude_none=True)
    return yaml.dump(content, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def load_stored_job(path: Path) -> Job:
    """Read what `job_as_stored` wrote. Its variables were expanded once, and are not again.

    `train.init_from` leads to the run's own copy of its parent, whose folder may be gone.
    """
    document = yaml_parser.read(intact_path(path))
    try:
        job = Job.model_validate(document.value)
    except ValidationError as error:
        raise InputError(format_validation_error(error, Job, document, set())) from None
    folder = RunFolder(path.absolute().parent)
    job = as_run_began(job, read_identity(folder))
    return job.inheriting_from(folder.inherited) if job.train.init_from else job


def read_identity(folder: RunFolder) -> dict[str, Any] | None:
    """Return the run's `identity.json`, or None if there is none. It raises `InputError` if that is damaged."""
    if not exists(folder.identity):
        return None
    advice = (
        "Restore it from a backup, or start a new run with another --run-dir. If you remove it, the model can "
        "still be used, but files are read with this release's defaults, which may not be those that it trained with."
    )
    return read_record(folder.identity, IDENTITY_FORMAT, advice)


def as_run_began(job: Job, identity: dict[str, Any] | None) -> Job:
    """Return the job so that it finds and reads its files as its run first did, whichever release began that."""
    if identity is None:
        return job
    defaults: dict[str, Any] = {}
    if identity.get("legacy_encoding", True):
        defaults["encoding"] = LEGACY_ENCODING
    if identity.get("legacy_types", True):
        defaults["legacy_types"] = True
    frozen = FrozenListing(identity.get("legacy_listing", True), identity.get("delta_versions", {}))

    def restore(source: Files) -> Files:
        update = {key: getattr(source, key) or value for key, value in defaults.items()}
        return source.model_copy(update=update).with_frozen_listing(frozen)

    return job.model_copy(update={"data": job.data.with_sources(restore)})


class _Dumper(yaml.SafeDumper):
    """Quotes text such as `1e3`, which PyYAML takes for text and our reader for a number."""


_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+._0-9eE]+$"), list("-+.0123456789"))


def apply_override(document: Document, override: str) -> KeyPath:
    name, equals, text = override.partition("=")
    keys = name.strip().split(".")
    if not equals or not all(keys):
        raise InputError(f"{document.flag} {override}: write it as KEY=VALUE, such as train.epochs=2.")
    value = yaml_parser.parse(text, f"{document.flag} {name}").value
    path: list[str | int] = []
    parent = document.value
    for depth, key in enumerate(keys):
        if isinstance(parent, list) and not (key.isdecimal() and int(key) < len(parent)):
            raise InputError(
                f"{document.flag} {name}: {'.'.join(keys[:depth])} is a list; its items are 0 to {len(parent) - 1}."
            )
        step: Any = int(key) if isinstance(parent, list) else key
        path.append(step)
        if depth == len(keys) - 1:
            parent[step] = _resolve_paths(value) if _is_path(keys) else _resolve_nested_paths(value, keys)
            break
        child = parent[step] if isinstance(parent, list) else parent.get(step)
        if not isinstance(child, dict | list):
            parent[step] = child = _expand_shorthand(child, path, keys[depth + 1])
        parent = child
    return tuple(path)


def _expand_shorthand(value: Any, path: list[str | int], next_key: str) -> dict[str, Any]:
    """Expand a shorthand such as `optimizer: adam` into its mapping, when --set reaches inside it."""
    if path == ["data", "validation"]:
        if isinstance(value, int | float) or is_share_as_text(value):
            return {"share": value} if next_key in Validation.model_fields else {}
        if next_key in Validation.model_fields:
            return {}
    if not isinstance(value, str):
        return {}
    if path[:2] == ["model", "tasks"]:
        return {"label" if len(path) == 3 else "column": value}
    is_column = path == ["data", "label"] or path[:2] == ["data", "slices"]
    return {"column" if is_column else "files" if path[0] == "data" else "kind": value}


def _is_path(keys: list[str]) -> bool:
    named = [key for key in keys if not key.isdecimal()]
    if named[:1] == ["model"]:
        return named == ["model", "file"] or (len(named) > 2 and named[-1] == "pretrained")
    if named[:1] != ["data"]:
        return named in (["train", "init_from"], ["cluster", "hostfile"])
    return named[-1] in ("train", "join", "validation", "cache", "files", "sets") or named[-2:-1] == ["sets"]


def _resolve_nested_paths(value: Any, keys: list[str]) -> Any:
    """Resolve the paths inside a whole section or feature, as in `--set train={init_from: runs/a}`."""
    if not isinstance(value, dict) or keys[0] not in ("model", "train", "cluster"):
        return value
    return {
        key: _resolve_paths(item)
        if isinstance(item, str) and _is_path([*keys, str(key)])
        else _resolve_nested_paths(item, [*keys, str(key)])
        for key, item in value.items()
    }


def _resolve_paths(value: Any) -> Any:
    if isinstance(value, str):
        is_no_path = value.startswith("${") or is_share_as_text(value) or is_url(value)
        return value if is_no_path else str(expand_home(value).absolute())
    if isinstance(value, list):
        return [_resolve_paths(item) for item in value]
    if isinstance(value, dict):
        others = value.keys() - {"files"} if "files" in value else {"by_time", "by_group"}
        return {k: v if k in others else _resolve_paths(v) for k, v in value.items()}
    return value


def expand_variables(document: Document, value: Any, path: KeyPath) -> Any:
    def look_up(variable: re.Match[str]) -> str:
        if variable[1]:
            return variable[0][1:]
        if variable[2] not in os.environ:
            place = (
                f"{document.where}, line {document.lines[path]}"
                if path in document.lines
                else document.flag
                if document.lines
                else document.where
            )
            raise InputError(f"{place}: {'.'.join(map(str, path))}: the variable {variable[2]} is not set.")
        return os.environ[variable[2]]

    if isinstance(value, dict):
        # A section with nothing under it, as when its keys are commented out, takes its defaults.
        kept = {key: item for key, item in value.items() if item is not None or path}
        return {key: expand_variables(document, item, (*path, key)) for key, item in kept.items()}
    if isinstance(value, list):
        return [expand_variables(document, item, (*path, index)) for index, item in enumerate(value)]
    return _VARIABLE.sub(look_up, value) if isinstance(value, str) else value
