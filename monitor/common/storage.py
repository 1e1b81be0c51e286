"""Atomic writes of files and folders, and JSON records that carry a format version."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from evenkeel.monitor.common.errors import InputError


@contextmanager
def atomic_write(path: Path, *, durable: bool = False, partial: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path, and `commit` the file or folder that the caller makes there to `path`.

    If the block raises, `path` is untouched. A caller that holds a lock on `path` can pass a fixed `partial`, so
    that the next writer removes what a killed one left.
    """
    partial = partial or path.with_name(f".{path.name[:50]}.{os.getpid()}.partial")
    _remove(partial)
    try:
        yield partial
        commit(partial, path, durable=durable)
    finally:
        _remove(partial)


def commit(partial: Path, path: Path, *, durable: bool) -> None:
    """Rename a finished file or folder to `path`, so that readers never see half of it.

    With `durable`, that also holds after a loss of power.
    """
    for written in (*partial.rglob("*"), partial) if durable else ():
        _sync(written)
    # A rename replaces a file, but not a folder that has content.
    old = partial.with_name(f"{partial.name}.old")
    try:
        if partial.is_dir() and path.exists():
            _remove(old)
            path.rename(old)
        partial.replace(path)
    finally:
        if old.exists() and not path.exists():
            old.rename(path)
    if durable:
        _sync(path.parent)
    _remove(old)


def write_text_atomically(path: Path, text: str, *, durable: bool = False) -> None:
    with atomic_write(path, durable=durable) as partial:
        partial.write_text(text, encoding="utf-8")


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def refuse_newer(found: int, known: int, path: Path) -> None:
    if found > known:
        raise InputError(
            f"{path} is in format {found}, and this Evenkeel reads formats up to {known}. Upgrade Evenkeel."
        )


def write_record(path: Path, version: int, content: dict[str, Any]) -> None:
    write_text_atomically(path, json.dumps({"format": version, **content}, indent=1), durable=True)


def read_record(path: Path, version: int) -> dict[str, Any]:
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
        refuse_newer(content.pop("format"), version, path)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} cannot be read: {error}") from None
    return content
