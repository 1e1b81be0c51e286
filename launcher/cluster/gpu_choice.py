"""Finds out whether a script picks its own GPU by its local rank. Such a script must see all GPUs of its host."""

import ast
from collections.abc import Iterator, Sequence
from pathlib import Path

_DEVICE_SELECTORS = {"set_visible_devices", "visible_device_list", "set_device", "device"}


def picks_own_gpu(command: Sequence[str]) -> bool:
    """Read the command's Python files, and the modules beside them that they import. Nothing is run."""
    nodes = [node for tree in _parse_sources(command) for node in ast.walk(tree)]
    words = {word for node in nodes if (word := _word_of(node))}
    # Horovod's convention is `gpus[hvd.local_rank()]`, in whatever form.
    if any(isinstance(node, ast.Call) and _word_of(node.func) == "local_rank" for node in nodes):
        return True
    knows_local_rank = any("localrank" in word.lower().replace("_", "") for word in words)
    return knows_local_rank and bool(words & _DEVICE_SELECTORS)


def _word_of(node: ast.AST) -> str | None:
    match node:
        case ast.Name(id=word) | ast.Attribute(attr=word) | ast.Constant(value=str(word)):
            return word if word.isidentifier() else None
    return None


def _parse_sources(command: Sequence[str]) -> Iterator[ast.AST]:
    pending: list[Path | str] = []
    for flag, word in zip(["", *command], command, strict=False):
        if flag == "-c":
            pending.append(word)
        elif flag == "-m":
            pending += _module_files(Path(), f"{word}.__main__")
        elif word.endswith(".py"):
            pending.append(Path(word))
    roots = {Path(), *(source.parent for source in pending if isinstance(source, Path))}
    seen = set(pending)
    while pending:
        source = pending.pop()
        try:
            tree = ast.parse(source.read_bytes() if isinstance(source, Path) else source)
        except (OSError, SyntaxError, ValueError):
            continue
        yield tree
        for level, name in _imports_of(tree):
            is_relative = level and isinstance(source, Path)
            for root in Path(source).absolute().parents[level - 1 : level] if is_relative else roots:
                found = {path for path in _module_files(root, name) if path.is_file()} - seen
                seen |= found
                pending += found


def _imports_of(tree: ast.AST) -> Iterator[tuple[int, str]]:
    """Yield the level and the dotted name of whatever is imported."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((0, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.level, f"{node.module or ''}.{alias.name}") for alias in node.names)


def _module_files(root: Path, name: str) -> Iterator[Path]:
    """Yield the files that could hold a dotted name or one of its parents."""
    for part in filter(None, name.split(".")):
        yield root / f"{part}.py"
        root /= part
        yield root / "__init__.py"
