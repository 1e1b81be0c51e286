"""Opens a file's bytes, whether or not it is compressed, and refuses a file that expands past the limits."""

import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa

from evenkeel.jobs.data.readers import expansion, signatures
from evenkeel.monitor.common.errors import InputError

_MAGIC_BYTES = {
    # PyArrow's gzip reads zlib streams too, which TensorFlow and Hadoop can write.
    rb"\x1f\x8b\x08|\x78\x9c": "gzip",
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": "zstd",
    rb"BZh[1-9](1AY&SY|\x17\x72\x45\x38\x50\x90)": "bz2",
    rb"\x04\x22\x4d\x18": "lz4",
    rb"\xfd7zXZ\x00": "xz",
}
_SAMPLE_BYTES, _PIECE_BYTES = 1 << 12, 1 << 16
# Hadoop's blocks are 256 kB unless it is configured otherwise.
_MAX_HADOOP_BLOCK_BYTES = 1 << 26


@contextmanager
def open_decompressed(
    path: Path, is_records: Callable[[bytes], bool] = lambda start: False
) -> Iterator[BinaryIO]:
    """Yield the decompressed stream. A failure to read, in the body of the `with`, becomes an `InputError`.

    `is_records` recognises the start of a file of binary records, which may begin with any bytes and has no lines.
    """
    try:
        with path.open("rb") as file:
            start = file.read(_SAMPLE_BYTES)
            file.seek(0)
            stream: BinaryIO = file
            if codec := None if is_records(start) else _detect_codec(path, start):
                pieces = _limit_expansion(path, file, codec, is_records)
                stream = buffered = io.BufferedReader(_PieceStream(pieces))
                start = buffered.peek(signatures.SIGNATURE_BYTES)
            if not is_records(start):
                signatures.refuse_known_format(path, start[: signatures.SIGNATURE_BYTES])
            yield stream
    except (OSError, EOFError, lzma.LZMAError, pa.ArrowException) as error:
        raise InputError(f"{path} is cut off or damaged: {error}") from None


def _detect_codec(path: Path, start: bytes) -> str | None:
    if codec := next((name for magic, name in _MAGIC_BYTES.items() if re.match(magic, start)), None):
        return codec
    if _is_zlib(start):
        return "gzip"
    # The others have no magic bytes. Hadoop's blocks begin with their length.
    has_blocks = int.from_bytes(start[:4]) <= _MAX_HADOOP_BLOCK_BYTES
    if path.suffix == ".snappy" and has_blocks:
        return "hadoop-snappy"
    if path.suffix in (".lz4", ".lzo_deflate") and has_blocks:
        raise InputError(
            f"{path} is compressed with Hadoop's {path.suffix[1:4].upper()}, which Evenkeel does not read. "
            "Write it with gzip or Snappy, or as Parquet."
        )
    # The suffix is also that of a language and of a country, so the file must have bytes that text does not.
    return "brotli" if path.suffix == ".br" and re.search(rb"[\x00-\x08\x0e-\x19]", start) else None


def _is_zlib(start: bytes) -> bool:
    """A zlib header varies with the level and the window, and text can begin like one.

    So the sample must inflate, and since repetitive text can do that too, it must not be UTF-8.
    """
    if re.fullmatch(r"[^\ufffd]*\ufffd?", start.decode(errors="replace")):
        return False
    inflater = zlib.decompressobj()
    try:
        inflater.decompress(start)
    except zlib.error:
        return False
    return inflater.eof or len(start) == _SAMPLE_BYTES


def _decompress(file: BinaryIO, codec: str) -> Iterator[bytes]:
    if codec == "hadoop-snappy":
        yield from _decompress_hadoop_snappy(file)
        return
    with lzma.LZMAFile(file) if codec == "xz" else pa.CompressedInputStream(file, codec) as stream:
        yield from iter(partial(stream.read, _PIECE_BYTES), b"")


def _decompress_hadoop_snappy(file: BinaryIO) -> Iterator[bytes]:
    """A block is its decompressed length and then chunks. A chunk is its own length and then raw Snappy."""

    def parse_length(field: bytes) -> int:
        if len(field) < 4 or int.from_bytes(field) > _MAX_HADOOP_BLOCK_BYTES:
            raise OSError("a block of Hadoop's Snappy has no valid length")
        return int.from_bytes(field)

    while field := file.read(4):
        remaining = parse_length(field)
        while remaining:
            chunk = file.read(parse_length(file.read(4)))
            # Raw Snappy begins with its decompressed length, seven bits a byte.
            varint = re.match(rb"[\x80-\xff]{0,4}[\x00-\x7f]|", chunk)
            size = sum((byte & 127) << 7 * n for n, byte in enumerate(varint[0] if varint else b""))
            if not 0 < size <= remaining:
                raise OSError("a chunk of Hadoop's Snappy does not fit its block")
            yield pa.decompress(chunk, size, "snappy", asbytes=True)
            remaining -= size


def _limit_expansion(
    path: Path, file: BinaryIO, codec: str, is_records: Callable[[bytes], bool]
) -> Iterator[bytes]:
    """Yield the decompressed pieces. Once they are out of proportion, measure the whole file before going on.

    Decompressing alone is far quicker than parsing, so the refusal comes early, and it does not depend on where
    in a file the repetitive part lies.
    """
    is_measured = False
    for piece, size, lines in _count_pieces(_decompress(file, codec), is_records):
        if not is_measured and expansion.is_out_of_proportion(file.tell(), size, lines):
            _check_whole_file(path, codec, is_records)
            is_measured = True
        yield piece


def _check_whole_file(path: Path, codec: str, is_records: Callable[[bytes], bool]) -> None:
    with path.open("rb") as file:
        stored = file.seek(0, io.SEEK_END)
        file.seek(0)
        for _, size, lines in _count_pieces(_decompress(file, codec), is_records):
            expansion.check_expansion(path, stored, size, lines, "If the file is real, decompress it first.")


def _count_pieces(
    pieces: Iterator[bytes], is_records: Callable[[bytes], bool]
) -> Iterator[tuple[bytes, int, int]]:
    """Yield each piece with the number of bytes and lines up to its end."""
    size, lines, has_lines = 0, 0, True
    for piece in pieces:
        has_lines = has_lines if size else not is_records(piece)
        size += len(piece)
        if has_lines:
            lines += max(piece.count(b"\n"), piece.count(b"\r") if b"\r" in piece else 0)
        yield piece, size, lines


class _PieceStream(io.RawIOBase):
    """Presents pieces of bytes, none of them empty, as a file."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces, self._rest = pieces, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(next(self._pieces, b""))
        size = min(len(buffer), len(rest))
        buffer[:size], self._rest = rest[:size], rest[size:]
        return size
