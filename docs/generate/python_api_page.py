"""The reference of the Python API. Signatures are cut from the source, so that every Python gives the same page."""

import ast
import inspect
import textwrap
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

import evenkeel.jobs
import evenkeel.launcher
import evenkeel.monitor
from docs.generate.markdown import fenced, link_to, page, table

INTRODUCTION = """\
This page lists everything that Evenkeel's three packages export. These names [keep working](formats.md) in later
releases, and every other module is private. The guides show how to [run jobs and use models from
Python](../how-to/from-python.md), and how to [guard your own training script](../how-to/own-script.md)."""

PACKAGES = {
    evenkeel.launcher: "Trains a job, from a notebook or a scheduler.",
    evenkeel.jobs: "Loads a trained model, to predict and recommend.",
    evenkeel.monitor: "Guards the training loop of your own script.",
}
# Each package's entry point comes first on the page. Users call no other constructor.
ENTRY_POINTS = ("run_job", "load_model", "ModelGuard")


class Definition:
    """The source of an exported function or class."""

    def __init__(self, export: Any) -> None:
        self._source = inspect.getsource(inspect.getmodule(export))
        self._node = next(
            node for node in ast.parse(self._source).body if getattr(node, "name", "") == export.__name__
        )

    def blocks(self) -> Iterator[str]:
        node = self._node
        methods = [own for own in node.body if isinstance(own, ast.FunctionDef)]
        constructor = next((own for own in methods if own.name == "__init__"), None)
        yield f"### {node.name}"
        if constructor and node.name in ENTRY_POINTS:
            yield fenced("py", f"{self._header(node)}:\n{textwrap.indent(self._header(constructor), '    ')}")
            yield ast.get_docstring(node) or ""
            yield ast.get_docstring(constructor) or ""
        else:
            yield fenced("py", self._header(node))
            yield ast.get_docstring(node) or ""
        if isinstance(node, ast.ClassDef):
            fields = dict(self._fields(constructor.body if constructor else [])) | dict(
                self._fields(node.body)
            )
            yield table(["Field", "Meaning"], fields.values())
            for method in methods:
                is_setter = any(
                    isinstance(own, ast.Attribute) and own.attr == "setter" for own in method.decorator_list
                )
                if not method.name.startswith("_") and not is_setter:
                    yield f"#### {node.name}.{method.name}"
                    yield fenced("py", self._header(method))
                    yield ast.get_docstring(method) or ""

    def _header(self, node: ast.FunctionDef | ast.ClassDef) -> str:
        """Return the decorators and the signature, without the final colon."""
        first = min(own.lineno for own in [node, *node.decorator_list])
        lines = self._source.splitlines()[first - 1 : node.body[0].lineno - 1]
        code = [line for line in lines if line.strip() and not line.lstrip().startswith("#")]
        return textwrap.dedent("\n".join(code)).removesuffix(":")

    def _fields(self, body: list[ast.stmt]) -> Iterator[tuple[str, list[str]]]:
        """Yield the name and the table row of each public field that a class or its constructor assigns."""
        for statement, following in zip_longest(body, body[1:]):
            match statement:
                case ast.AnnAssign(
                    target=ast.Name(id=name) | ast.Attribute(attr=name), annotation=annotation
                ):
                    shown = f"{name}: {ast.get_source_segment(self._source, annotation)}"
                    if statement.value and isinstance(statement.target, ast.Name):
                        shown += f" = {ast.get_source_segment(self._source, statement.value)}"
                case ast.Assign(targets=[ast.Attribute(value=ast.Name(id="self"), attr=name)]):
                    shown = name
                case _:
                    continue
            if not name.startswith("_"):
                yield name, [f"`{shown}`", docstring_in(following)]


def docstring_in(statement: ast.stmt | None) -> str:
    match statement:
        case ast.Expr(value=ast.Constant(value=str(text))):
            return text
    return ""


def render() -> str:
    contents, blocks = [], []
    for package, purpose in PACKAGES.items():
        names = sorted(package.__all__, key=lambda name: (name not in ENTRY_POINTS, name))
        contents.append([link_to(package.__name__), purpose, ", ".join(map(link_to, names))])
        blocks.append(f"## {package.__name__}")
        blocks += [block for name in names for block in Definition(getattr(package, name)).blocks()]
    return page("The Python API", [INTRODUCTION, table(["Package", "Purpose", "Names"], contents), *blocks])
