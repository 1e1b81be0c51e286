"""Reads a text file, which may be compressed, line by line or in blocks of whole lines."""

from collections.abc import Iterator
from contextlib import contextmanager
from io import StringIO
from pathlib import Path

from evenkeel.jobs.data.readers.compression import open_decompressed
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.text_decoding import decode_stream, strip_marks

MAX_LINE_CHARACTERS = 1 << 22
_SAMPLE_CHARACTERS = 1 << 15

_ADVICE = (
    "Set the source's `encoding`, such as gbk, shift_jis, cp1251 or cp1252, or save the file as UTF-8. "
    "`encoding: legacy` reads it as Evenkeel 0.2.0 did: whatever is not UTF-8 as Windows-1252."
)


class LineReader:
    """Regroups pieces of decoded text into whole lines, and counts the lines."""

    def __init__(self, path: Path, pieces: Iterator[str]) -> None:
        self.path = path
        self.lines_read = 0
        self._pieces, self._buffer, self._start = pieces, "", 0

    def read_lines(self, characters: int = 1) -> str:
        """Return the fewest whole lines that hold so many characters, or "" at the end of the file."""
        if not (end := self._buffer.find("\n", self._start + characters - 1) + 1):
            self._refill(characters)
            end = self._buffer.find("\n", characters - 1) + 1 or len(self._buffer)
        text, self._start, checked = strip_marks(self._buffer[self._start : end]), end, 0
        while len(text) - checked >= MAX_LINE_CHARACTERS:
            if (line_end := text.rfind("\n", checked, checked + MAX_LINE_CHARACTERS)) < 0:
                line = self.lines_read + text.count("\n", 0, checked) + 1
                raise InputError(f"{self.path}, line {line}: longer than {MAX_LINE_CHARACTERS:,} characters.")
            checked = line_end + 1
        self.lines_read += text.count("\n") + (text[-1:] not in ("", "\n"))
        return text

    def numbered_blocks(self, characters: int) -> Iterator[tuple[int, str]]:
        """Yield the number of each block's first line, and the block."""
        while True:
            first = self.lines_read + 1
            if not (text := self.read_lines(characters)):
                return
            yield first, text

    def numbered_lines(self) -> Iterator[tuple[int, str]]:
        for first, block in self.numbered_blocks(1 << 16):
            yield from enumerate(StringIO(block), first)

    def _refill(self, characters: int) -> None:
        pieces = [self._buffer[self._start :]]
        size = len(pieces[0])
        for piece in self._pieces:
            pieces.append(piece)
            has_line_end = piece.find("\n", max(characters - 1 - size, 0)) >= 0
            size += len(piece)
            if has_line_end or size > characters + 2 * MAX_LINE_CHARACTERS:
                break
        self._buffer, self._start = "".join(pieces), 0


def sample_lines(path: Path, encoding: str | None) -> list[str]:
    """Return the lines that are not blank from the first block that has any, without their padding."""
    with open_lines(path, encoding) as lines:
        blocks = (block for _, block in lines.numbered_blocks(_SAMPLE_CHARACTERS) if not block.isspace())
        return [line.strip() for line in next(blocks, "").split("\n") if line.strip()]


@contextmanager
def open_lines(path: Path, encoding: str | None, advice: str = _ADVICE) -> Iterator[LineReader]:
    with open_decompressed(path) as stream:
        yield LineReader(path, decode_stream(stream, path, encoding, advice))
