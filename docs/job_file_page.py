"""Writes job-file.md and job-file.schema.json from the job's classes: python docs/job_file_page.py"""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from evenkeel.jobs.spec.job import Job

PAGE = Path(__file__).parent / "reference/job-file.md"
SCHEMA = Path(__file__).with_name("job-file.schema.json")
INTRODUCTION = """# The job file

Every key, made from the schema by `python docs/job_file_page.py`. Only `data` and `model` are required.

- Paths are relative to the job file. On the command line they are relative to the working directory.
- `--set a.b=VALUE` overrides a key, and `${NAME}` is an environment variable, which must be set.
- `1e-3` is a number, and `off` is a word. An unknown key is an error, given with its line and the nearest right one.
- A section that has a `kind`, `files` or `column` can be written as that value alone: `optimizer: sgd`.
- [job-file.schema.json](../job-file.schema.json) gives an editor the keys and their meanings. With the YAML language
  server, start the file with `# yaml-language-server: $schema=PATH/job-file.schema.json`. Rules between keys are
  left to `evenkeel check`.
"""
VARIABLE = r"\$\{\w+\}"
PROBES = ("probe", 0.5, [{"probe": 1}], {"probe": 1})


def parts_of(annotation: Any) -> Iterator[Any]:
    yield annotation
    if get_origin(annotation) is not Literal:
        for argument in get_args(annotation):
            yield from parts_of(argument)


def sections_in(field: FieldInfo) -> list[type[BaseModel]]:
    return [
        part for part in parts_of(field.annotation) if isinstance(part, type) and issubclass(part, BaseModel)
    ]


def format_row(name: str, field: FieldInfo) -> str:
    choices = [
        f"`{c}`" for part in parts_of(field.annotation) if get_origin(part) is Literal for c in get_args(part)
    ]
    is_plain = (
        not field.is_required() and field.default_factory is None and field.default not in (None, [], {})
    )
    default = (
        f"`{json.dumps(field.default).strip(chr(34))}`"
        if is_plain
        else "required"
        if field.is_required()
        else ""
    )
    meaning = " ".join((field.description or "").split())
    if len(choices) > 1:
        meaning += f" One of {', '.join(choices)}."
    return f"| `{name}` | {'' if name == 'name' else default} | {meaning.replace('|', chr(92) + '|')} |"


def format_tables(section: type[BaseModel], path: str, seen: dict[type[BaseModel], str]) -> Iterator[str]:
    kinds = get_args(section.model_fields["kind"].annotation) if "kind" in section.model_fields else ()
    heading = f"`{path}`{f' of kind `{kinds[0]}`' if len(kinds) == 1 else ''}" if path else "The top level"
    if section in seen:
        yield f"## {heading}\n\nAs {seen[section]}.\n"
        return
    seen[section] = heading
    fields = section.model_fields
    yield "\n".join(
        [
            f"## {heading}\n",
            "| Key | Default | Meaning |",
            "|---|---|---|",
            *map(format_row, fields, fields.values()),
            "",
        ]
    )
    for name, field in fields.items():
        is_by_name = dict in map(get_origin, parts_of(field.annotation))
        for inner in sections_in(field):
            yield from format_tables(inner, f"{path}.{name}{'.NAME' if is_by_name else ''}".lstrip("."), seen)


def page() -> str:
    return "\n".join([INTRODUCTION, *format_tables(Job, "", {})])


def find_probe(probe: Any, value: Any) -> list[str | int] | None:
    """Return the keys that lead to `probe` within `value`."""
    if value == probe:
        return []
    items = value.items() if isinstance(value, dict) else enumerate(value if isinstance(value, list) else ())
    return next(([key, *rest] for key, item in items if (rest := find_probe(probe, item)) is not None), None)


class AsWritten(GenerateJsonSchema):
    """The job as people write it, where Pydantic describes it with every shorthand written out.

    A shorthand is a validator that runs before a section or a list, and puts what it gets somewhere inside it.
    Each is given probes, and whatever fits where a probe lands may stand for the whole.
    """

    def model_schema(self, schema: Any) -> Any:
        whole, inner = super().model_schema(schema), schema["schema"]
        del whole["title"]
        while inner["type"] == "function-before":
            whole, inner = self._with_shorthands(whole, inner), inner["schema"]
        return whole

    def function_before_schema(self, schema: Any) -> Any:
        whole = super().function_before_schema(schema)
        return whole if "properties" in whole else self._with_shorthands(whole, schema)

    def str_schema(self, schema: Any) -> Any:
        return super().str_schema(schema) | {"type": ["string", "number"]}

    def int_schema(self, schema: Any) -> Any:
        return super().int_schema(schema) | {"type": ["integer", "string"], "pattern": VARIABLE}

    def float_schema(self, schema: Any) -> Any:
        return super().float_schema(schema) | {"type": ["number", "string"], "pattern": VARIABLE}

    def bool_schema(self, schema: Any) -> Any:
        return {"type": ["boolean", "string"], "pattern": VARIABLE}

    def literal_schema(self, schema: Any) -> Any:
        choices = super().literal_schema(schema)
        return {"anyOf": [choices, {"type": "string", "pattern": VARIABLE}]} if "enum" in choices else choices

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def _with_shorthands(self, whole: Any, validator: Any) -> Any:
        forms = [whole]
        for probe in PROBES:
            # A validator may refuse a probe, or want more than a value.
            with suppress(ValueError, TypeError, KeyError):
                written_out = validator["function"]["function"](probe)
                if (place := find_probe(probe, written_out)) and set(whole.get("required", ())) <= {place[0]}:
                    part = whole
                    for key in place:
                        part = self._inside(part, key)
                    if part not in forms:
                        forms.append(part)
        return {"anyOf": forms} if len(forms) > 1 else whole

    @staticmethod
    def _inside(part: Any, key: str | int) -> Any:
        part = part.get("anyOf", [part])[0]
        if isinstance(key, int):
            return part["items"]
        return part["properties"][key] if "properties" in part else part["additionalProperties"]


def schema() -> str:
    whole = Job.model_json_schema(schema_generator=AsWritten)
    # As in `load_job`: the name is the file's, and a key at the top with nothing under it is left out.
    whole["required"].remove("name")
    for name, key in whole["properties"].items():
        if name not in whole["required"]:
            meaning = key.pop("description", "")
            whole["properties"][name] = {"description": meaning, "anyOf": [key, {"type": "null"}]}
    heading = {"$schema": AsWritten.schema_dialect, "title": "An Evenkeel job"}
    return json.dumps(heading | whole, indent=1) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
    SCHEMA.write_text(schema())
