"""The reference of the command line, from the commands' own help."""

import inspect
import textwrap
from collections.abc import Iterator
from typing import Any

import typer.main

from docs.generate.markdown import fenced, link_to, page, table
from evenkeel.launcher.cli import GROUPS, app

INTRODUCTION = """\
This page lists every command with its arguments and options. Each command prints its own part with `--help`, and
`evenkeel --version` prints the release. [Runs](runs.md) explains the exit statuses, and [the job file](job-file.md)
lists the keys that `--set` takes."""

VARIABLES = {
    "EVENKEEL_CACHE": "The folder for prepared data, unless the job sets `data.cache`.",
    "XDG_CACHE_HOME": "Without `EVENKEEL_CACHE`, the cache is `evenkeel/` in this folder. The default is `~/.cache`.",
    "EVENKEEL_STORAGE_RETRY_SECONDS": "How long a failed operation on [storage](storage.md) is retried.",
    "AWS_ENDPOINT_URL_S3, AWS_ENDPOINT_URL": "The address of an S3-compatible store, for `s3://` URLs.",
    "AWS_REGION, AWS_DEFAULT_REGION": "The region of S3 buckets.",
    "CUDA_VISIBLE_DEVICES": "The GPUs that the ranks of a host may use.",
    "TF_DETERMINISTIC_OPS": "`0` lets TensorFlow use GPU kernels that are not deterministic.",
    "MPI4PY_LIBMPI": "The MPI library to load. See [installing](../how-to/install.md).",
    "CXX, MPICXX": "The C++ compiler and MPI's compiler wrapper, for `evenkeel install-horovod`.",
}


def split_help(command: Any) -> tuple[list[str], list[str]]:
    """Return the paragraphs of a command's description, and its examples."""
    description, _, examples = inspect.cleandoc(command.help).partition("\b\nExamples:\n")
    return description.strip().split("\n\n"), textwrap.dedent(examples).splitlines()


def is_option(parameter: Any) -> bool:
    return parameter.param_type_name == "option"


def format_name(parameter: Any) -> str:
    if not is_option(parameter):
        return parameter.metavar
    flags = ", ".join([*sorted(parameter.opts, key=len), *parameter.secondary_opts])
    return flags if parameter.is_flag else f"{flags} {parameter.metavar}"


def format_default(parameter: Any) -> str:
    if parameter.required:
        return "required"
    if isinstance(parameter.show_default, str):
        return f"`{parameter.show_default}`"
    if parameter.default is True:
        return f"`{parameter.opts[0]}`"
    return "" if parameter.default is None or parameter.default is False else f"`{parameter.default}`"


def format_command(name: str, command: Any) -> Iterator[str]:
    paragraphs, examples = split_help(command)
    arguments = [own for own in command.params if not is_option(own)]
    options = [own for own in command.params if is_option(own)]
    usage = ["evenkeel", name, *(format_name(own) for own in options if own.required)]
    if options:
        usage.append("[OPTIONS]")
    yield f"### evenkeel {name}"
    yield fenced("text", " ".join([*usage, *map(format_name, arguments)]))
    yield from paragraphs
    for title, parameters in (("Argument", arguments), ("Option", options)):
        rows = [[f"`{format_name(own)}`", format_default(own), own.help] for own in parameters]
        yield table([title, "Default", "Meaning"], rows)
    yield fenced("sh", "\n".join(examples))


def render() -> str:
    commands = typer.main.get_command(app).commands
    contents, blocks = [], []
    for title in GROUPS:
        names = [name for name, command in commands.items() if command.rich_help_panel == title]
        contents.append([link_to(title), ", ".join(link_to(f"evenkeel {name}", name) for name in names)])
        blocks += [
            f"## {title}",
            *(block for name in names for block in format_command(name, commands[name])),
        ]
    variables = [[f"`{names.replace(', ', '`, `')}`", meaning] for names, meaning in VARIABLES.items()]
    blocks += ["## Environment variables", table(["Variable", "Meaning"], variables)]
    return page("The command line", [INTRODUCTION, table(["Group", "Commands"], contents), *blocks])
