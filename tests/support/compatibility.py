"""Helpers for released run folders, and the list of public names. `make pin` runs this file to pin new names."""

import inspect
import json
import re
import shutil
import tempfile
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import get_args, is_typeddict
from urllib.error import HTTPError

import numpy as np
import typer.main
from jsonschema import Draft202012Validator
from safetensors.numpy import load_file

import evenkeel.jobs
import evenkeel.launcher
import evenkeel.monitor
from evenkeel.jobs.debug.injections import KINDS
from evenkeel.jobs.spec.job import Job
from evenkeel.launcher.cli import app
from evenkeel.monitor.checkpoints.stored import StoredCheckpoint
from evenkeel.monitor.common.errors import EXIT_BAD_INPUT, EXIT_STATUS
from evenkeel.monitor.journal.events import Action, Cause
from evenkeel.monitor.journal.reader import read_events
from support.common import ROOT, summary_of
from support.monitoring import get, running

PINNED = ROOT / "tests/compatibility/public_names.txt"
RELEASED = sorted((ROOT / "tests/compatibility/released").iterdir())
RELEASED_KINDS = sorted((ROOT / "tests/compatibility/released_kinds").glob("*/*"))
# Another processor rounds differently. Ten steps move the weights a hundred times as far.
ROUNDING = 1e-4

_JSON_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "number", float: "number"}


def unpacked(release, folder):
    """Copies a stored run into `folder`, with its paths as if it had been made there."""
    shutil.copytree(release, folder, dirs_exist_ok=True)
    for path in filter(Path.is_file, folder.rglob("*")):
        path.write_bytes(path.read_bytes().replace(b"{{FOLDER}}", bytes(folder)))
    return folder


def newest_weights(run):
    """Returns the arrays of a run's newest checkpoint, which for a script is in its last stage."""
    checkpoint = max([*run.glob("stage-*/checkpoints/step-*")] or run.glob("checkpoints/step-*"))
    stored, arrays = StoredCheckpoint(checkpoint), load_file(checkpoint / "state.safetensors")
    in_shards = {
        name: np.empty(shape, np.float32) for name, shape in stored.shapes.items() if name not in arrays
    }
    if in_shards:
        stored.read_into(arrays := {name: array.copy() for name, array in arrays.items()} | in_shards)
    return arrays


def assert_resumed_weights(folder, last_step):
    """Fails unless the run in `folder` finished at `last_step`, with the weights that its release reached."""
    summary = summary_of(folder / "run")
    assert (summary["state"], summary["step"]) == ("finished", last_step)
    found = newest_weights(folder / "run")
    expected = load_file(folder / "resumed.safetensors")
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], rtol=0, atol=ROUNDING, err_msg=name)


def json_names(value, words=(), path=""):
    """Returns a line `PATH: TYPE` for everything in a JSON value, and `PATH = TEXT` for the keys in `words`."""
    names = {f"{path}: {_JSON_TYPES.get(type(value), 'null')}"} if path else set()
    if isinstance(value, str) and path.rpartition(".")[2] in words:
        return {f"{path} = {value}"} | names
    for item in value if isinstance(value, list) else ():
        names |= json_names(item, words, f"{path}[]")
    for key, item in value.items() if isinstance(value, dict) else ():
        names |= json_names(item, words, f"{path}.{key}" if path else key)
    return names


class PublicNames:
    """The public names of the installed Evenkeel, apart from those in its outputs.

    Each is a line `owner: fact`, so that adding a name changes no other line.
    """

    def __init__(self):
        self.all, self.required, self._values = set(), set(), defaultdict(list)
        self._python()
        self._commands()
        schema = Job.model_json_schema()
        self._keys("job", schema, schema["$defs"])
        with tempfile.TemporaryDirectory() as scratch:
            self._endpoint(Path(scratch))
        for state, status in {**EXIT_STATUS, "bad input": EXIT_BAD_INPUT}.items():
            self._add("exit status", f"{status} is {state}")
        for owner, words in {"cause": get_args(Cause), "action": get_args(Action), "--inject": KINDS}.items():
            for word in words:
                self._add(owner, word)

    def has(self, line):
        """Says whether a pinned line still holds. A choice does if its key now accepts any string or number."""
        path, _, choice = line.partition(": may be ")
        return line in self.all or any(kind.is_valid(json.loads(choice)) for kind in self._values[path])

    def _add(self, owner, fact, *, required=False, default=None):
        self.all.add(f"{owner}: {fact}")
        if required:
            self.required.add(f"{owner}: {fact}")
        elif default is not None:
            self.all.add(f"{owner}: {fact} = {default}")

    def _python(self):
        # The monitor's names were pinned first, without their package.
        exports = {name: getattr(evenkeel.monitor, name) for name in evenkeel.monitor.__all__}
        for package in (evenkeel.launcher, evenkeel.jobs):
            names = getattr(package, "__all__", ())
            exports |= {f"{package.__name__}.{name}": getattr(package, name) for name in names}
        for name, export in exports.items():
            self._add("python", name)
            if name.startswith("evenkeel.") and inspect.isclass(export):
                for base in export.__mro__[1:]:
                    if base.__module__.startswith("evenkeel") and not base.__name__.startswith("_"):
                        self._add(f"python {name}", f"is a {base.__name__}")
                for key in export.__annotations__ if is_typeddict(export) else ():
                    self._add(f"python {name}", f"[{key!r}]")
            # The manual says that making a Guard is not public. Only Evenkeel makes the classes of the other packages.
            if name != "Guard" and not (name.startswith("evenkeel.") and inspect.isclass(export)):
                self._signature(name, export)
            for member, value in vars(export).items() if inspect.isclass(export) else ():
                if not member.startswith("_") or member in ("__enter__", "__exit__"):
                    self._add(f"python {name}", f".{member}()" if inspect.isfunction(value) else f".{member}")
                    if inspect.isfunction(value) and not member.startswith("_"):
                        self._signature(f"{name}.{member}", value)

    def _signature(self, name, function):
        # An exception that adds nothing to the built-in one has no signature.
        with suppress(ValueError):
            parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
            for place, p in enumerate(parameters, 1):
                is_many = p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
                how = f"argument {place}" if p.kind == p.POSITIONAL_OR_KEYWORD else p.kind.description
                default = None if p.default is p.empty else repr(p.default)
                self._add(
                    f"python {name}()", f"{p.name}, {how}", required=not (default or is_many), default=default
                )

    def _commands(self):
        root = typer.main.get_command(app)
        for name, command in {"": root, **root.commands}.items():
            owner = f"evenkeel {name}".strip()
            self._add("command", owner)
            for place, p in enumerate(command.params, 1):
                takes = "" if getattr(p, "is_flag", False) else " VALUE"
                if p.multiple or p.nargs < 0:
                    takes += "..."
                for word in p.opts if p.opts[0].startswith("-") else [f"argument {place}"]:
                    self._add(owner, word + takes, required=p.required, default=p.default)

    def _keys(self, path, part, definitions):
        if "$ref" in part:
            part = definitions[part["$ref"].rpartition("/")[2]]
        for choice in part.get("enum", ()):
            self._add(path, f"may be {json.dumps(choice)}")
        if part.get("type") in ("string", "integer", "number"):
            self._values[path].append(Draft202012Validator(part))
        for inner in [*part.get("anyOf", ()), *part.get("oneOf", ()), *filter(None, [part.get("items")])]:
            self._keys(path, inner, definitions)
        if isinstance(part.get("additionalProperties"), dict):
            self._keys(f"{path}.NAME", part["additionalProperties"], definitions)
        if kind := part.get("properties", {}).get("kind", {}).get("const"):
            path += f"[{kind}]"
        for key, inner in part.get("properties", {}).items():
            has_default = inner.get("default") is not None and (path, key) != ("job", "format")
            default = json.dumps(inner["default"]) if has_default else None
            self._add(path, key, required=key in part.get("required", ()), default=default)
            self._keys(f"{path}.{key}", inner, definitions)

    def _endpoint(self, scratch):
        """Adds the metrics and routes that an endpoint serves while it receives the events of stored runs."""
        manual = "".join(page.read_text() for page in ROOT.glob("docs/**/*.md"))
        # Another test holds the manual's list equal to the metrics, those of rarer events included.
        for name in re.findall(r"`(evenkeel_[a-z_]+)", (ROOT / "docs/reference/prometheus.md").read_text()):
            self._add("metric", name)
        with running(scratch) as run:
            # Only a ranker's events have tasks.
            stored = [RELEASED[-1], *(own for own in RELEASED_KINDS if own.name == "ranker")]
            for event, _ in (pair for own in stored for pair in read_events(own / "run/events.jsonl")):
                run.publish(event)
                for sample in run.scrape().all:
                    self._add(f"metric {sample.name}", f"labels {', '.join(sorted(sample.labels))}")
            for route in {"/", "/view.json", *re.findall(r"`(?:GET )?(/[\w./]+)`", manual)}:
                with suppress(HTTPError):
                    get(run.url + route)
                    self._add("route", f"GET {route}")


def read_pins():
    return set(PINNED.read_text().splitlines())


def find_breaking_changes(promised, names):
    """Lists the pinned names that are gone, and new required arguments or keys of anything that is pinned."""
    owners = {line.partition(": ")[0] for line in promised}
    required = [line for line in names.required - promised if line.partition(": ")[0] in owners]
    return sorted(
        [
            *(f"gone or changed: {line}" for line in promised if not names.has(line)),
            *(f"newly required: {line}" for line in required),
        ]
    )


if __name__ == "__main__":
    before, now = read_pins(), PublicNames()
    if found := find_breaking_changes(before, now):
        raise SystemExit("\n".join(found))
    PINNED.write_text("".join(f"{line}\n" for line in sorted(before | now.all)))
    print(f"Pinned {len(now.all - before)} new names.")
