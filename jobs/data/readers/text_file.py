"""Text files however they were saved, in blocks of whole lines."""

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from evenkeel.jobs.data.readers.compression import open_decompressed
from evenkeel.monitor.common.errors import InputError

MAX_LINE_CHARACTERS = 1 << 22

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    byte = error.object[error.start : error.start + 1]
    return byte.decode("cp1252", errors="ignore") or byte.decode("latin-1"), error.start + 1


codecs.register_error("evenkeel-windows-1252", _as_windows_1252)


class LineReader:
    """Every kind of line ending reads as `\\n`. `done` counts the lines handed out."""

    def __init__(self, path: Path, file: io.TextIOBase) -> None:
        self.path = path
        self.done = 0
        self._file = file

    def line(self) -> str:
        """Empty at the end of the file."""
        line = self._file.readline(MAX_LINE_CHARACTERS)
        if len(line) == MAX_LINE_CHARACTERS and not line.endswith("\n"):
            raise self._too_long(self.done + 1)
        self.done += bool(line)
        return line

    def block(self, characters: int) -> str:
        """Whole lines, about that long together. Empty at the end of the file."""
        text = self._file.read(characters)
        if text and not text.endswith("\n"):
            text += self._file.readline(MAX_LINE_CHARACTERS)
        start = 0
        while len(text) - start >= MAX_LINE_CHARACTERS:
            if (end := text.rfind("\n", start, start + MAX_LINE_CHARACTERS)) < 0:
                raise self._too_long(self.done + text.count("\n", 0, start) + 1)
            start = end + 1
        self.done += text.count("\n") + (text[-1:] not in ("", "\n"))
        return text

    def numbered_blocks(self, characters: int) -> Iterator[tuple[int, str]]:
        """Each block, after the number of its first line."""
        while True:
            first = self.done + 1
            if not (text := self.block(characters)):
                return
            yield first, text

    def _too_long(self, line: int) -> InputError:
        return InputError(f"{self.path}, line {line}: longer than {MAX_LINE_CHARACTERS:,} characters.")


@contextmanager
def open_lines(path: Path, encoding: str | None) -> Iterator[LineReader]:
    with open_decompressed(path) as stream:
        guessed = encoding or _guess_encoding(stream.peek(4)[:4])
        errors = "evenkeel-windows-1252" if not encoding and guessed == "utf-8-sig" else "strict"
        try:
            with io.TextIOWrapper(stream, "utf-8-sig" if guessed == "utf-8" else guessed, errors) as text:
                yield LineReader(path, text)
        except UnicodeError as error:
            raise InputError(f"{path} is not {guessed} text: {error}. Set the source's `encoding`.") from None


def _guess_encoding(start: bytes) -> str:
    if len(start) == 4 and start[0] and not (start[1] or start[3]) and start[2]:
        return "utf-16-le"
    if len(start) == 4 and start[1] and not (start[0] or start[2]):
        return "utf-16-be"
    return next((name for mark, name in _MARKS.items() if start.startswith(mark)), "utf-8-sig")
