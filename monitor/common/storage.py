"""Atomic writes of files and folders, and JSON records that carry a format version."""

import json
import os
import re
import shutil
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.retries import MISSING, exists, list_names, read_bytes, repeat

_COPY_SUFFIX = ".copy"
_DEFAULT_ADVICE = "Restore it from a backup, or start a new run with another --run-dir."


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
        with suppress(OSError):
            _remove(partial)


def commit(partial: Path, path: Path, *, durable: bool) -> None:
    """Rename a finished file or folder to `path`, so that readers never see half of it.

    With `durable`, that also holds after a loss of power.
    """
    is_folder = _is_folder(partial)
    if durable:
        _sync_tree(partial)
    old = replaced_path(partial)
    try:
        # A rename replaces a file, but not a folder that has content.
        if is_folder and exists(path):
            _remove(old)
            path.rename(old)
        partial.replace(path)
    except BaseException:
        with suppress(OSError):
            if not exists(path):
                old.rename(path)
        raise
    if durable:
        sync(path.parent)
    with suppress(OSError):
        _remove(old)


def replaced_path(partial: Path) -> Path:
    """Return where `commit` keeps the folder that it replaces. After a kill, that may be the only one."""
    return partial.with_name(f"{partial.name}.old")


def write_text_atomically(path: Path, text: str, *, durable: bool = False) -> None:
    """Write a text file atomically. A `durable` write is retried after a transient failure."""

    def write() -> None:
        with atomic_write(path, durable=durable) as partial:
            partial.write_text(text, encoding="utf-8")

    if durable:
        repeat(path, write)
    else:
        write()


def write_and_sync(path: Path, parts: Sequence[bytes | memoryview]) -> None:
    """Write a file through to the disk. A failed sync may have dropped data, so a retry writes all of it again."""

    def write() -> None:
        with path.open("wb") as file:
            for part in parts:
                file.write(part)
            file.flush()
            os.fsync(file.fileno())

    repeat(path, write)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _is_folder(path: Path) -> bool:
    return stat.S_ISDIR(path.stat().st_mode)


def _sync_tree(path: Path) -> None:
    for name in list_names(path):
        _sync_tree(path / name)
    sync(path)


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


def write_record(path: Path, version: int, content: dict[str, Any], *, keeps_copy: bool = False) -> None:
    """Write a record. With `keeps_copy`, a hidden copy beside it stands in if the file is ever cut."""
    text = json.dumps({"format": version, **content}, indent=1)
    if keeps_copy:
        write_with_copy(path, text)
    else:
        write_text_atomically(path, text, durable=True)


def write_with_copy(path: Path, text: str) -> None:
    # The copy comes first, so that it is never older than the file.
    for own in (copy_path(path), path):
        write_text_atomically(own, text, durable=True)


def read_record(path: Path, version: int, advice: str = _DEFAULT_ADVICE) -> dict[str, Any]:
    """Read a record, or else its copy. `advice` says what to do if both are damaged."""
    try:
        content = _parse_record(read_bytes(intact_path(path)))
    except MISSING as error:
        raise InputError(f"{path} cannot be read: {error}") from None
    except ValueError as error:
        raise InputError(f"{path} cannot be read: it is cut off or damaged ({error}). {advice}") from None
    refuse_newer(content.pop("format"), version, path)
    return content


def intact_path(path: Path) -> Path:
    """Return the path of a file's copy if the file is damaged and the copy is not, and otherwise the file's own."""
    try:
        copy, content = read_bytes(copy_path(path)), read_bytes(path)
    except MISSING:
        return path
    if path.suffix == ".json":
        is_damaged = content != copy and not _is_record(content) and _is_record(copy)
    else:
        is_damaged = content != copy and copy.startswith(content.rstrip(b"\0"))
    return copy_path(path) if is_damaged else path


def repair_from_copies(folder: Path) -> list[str]:
    """Put each damaged file of a folder back from its copy, and return a notice of each."""
    notices = []
    for name in list_names(folder):
        if match := re.fullmatch(rf"\.(\w.*)\{_COPY_SUFFIX}", name):
            path = folder / match[1]
            if intact_path(path) != path:
                write_text_atomically(path, read_bytes(folder / name).decode(), durable=True)
                notices.append(f"{path} was cut off or damaged, and has been restored from its copy.")
    return notices


def add_missing_copy(path: Path) -> None:
    """Give an intact record the copy that an earlier release did not make."""
    if exists(path) and not exists(copy_path(path)) and _is_record(content := read_bytes(path)):
        write_text_atomically(copy_path(path), content.decode(), durable=True)


def copy_path(path: Path) -> Path:
    return path.with_name(f".{path.name}{_COPY_SUFFIX}")


def _is_record(content: bytes) -> bool:
    try:
        _parse_record(content)
    except ValueError:
        return False
    return True


def _parse_record(content: bytes) -> dict[str, Any]:
    record = json.loads(content)
    if not isinstance(record, dict) or not isinstance(record.get("format"), int):
        raise ValueError("it has no format")
    return record
