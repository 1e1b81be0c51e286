"""Reads a plain text file as rows of equally many tokens, for a language model."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenkeel.jobs.data.arrow import to_mask
from evenkeel.jobs.data.cache.column import Column
from evenkeel.jobs.data.readers import READERS, detect_format, text_file
from evenkeel.jobs.data.readers.chunk import Chunk
from evenkeel.jobs.data.readers.readable import Readable
from evenkeel.jobs.data.text.tokenizer import LINE_END
from evenkeel.jobs.spec.data import Files
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.errors import InputError

_BLOCK_CHARACTERS = 1 << 21


def read(path: Readable, options: Files, column: Column) -> Iterator[Chunk]:
    """Yield chunks of windows. Windows do not overlap, and the last one of a file is short."""
    if not READERS[found := detect_format(path, options)].FORMAT.is_text:
        raise InputError(f"{path} is in the format {found}, and this model reads plain text.")
    tokens, starts = pa.array([], pa.string()), np.empty(0, np.int64)
    with text_file.open_lines(path, options.encoding) as lines:
        for first, block in lines.numbered_blocks(_BLOCK_CHARACTERS):
            if "\0" in block:
                raise InputError(f"{path} is not plain text: it holds a zero byte.")
            more, _ = column.tokenizer.tokenize(pa.array([block], pa.string()))
            ends_line = to_mask(pc.equal(more, LINE_END))
            tokens = pa.concat_arrays([tokens, more])
            starts = np.concatenate([starts, first + np.cumsum(ends_line) - ends_line])
            whole = len(tokens) - len(tokens) % column.window
            yield _to_chunk(tokens[:whole], starts[:whole], column)
            tokens, starts = tokens[whole:], starts[whole:]
    yield _to_chunk(tokens, starts, column)


def _to_chunk(tokens: pa.Array, lines: Array, column: Column) -> Chunk:
    offsets = np.append(np.arange(0, len(tokens), column.window), len(tokens)).astype(np.int32)
    return Chunk(lines[offsets[:-1]], {column.name: pa.ListArray.from_arrays(offsets, tokens)})
