"""Ranks a few thousand users against a catalogue that is too large for one rank to hold its vectors."""

from collections.abc import Callable, Iterable

import numpy as np

from evenkeel.jobs.data.catalogue import find_positions
from evenkeel.jobs.matmul import matmul
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.distributed.communicator import Communicator

_PAIRS_AT_ONCE = 1 << 22
_ROUNDING = 8 * np.finfo(np.float32).eps

ReadItems = Callable[[Array | None], Iterable[tuple[Array, Array]]]
"""Yields the ids and vectors of this rank's share of the items in blocks: of all, or of those with the given ids."""


def tie_margins(users: Array, items: Array) -> Array:
    """Return, for each pair of a user and an item, how far another logit may lie below theirs and still tie.

    On some processors BLAS rounds differently at each position of a matrix, so equal items get unequal logits.
    """
    user_norms, item_norms = (np.linalg.norm(own.astype(np.float64), axis=1) for own in (users, items))
    return np.asarray(_ROUNDING * user_norms * item_norms, np.float32)


def rank_over_shares(
    users: Array, targets: Array, read_items: ReadItems, comm: Communicator
) -> tuple[Array, Array, Array]:
    """Return which users' target ids are in the catalogue, and for those the target's rank and the softmax loss.

    All ranks pass the same users and targets. Collective.
    """
    found = [block for own in comm.all_gather_object(list(read_items(targets))) for block in own]
    if not found:
        return np.zeros(len(users), bool), np.empty(0), np.empty(0)
    ids, vectors = map(np.concatenate, zip(*found, strict=True))
    order = np.argsort(ids)
    positions = find_positions(ids[order], targets)
    is_found = positions >= 0
    users, targets, target_vectors = users[is_found], targets[is_found], vectors[order[positions[is_found]]]
    target_logits = (users * target_vectors).sum(axis=1)
    lowest_ties = target_logits - tie_margins(users, target_vectors)
    ahead, log_sums = np.zeros(len(users), np.int64), np.full(len(users), -np.inf)
    size = max(1, _PAIRS_AT_ONCE // max(1, len(users)))
    for ids, vectors in read_items(None):
        for start in range(0, len(ids), size):
            logits = matmul(users, vectors[start : start + size].T)
            is_other = ids[start : start + size] != targets[:, None]
            ahead += np.count_nonzero((logits >= lowest_ties[:, None]) & is_other, axis=1)
            peaks = logits.max(axis=1)
            log_sums = np.logaddexp(log_sums, np.log(np.exp(logits - peaks[:, None]).sum(axis=1)) + peaks)
    all_ahead, all_log_sums = zip(*comm.all_gather_object((ahead, log_sums)), strict=True)
    return is_found, 1 + np.sum(all_ahead, axis=0), np.logaddexp.reduce(all_log_sums) - target_logits
