"""Opens a file's bytes, whether or not it is compressed."""

import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa

from evenkeel.monitor.common.errors import InputError

_CODECS = {
    # PyArrow's gzip reads zlib streams too, which TensorFlow can write.
    rb"\x1f\x8b\x08|\x78\x9c": "gzip",
    rb"\x28\xb5\x2f\xfd": "zstd",
    rb"BZh[1-9]1AY&SY": "bz2",
}


@contextmanager
def open_decompressed(
    path: Path, is_plain: Callable[[bytes], bool] = lambda start: False
) -> Iterator[io.BufferedReader]:
    """Yield the decompressed stream. A failure to read, in the body of the `with`, becomes an `InputError`."""
    try:
        with path.open("rb") as file:
            start = file.peek(16)[:16]
            codec = next((name for magic, name in _CODECS.items() if re.match(magic, start)), None)
            if codec is None or is_plain(start):
                yield file
                return
            with pa.CompressedInputStream(file, codec) as stream:
                yield io.BufferedReader(stream)
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{path} is cut off or damaged: {error}") from None
