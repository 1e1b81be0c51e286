"""Small files that must survive a crash, and the version that each stored format carries."""

import json
import os
from pathlib import Path
from typing import Any

from evenkeel.monitor.common.errors import InputError


def write_atomically(path: Path, text: str, *, durable: bool = False) -> None:
    """Readers see the old text or the new. With `durable`, so does a machine that loses power."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.write_text(text, encoding="utf-8")
        if durable:
            sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def sync(path: Path) -> None:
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
    write_atomically(path, json.dumps({"format": version, **content}, indent=1), durable=True)


def read_record(path: Path, version: int) -> dict[str, Any]:
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
        refuse_newer(content.pop("format"), version, path)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} cannot be read: {error}") from None
    return content
