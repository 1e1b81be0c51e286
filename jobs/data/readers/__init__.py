"""File formats. To add one, put a module that fits `Reader` in this folder, and its name in `spec.data.Format`."""

from collections.abc import Iterator, Sequence
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules
from typing import Protocol

from evenkeel.jobs.data.readers import libsvm, orc, slots, text_file, tfrecord
from evenkeel.jobs.data.readers.chunk import Chunk, FileFormat
from evenkeel.jobs.spec.data import Files


class Reader(Protocol):
    FORMAT: FileFormat

    def columns(self, path: Path, options: Files, wanted: Sequence[str]) -> list[str]:
        """Return the names of the file's columns. `wanted` helps to find the header."""

    def read(self, path: Path, options: Files, wanted: Sequence[str]) -> Iterator[Chunk]:
        """Yield the wanted columns of all rows, in chunks of bounded size. Raises `InputError`."""


_MODULES = [import_module(f"{__name__}.{found.name}") for found in iter_modules(__path__)]
READERS: dict[str, Reader] = {
    name: module for module in _MODULES if hasattr(module, "FORMAT") for name in module.FORMAT.names
}


def reader_for(path: Path, options: Files) -> Reader:
    return READERS[detect_format(path, options)]


def detect_format(path: Path, options: Files) -> str:
    """Go by the job file, then the magic bytes, then the file's name, and last by its first lines."""
    if options.format:
        return options.format
    with path.open("rb") as file:
        start = file.read(8)
        if orc.is_orc(file):
            return "orc"
    formats = [reader.FORMAT for reader in READERS.values()]
    matches = [known for known in formats if start.startswith(known.magic_bytes)]
    matches += [
        known for suffix in path.suffixes[::-1] for known in formats if suffix.lower() in known.suffixes
    ]
    if matches or options.delimiter:
        return matches[0].names[0] if matches else "csv"
    if tfrecord.is_tfrecord(path):
        return "tfrecord"
    lines = text_file.sample_lines(path, options.encoding)
    first = lines[0] if lines else ""
    if first.startswith("{"):
        return "jsonl"
    return "slots" if slots.is_slot_line(first) else libsvm.detect(lines, options) or "csv"
