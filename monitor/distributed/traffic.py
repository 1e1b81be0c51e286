"""The bytes that one rank sends plus those that it receives in each collective, without protocol headers.

MPI chooses its own algorithms and does not report their traffic. These counts are those of the algorithms that it
uses for large messages: a ring for sums and gathers, and direct messages for an all-to-all.
"""

from collections.abc import Sequence

_FLOAT_BYTES = 4


def all_reduce_bytes(size: int, ranks: int) -> int:
    """All but the rank's own part of `size` bytes goes out and comes in twice: to be summed, and as a sum."""
    return 4 * size * (ranks - 1) // ranks


def all_gather_bytes(lengths: Sequence[int], rank: int, item_bytes: int = _FLOAT_BYTES) -> int:
    """A rank receives every part but its own, and passes on every part but that of the next rank."""
    return item_bytes * (2 * sum(lengths) - lengths[rank] - lengths[(rank + 1) % len(lengths)])


def all_to_all_bytes(lengths: Sequence[int], incoming: Sequence[int], rank: int) -> int:
    return _FLOAT_BYTES * (sum(lengths) + sum(incoming) - lengths[rank] - incoming[rank])


def broadcast_bytes(size: int, rank: int, ranks: int) -> int:
    """In a chain, every rank but the first receives, and every rank but the last sends."""
    return size * ((rank > 0) + (rank < ranks - 1))
