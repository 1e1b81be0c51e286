"""The JSON Schema of the job file, for editors."""

import json
from contextlib import suppress
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from evenkeel.jobs.spec.job import Job

VARIABLE = r"\$\{\w+\}"
PROBES = ("probe", 0.5, [{"probe": 1}], {"probe": 1})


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


def render() -> str:
    whole = Job.model_json_schema(schema_generator=AsWritten)
    # As in `load_job`: the name is the file's, and a key at the top with nothing under it is ignored.
    whole["required"].remove("name")
    for name, key in whole["properties"].items():
        if name not in whole["required"]:
            meaning = key.pop("description", "")
            whole["properties"][name] = {"description": meaning, "anyOf": [key, {"type": "null"}]}
    heading = {"$schema": AsWritten.schema_dialect, "title": "An Evenkeel job"}
    return json.dumps(heading | whole, indent=1) + "\n"
