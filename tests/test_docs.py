"""The README and the manual are true: their links, job files, commands and Python."""

import json
import re
import shlex
import sys

import pytest
import typer.main
from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match
from pydantic import ValidationError

from docs.generate import SCHEMA
from evenkeel.jobs.job_file import load_job
from evenkeel.jobs.spec import yaml_parser
from evenkeel.jobs.spec.job import Job
from evenkeel.jobs.spec.loading import job_as_stored
from evenkeel.jobs.spec.models import DssmSpec
from evenkeel.launcher.cli import app
from evenkeel.monitor import InputError
from support.common import EXAMPLES, ROOT, custom_job, summary_of, train_here
from support.docs import PAGES, blocks, commands, script_names

EDITOR = Draft202012Validator(json.loads(SCHEMA.read_text()))
JOB_FILES = sorted([*EXAMPLES.rglob("*.yaml"), *ROOT.glob("deploy/**/job.yaml")])
LEAST_JOB = {
    "data": {"train": "rows.csv"},
    "model": {"kind": "dssm", "user": {"u": "id"}, "item": {"i": "id"}},
}


def parsed(text):
    return yaml_parser.parse(text, "the job").value


def objections_to(job):
    return [f"{error.json_path}: {best_match([error]).message}" for error in EDITOR.iter_errors(job)]


def over_a_job(fragment):
    if not fragment.keys() & Job.model_fields.keys():
        is_of_model = fragment.keys() & {"kind", *DssmSpec.model_fields}
        fragment = {"model": fragment if is_of_model else {"user": fragment}}
    job = LEAST_JOB | fragment
    job["data"] = LEAST_JOB["data"] | job["data"]
    if job["model"].get("kind", "dssm") == "dssm":
        job["model"] = LEAST_JOB["model"] | job["model"]
    return job


def test_the_editors_schema_is_a_valid_schema():
    Draft202012Validator.check_schema(EDITOR.schema)


def anchors_of(page):
    """GitHub makes an anchor from the letters, digits, hyphens and underscores of a heading."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_of(page):
    links = re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text())
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in links]


def test_every_link_leads_to_a_file_and_a_heading():
    broken = [
        f"{page.name} links to {target.name}#{anchor}"
        for page in PAGES
        for target, anchor in links_of(page)
        if not target.exists() or (anchor and anchor not in anchors_of(target))
    ]
    assert not broken, "\n".join(broken)


def test_the_readme_links_to_every_page():
    readme, *others = PAGES
    assert set(others) <= {target for target, _ in links_of(readme)}


def test_the_architecture_page_maps_every_package_and_names_no_other():
    page, mapped = (ROOT / "docs/design/architecture.md").read_text(), set()
    for folder, rows in re.findall(r"^\| In `(.*?)` .*\n((?:\|.*\n)+)", page, re.MULTILINE):
        first_cells = "".join(row.split("|")[1] for row in rows.splitlines())
        mapped |= {ROOT / folder / name for name in re.findall(r"`(.*?)`", first_cells)}
    packages = {
        path.parent
        for top in ("launcher", "jobs", "monitor")
        for path in ROOT.glob(f"{top}/*/**/__init__.py")
    }
    assert packages <= mapped
    assert all(path.exists() for path in mapped)


@pytest.mark.parametrize("path", JOB_FILES, ids=lambda path: str(path.relative_to(ROOT)))
def test_an_editor_accepts_each_job_file(path):
    assert not objections_to(yaml_parser.read(path).value)


def test_an_editor_accepts_the_copy_in_a_run_folder():
    assert not objections_to(parsed(job_as_stored(load_job(EXAMPLES / "clicks.yaml"))))


@pytest.mark.parametrize(
    ("is_right", "text"),
    [
        (True, "data: {train: [a.csv, {files: [b.csv, c.csv], weight: 2}], validation: 0, label: 1}"),
        (True, "data: {validation: held.csv, join: {files: items.csv, key: item}}"),
        (True, "data: {validation: {files: held.csv, delimiter: ';'}}"),
        (True, "data: {validation: {sets: {new: [a.csv, b.csv], old: c.csv}}}"),
        (True, "train: {optimizer: sgd, schedule: cosine, epochs: '${EPOCHS}'}"),
        (True, "user: {u: {kind: id, missing: -1}}"),
        (True, "cluster: {hosts: 'a:2,b:2', mpirun_args: --mca pml ucx, slurm: {time: 30}}"),
        (True, "recovery: {detectors: {drift: off}}\ncheckpoint:"),
        (False, "train: {epoch: 3}"),
        (False, "train: {epochs: three}"),
        (False, "train: {epochs: 0}"),
        (False, "train: {optimizer: adamw2}"),
        (False, "train: {optimizer: {kind: adam, learning_rat: 1}}"),
        (False, "data: {train: {file: a.csv}}"),
        (False, "data: {validation: {shar: 0.1}}"),
        (False, "data: {join: items.csv}"),
        (False, "user: {u: idd}"),
        (False, "model: {embeding_dim: 8}"),
    ],
)
def test_an_editor_judges_shorthands_and_mistakes_as_evenkeel_does(is_right, text, tmp_path, monkeypatch):
    monkeypatch.setenv("EPOCHS", "2")
    job = over_a_job(parsed(text))
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    assert EDITOR.is_valid(job) == is_right
    if is_right:
        load_job(tmp_path / "job.yaml")
    else:
        with pytest.raises(InputError):
            load_job(tmp_path / "job.yaml")


@pytest.mark.parametrize("block", blocks("yaml"), ids=str)
def test_a_yaml_block_is_a_job_or_a_part_of_one(block):
    assert not objections_to(over_a_job(parsed(block.text)))
    fragment = parsed(re.sub(r"\$\{\w+\}", "http://localhost/variable", block.text))
    try:
        Job.model_validate({"name": "shown"} | over_a_job(fragment))
    except ValidationError as error:
        # A rule between sections cannot be judged on some of them.
        if {"data", "model"} <= fragment.keys() or any(found["loc"] for found in error.errors()):
            raise


def complaint_about(words, *, is_whole):
    """A sentence may name a command without its arguments, or give them as `[--port PORT]`."""
    root = typer.main.get_command(app)
    name, *words = [re.sub(r"^[A-Z]+$", "1", word.strip("[]")) for word in words]
    if name in ("--help", "--version"):
        return None
    if name not in root.commands:
        return f"there is no command {name}"
    try:
        root.commands[name].make_context(name, words)
    except typer.Exit:
        return None
    # Typer does not export the base class of its usage errors.
    except Exception as error:
        return error.format_message() if is_whole or type(error).__name__ != "MissingParameter" else None
    return None


def test_every_command_that_is_shown_is_understood():
    faults = [
        f"{shown}: evenkeel {shlex.join(words)}: {complaint}"
        for shown, words in commands()
        if (complaint := complaint_about(words, is_whole=shown.language != "inline"))
    ]
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize(
    "wrong", ["train job.yaml", "run job.yaml --rank 2", "run", "submit job.yaml --to pbs"]
)
def test_a_wrong_command_would_be_noticed(wrong):
    assert complaint_about(wrong.split(), is_whole=True)


@pytest.mark.parametrize("block", blocks("python"), ids=str)
def test_a_python_block_runs(block, tmp_path, monkeypatch):
    if "def build(" in block.text:
        above = [shown for shown in blocks("yaml") if shown.page == block.page and shown.line < block.line]
        model = over_a_job(parsed(above[-1].text))["model"]
        job = custom_job(tmp_path, block.text, model["features"], output=model.get("output", "logit"))
        assert train_here(job, tmp_path / "run", "train.max_steps=3")["state"] == "finished"
        return
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py"])
    names = script_names()
    exec("from evenkeel.monitor import ModelGuard", names)
    exec(compile(block.text, str(block), "exec"), names)
    if "ModelGuard(" in block.text:
        assert summary_of(tmp_path / "runs/train")["step"] >= 3
