"""The help of the command line is complete, and the generated reference pages are current."""

import re
import shlex

import pytest
import typer.main

import evenkeel.jobs
import evenkeel.launcher
import evenkeel.monitor
from docs.generate import RENDERERS, cli_page, job_file_page, python_api_page
from evenkeel.launcher.cli import app
from support.common import ROOT
from support.inference import command as run_command

MAIN = typer.main.get_command(app)


@pytest.mark.parametrize("path", RENDERERS, ids=lambda path: path.name)
def test_a_generated_file_is_current(path):
    is_current = path.read_text(encoding="utf-8") == RENDERERS[path]()
    assert is_current, "Run: python -m docs.generate"


def test_the_main_help_lists_each_command_in_a_group_with_its_whole_first_line():
    groups = run_command("--help").out.partition("Getting started:")[2]
    for name, command in MAIN.commands.items():
        first_line = command.help.splitlines()[0]
        assert first_line.endswith(".")
        assert f"{name} {first_line}" in " ".join(groups.split())


@pytest.mark.parametrize("name", ["", *MAIN.commands])
def test_a_command_explains_its_parameters_and_has_examples_that_parse(name):
    command = MAIN.commands.get(name, MAIN)
    assert [own.name for own in command.params if not own.help] == []
    assert [
        own.name for own in command.params if not own.metavar and not getattr(own, "is_flag", False)
    ] == []
    _, examples = cli_page.split_help(command)
    assert examples
    printed = [line.strip() for line in run_command(*name.split(), "--help").out.splitlines()]
    for example in examples:
        assert example in printed
        words = shlex.split(example, comments=True)
        shown, *arguments = words[words.index("evenkeel") + 1 :]
        assert name in ("", shown)
        MAIN.commands[shown].make_context(shown, arguments)


def test_brackets_survive_and_a_usage_error_is_plain_text():
    assert "KIND@STEP[:RANK]" in run_command("run", "--help").out
    error = run_command("run", "job.yaml", "--fast", status=2).err
    assert error.isascii() and "\nError: No such option" in error


def test_the_source_names_each_listed_environment_variable():
    source = "".join(
        path.read_text() for part in ("launcher", "jobs", "monitor") for path in (ROOT / part).rglob("*.py")
    )
    listed = {name for names in cli_page.VARIABLES for name in names.split(", ")}
    assert [name for name in listed if f'"{name}"' not in source] == []
    # The launcher sets these two for its ranks.
    assert set(re.findall(r'"(EVENKEEL_[A-Z_]+)"', source)) - listed == {
        "EVENKEEL_LAUNCH",
        "EVENKEEL_WRITER_LEASE",
    }


def test_the_python_reference_has_each_export_and_each_public_member():
    text = python_api_page.render()
    for package in (evenkeel.launcher, evenkeel.jobs, evenkeel.monitor):
        for name in package.__all__:
            section = text.split(f"\n### {name}\n")[1].split("\n### ")[0]
            export = getattr(package, name)
            members = [*vars(export), *export.__annotations__] if isinstance(export, type) else []
            for member in members:
                assert member.startswith("_") or re.search(rf"(`|def ){member}\b", section), (
                    f"{name}.{member}"
                )


def test_the_headings_of_the_job_file_page_are_distinct():
    headings = re.findall(r"(?m)^#+ (.*)", job_file_page.render())
    assert len(headings) == len(set(headings))
