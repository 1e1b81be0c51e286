"""The limits on how far a compressed file or a workbook may expand."""

from evenkeel.jobs.data.readers.readable import Readable
from evenkeel.monitor.common.errors import InputError

# Real tables shrink to a third or a tenth, and those that are nearly all zeros to a hundredth. A real line
# takes at least a few bits.
MAX_RATIO, MAX_LINES_PER_BYTE = 250, 10
# Up to here a file is quick to read, however small it is on disk.
ALWAYS_ALLOWED_BYTES, ALWAYS_ALLOWED_LINES = 1 << 28, 10_000_000


def is_out_of_proportion(stored_bytes: int, expanded_bytes: int, lines: int) -> bool:
    return expanded_bytes > MAX_RATIO * stored_bytes or lines > MAX_LINES_PER_BYTE * stored_bytes


def check_expansion(path: Readable, stored_bytes: int, expanded_bytes: int, lines: int, advice: str) -> None:
    """Raise an `InputError` that names the limit, if a file of `stored_bytes` may not expand so far."""
    if expanded_bytes > max(ALWAYS_ALLOWED_BYTES, MAX_RATIO * stored_bytes):
        limit = f"{ALWAYS_ALLOWED_BYTES >> 20} MB, or {MAX_RATIO} times its size"
    elif lines > max(ALWAYS_ALLOWED_LINES, MAX_LINES_PER_BYTE * stored_bytes):
        limit = f"{ALWAYS_ALLOWED_LINES:,} lines, or {MAX_LINES_PER_BYTE} lines for each of its bytes"
    else:
        return
    raise InputError(
        f"{path} has {stored_bytes:,} bytes, and expands past the limit of {limit}, whichever is more. {advice}"
    )
