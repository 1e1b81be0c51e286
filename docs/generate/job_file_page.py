"""The reference of the job file, from the job's classes and the docstrings of their fields."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from docs.generate.markdown import link_to, page, table
from evenkeel.jobs.spec.job import Job

INTRODUCTION = """\
This page lists every key of a job file, with its default. Only `data` and `model` are required.

- Paths are relative to the job file. On the command line they are relative to the working directory.
- `--set a.b=VALUE` overrides a key, and `${NAME}` is an environment variable, which must be set.
- `1e-3` is a number, and `off` is a word. An unknown key is an error, which gives its line and the nearest valid key.
- A section that has a `kind`, `files` or `column` can be written as that value alone: `optimizer: sgd`.
  So `--set data.train=FILE` replaces the whole source, and `--set data.train.files=FILE` keeps its other keys.
- [job-file.schema.json](../job-file.schema.json) gives an editor the keys and their meanings. With the YAML language
  server, start the file with `# yaml-language-server: $schema=PATH/job-file.schema.json`. Rules between keys are
  left to `evenkeel check`."""


@dataclass
class Section:
    """One class of the job file. Its table stands once, however many keys take it."""

    spec: type[BaseModel]
    paths: list[str] = field(default_factory=list)

    @property
    def heading(self) -> str:
        kind = self.spec.model_fields.get("kind")
        kinds = get_args(kind.annotation) if kind else ()
        if len(kinds) == 1:
            return f"`{self.paths[0]}` of kind `{kinds[0]}`"
        return f"`{self.paths[0]}`" if self.paths[0] else "The top level"


Sections = dict[type[BaseModel], Section]


def parts_of(annotation: Any) -> Iterator[Any]:
    yield annotation
    if get_origin(annotation) is not Literal:
        for argument in get_args(annotation):
            yield from parts_of(argument)


def specs_in(key: FieldInfo) -> list[type[BaseModel]]:
    parts = parts_of(key.annotation)
    return list(
        dict.fromkeys(part for part in parts if isinstance(part, type) and issubclass(part, BaseModel))
    )


def collect_sections(spec: type[BaseModel], path: str, sections: Sections) -> None:
    is_new = spec not in sections
    paths = sections.setdefault(spec, Section(spec)).paths
    if path not in paths:
        paths.append(path)
    for name, key in spec.model_fields.items() if is_new else ():
        suffix = ".NAME" if dict in map(get_origin, parts_of(key.annotation)) else ""
        for inner in specs_in(key):
            collect_sections(inner, f"{path}.{name}{suffix}".lstrip("."), sections)


def format_default(key: FieldInfo) -> str:
    if key.is_required():
        return "required"
    if key.default_factory or key.default in (None, [], {}):
        return ""
    return "`" + json.dumps(key.default).strip('"') + "`"


def format_row(name: str, key: FieldInfo, sections: Sections) -> list[str]:
    literals = [part for part in parts_of(key.annotation) if get_origin(part) is Literal]
    choices = [f"`{choice}`" for literal in literals for choice in get_args(literal)]
    meaning = key.description or ""
    if len(choices) > 1:
        meaning += f" One of {', '.join(choices)}."
    if links := [link_to(sections[spec].heading) for spec in specs_in(key)]:
        meaning += f" See {', '.join(links)}."
    # The class requires a name, but `load_job` takes it from the name of the file.
    return [f"`{name}`", "" if name == "name" else format_default(key), meaning]


def format_section(section: Section, sections: Sections) -> Iterator[str]:
    yield f"{'###' if '.' in section.paths[0] else '##'} {section.heading}"
    if others := section.paths[1:]:
        yield f"The same keys apply to {', '.join(f'`{path}`' for path in others)}."
    rows = [format_row(name, key, sections) for name, key in section.spec.model_fields.items()]
    yield table(["Key", "Default", "Meaning"], rows)


def format_contents(sections: Sections) -> str:
    return "\n".join(f"- {link_to(own.heading)}" for own in sections.values() if "." not in own.paths[0])


def render() -> str:
    sections: Sections = {}
    collect_sections(Job, "", sections)
    blocks = [block for section in sections.values() for block in format_section(section, sections)]
    return page("The job file", [INTRODUCTION, "## Contents", format_contents(sections), *blocks])
