"""FarmHash's Fingerprint64, the hash of `tf.strings.to_hash_bucket_fast`, over whole arrays of ids.

It is written in NumPy because no binding has wheels for every supported platform. The algorithm has one formula for
each class of lengths, and its arithmetic wraps around at 64 bits. Stored runs and exports depend on every bit.
"""

import numpy as np
import pyarrow as pa

from evenkeel.jobs.data.arrow import string_buffers
from evenkeel.monitor.common.arrays import Array

_K0, _K1, _K2 = np.array([0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F], np.uint64)
# Intermediate arrays of this length stay in the processor's cache.
_BATCH_IDS = 1 << 13


def fingerprint64(ids: pa.Array) -> Array:
    """Return the hash of each id's UTF-8 bytes. A missing id hashes as the empty string."""
    hashes = np.full(len(ids), _K2)
    for first in range(0, len(ids), _BATCH_IDS):
        offsets, data = string_buffers(ids[first : first + _BATCH_IDS].fill_null(""))
        lengths = np.diff(offsets)
        for shortest, longest, formula in _LENGTH_CLASSES:
            if len(rows := np.flatnonzero((lengths >= shortest) & (lengths <= longest))):
                starts, ends, sizes = offsets[rows], offsets[rows + 1], lengths[rows].astype(np.uint64)
                hashes[first + rows] = formula(data, starts, ends, sizes, _K2 + 2 * sizes)
    return hashes


def _load(data: Array, starts: Array, count: int, width: int = 8) -> Array:
    """Read `count` little-endian words of `width` bytes from each start on, in the shape [count, starts]."""
    windows = np.ndarray(len(data) - count * width + 1, f"V{count * width}", data, strides=(1,))
    return np.ascontiguousarray(windows[starts].view(f"<u{width}").reshape(-1, count).T, np.uint64)


def _rotate(values: Array, bits: int) -> Array:
    return np.asarray((values >> bits) | (values << (64 - bits)))


def _shift_mix(values: Array) -> Array:
    return np.asarray(values ^ (values >> 47))


def _combine(u: Array, v: Array, multiplier: Array) -> Array:
    return np.asarray(_shift_mix((v ^ _shift_mix((u ^ v) * multiplier)) * multiplier) * multiplier)


def _hash_1_to_3(data: Array, starts: Array, ends: Array, sizes: Array, multiplier: Array) -> Array:
    first, middle, last = data[np.stack([starts, (starts + ends) // 2, ends - 1])].astype(np.uint64)
    return np.asarray(_shift_mix((first + (middle << 8)) * _K2 ^ (sizes + (last << 2)) * _K0) * _K2)


def _hash_4_to_7(data: Array, starts: Array, ends: Array, sizes: Array, multiplier: Array) -> Array:
    return _combine(sizes + (_load(data, starts, 1, 4)[0] << 3), _load(data, ends - 4, 1, 4)[0], multiplier)


def _hash_8_to_16(data: Array, starts: Array, ends: Array, sizes: Array, multiplier: Array) -> Array:
    a, b = _load(data, starts, 1)[0] + _K2, _load(data, ends - 8, 1)[0]
    return _combine(_rotate(b, 37) * multiplier + a, (_rotate(a, 25) + b) * multiplier, multiplier)


def _mix_four(a: Array, b: Array, c: Array, d: Array, salt: Array, multiplier: Array) -> tuple[Array, Array]:
    partial = _rotate(a + b, 43) + _rotate(c, 30) + d
    return partial, _combine(partial, a + _rotate(b + salt, 18) + c, multiplier)


def _hash_17_to_32(data: Array, starts: Array, ends: Array, sizes: Array, multiplier: Array) -> Array:
    head, tail = _load(data, starts, 2), _load(data, ends - 16, 2)
    return _mix_four(head[0] * _K1, head[1], tail[1] * multiplier, tail[0] * _K2, _K2, multiplier)[1]


def _hash_33_to_64(data: Array, starts: Array, ends: Array, sizes: Array, multiplier: Array) -> Array:
    head, tail = _load(data, starts, 4), _load(data, ends - 32, 4)
    a = head[0] * _K2
    y, z = _mix_four(a, head[1], tail[3] * multiplier, tail[2] * _K2, _K2, multiplier)
    c, d = (y + tail[0]) * multiplier, (z + tail[1]) * multiplier
    return _mix_four(head[2] * multiplier, head[3], c, d, a, multiplier)[1]


def _hash_long(data: Array, starts: Array, ends: Array, sizes: Array, multiplier: Array) -> Array:
    """Absorb 64 bytes a round into a state of seven words. The last round takes the last 64 bytes."""
    state, seed = np.zeros((7, len(starts)), np.uint64), np.full(1, 81, np.uint64)
    state[0], state[1] = seed * _K2 + _load(data, starts, 1)[0], seed * _K1 + 113
    state[2] = _shift_mix(state[1] * _K2 + 113) * _K2
    for done in range(0, int(sizes.max()) - 64, 64):
        rows = slice(None) if sizes.min() > done + 64 else np.flatnonzero(sizes > done + 64)
        state[:, rows] = _absorb(state[:, rows], _load(data, starts[rows] + done, 8), _K1, 1)
    multiplier = _K1 + ((state[2] & 0xFF) << 1)
    state[5] += (sizes - 1) & 63
    state[3] += state[5]
    state[5] += state[3]
    x, y, z, v0, v1, w0, w1 = _absorb(state, _load(data, ends - 64, 8), multiplier, 9)
    u = _combine(v0, w0, multiplier) + _shift_mix(y) * _K0 + z
    return _combine(u, _combine(v1, w1, multiplier) + x, multiplier)


def _absorb(state: Array, words: Array, multiplier: Array, factor: int) -> list[Array]:
    x, y, z, v0, v1, w0, w1 = state
    x = (_rotate(x + y + v0 + words[1], 37) * multiplier) ^ (w1 * factor)
    y = _rotate(y + v1 + words[6], 42) * multiplier + v0 * factor + words[5]
    z = _rotate(z + w0, 33) * multiplier
    v, w = _weak_hash(words[:4], v1 * multiplier, x + w0), _weak_hash(words[4:], z + w1, y + words[2])
    return [z, y, x, *v, *w]


def _weak_hash(words: Array, a: Array, b: Array) -> tuple[Array, Array]:
    a = a + words[0]
    total = a + words[1] + words[2]
    return total + words[3], _rotate(b + a + words[3], 21) + _rotate(total, 44) + a


_LENGTH_CLASSES = (
    (1, 3, _hash_1_to_3),
    (4, 7, _hash_4_to_7),
    (8, 16, _hash_8_to_16),
    (17, 32, _hash_17_to_32),
    (33, 64, _hash_33_to_64),
    (65, 1 << 31, _hash_long),
)
