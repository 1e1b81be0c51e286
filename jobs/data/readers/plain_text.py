"""Reads plain text: each line that is not blank is a row, whose one column is `text`."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenkeel.jobs.data.readers import text_file
from evenkeel.jobs.data.readers.chunk import Chunk, FileFormat, find_columns
from evenkeel.jobs.data.readers.readable import Readable
from evenkeel.jobs.spec.data import Files

FORMAT = FileFormat(("text",))

_BLOCK_CHARACTERS = 1 << 22


def columns(path: Readable, options: Files, wanted: Sequence[str]) -> list[str]:
    return (options.columns or ["text"])[:1]


def read(path: Readable, options: Files, wanted: Sequence[str]) -> Iterator[Chunk]:
    names = find_columns(wanted, columns(path, options, wanted), path)
    with text_file.open_lines(path, options.encoding) as lines:
        for first, block in lines.numbered_blocks(_BLOCK_CHARACTERS):
            cells = pc.utf8_trim_whitespace(pa.array(block.split("\n"), pa.string()))
            kept = np.flatnonzero(pc.binary_length(cells).to_numpy())
            yield Chunk(first + kept, dict.fromkeys(names, cells.take(kept)))
