"""Released run folders, and the public names of this Evenkeel. Run it to pin those that are new: make pin"""

import inspect
import json
import re
import shutil
import tempfile
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import get_args
from urllib.error import HTTPError

import typer.main
from jsonschema import Draft202012Validator

import evenkeel.monitor
from evenkeel.jobs.debug.injections import KINDS
from evenkeel.jobs.spec.job import Job
from evenkeel.launcher.cli import app
from evenkeel.monitor.common.errors import EXIT_BAD_INPUT, EXIT_STATUS
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.journal.events import Action, Cause
from evenkeel.monitor.journal.reader import read_events, read_state
from support.common import ROOT
from support.monitoring import get, running

PINNED = ROOT / "tests/compatibility/public_names.txt"
RELEASED = sorted((ROOT / "tests/compatibility/released").iterdir())


def unpacked(release, folder):
    """A copy, as if it had been made in `folder`."""
    shutil.copytree(release, folder, dirs_exist_ok=True)
    for path in filter(Path.is_file, folder.rglob("*")):
        path.write_bytes(path.read_bytes().replace(b"{{FOLDER}}", bytes(folder)))
    return folder


class Names:
    """Each is a line `owner: fact`, so small that an addition changes no other line."""

    def __init__(self):
        self.all, self.required, self._values = set(), set(), defaultdict(list)
        self._python()
        self._commands()
        schema = Job.model_json_schema()
        self._keys("job", schema, schema["$defs"])
        with tempfile.TemporaryDirectory() as scratch:
            self._endpoint(Path(scratch))
        for release in RELEASED:
            self._summary("summary", read_state(RunFolder(release / "run")).summary())
        for state, status in {**EXIT_STATUS, "bad input": EXIT_BAD_INPUT}.items():
            self._add("exit status", f"{status} is {state}")
        for owner, words in {"cause": get_args(Cause), "action": get_args(Action), "--inject": KINDS}.items():
            for word in words:
                self._add(owner, word)

    def has(self, line):
        """A choice also stays if its key has come to take any word or number."""
        path, _, choice = line.partition(": may be ")
        return line in self.all or any(kind.is_valid(json.loads(choice)) for kind in self._values[path])

    def _add(self, owner, fact, *, required=False, default=None):
        self.all.add(f"{owner}: {fact}")
        if required:
            self.required.add(f"{owner}: {fact}")
        elif default is not None:
            self.all.add(f"{owner}: {fact} = {default}")

    def _python(self):
        for name in evenkeel.monitor.__all__:
            export = getattr(evenkeel.monitor, name)
            self._add("python", name)
            # The manual says that making a Guard is not public.
            if name != "Guard":
                self._signature(name, export)
            for member, value in vars(export).items() if inspect.isclass(export) else ():
                if not member.startswith("_") or member in ("__enter__", "__exit__"):
                    self._add(f"python {name}", f".{member}{'()' * inspect.isfunction(value)}")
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
                takes = " VALUE" * (not getattr(p, "is_flag", False)) + "..." * (p.multiple or p.nargs < 0)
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
        """What a real one serves while the newest release's journal is played to it."""
        manual = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
        # Another test holds the manual's list equal to the metrics, those of rarer events included.
        for name in re.findall(r"`(evenkeel_[a-z_]+)", (ROOT / "docs/monitoring.md").read_text()):
            self._add("metric", name)
        with running(scratch) as run:
            for event, _ in read_events(RELEASED[-1] / "run/events.jsonl"):
                run.publish(event)
                for sample in run.scrape().all:
                    self._add(f"metric {sample.name}", f"labels {', '.join(sorted(sample.labels))}")
            for route in {"/", "/view.json", *re.findall(r"`(?:GET )?(/[\w./]+)`", manual)}:
                with suppress(HTTPError):
                    get(run.url + route)
                    self._add("route", f"GET {route}")

    def _summary(self, path, value):
        for item in value if isinstance(value, list) else ():
            self._summary(path, item)
        for key, item in value.items() if isinstance(value, dict) else ():
            self._add(path, key)
            self._summary(f"{path}.{key}", item)


def pinned():
    return set(PINNED.read_text().splitlines())


def broken(promised, names):
    """Pinned names that are gone, and what is newly required of callers of a pinned function, command or section."""
    owners = {line.partition(": ")[0] for line in promised}
    demands = [line for line in names.required - promised if line.partition(": ")[0] in owners]
    return sorted(
        [
            *(f"gone or changed: {line}" for line in promised if not names.has(line)),
            *(f"newly required: {line}" for line in demands),
        ]
    )


if __name__ == "__main__":
    before, now = pinned(), Names()
    if found := broken(before, now):
        raise SystemExit("\n".join(found))
    PINNED.write_text("".join(f"{line}\n" for line in sorted(before | now.all)))
    print(f"Pinned {len(now.all - before)} new names.")
