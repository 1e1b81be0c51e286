"""The loops over a TFRecord file's bytes, compiled by Numba. None reads outside the bounds that it is given.

The messages, in the wire format of Protocol Buffers, are these. Each number is a field's.

    Example, SequenceExample   1: Features (the context), 2: FeatureLists
    Features                   1: repeated entries of 1: name, 2: Feature
    FeatureLists               1: repeated entries of 1: name, 2: FeatureList
    FeatureList                1: repeated Feature (the steps)
    Feature                    one of 1: BytesList, 2: FloatList, 3: Int64List, each with 1: repeated values
"""

import numpy as np

from evenkeel.jobs.kernels import non_allocating_kernel as kernel
from evenkeel.jobs.kernels import prefetch_bytes
from evenkeel.monitor.common.arrays import Array

HEAD_BYTES, TAIL_BYTES = 12, 4
WHOLE, BAD_HEAD, TOO_LARGE, BAD_CHECKSUM = range(4)
BYTES, FLOATS, INTEGERS = 1, 2, 3
CONTEXT, FEATURE_LISTS = 1, 2
# The columns of the table of value lists. A list's ENTRY is where its entry begins, which the steps share.
ROW, ENTRY, KIND, START, END, COUNT, NEXT = range(7)
# The columns of the table of names. FIRST and LAST are the ends of the chain of a name's value lists,
# and LISTS is its length.
SECTION, NAME_START, NAME_END, FIRST, LAST, LISTS = range(6)

_VARINT, _FIXED_64, _DELIMITED, _FIXED_32 = 0, 1, 2, 5
_FIELD_1, _FIELD_2 = 1 << 3 | _DELIMITED, 2 << 3 | _DELIMITED
_BAD, _FULL = -1, -2
_AHEAD = 16
_HASH_FACTOR = 0x1E3779B97F4A7C15


def _crc32c_tables() -> Array:
    """Return the tables for slicing-by-8."""
    first = np.arange(256, dtype=np.uint32)
    for _ in range(8):
        first = first >> 1 ^ (first & 1) * np.uint32(0x82F63B78)
    tables = [first]
    for _ in range(7):
        tables.append(tables[-1] >> 8 ^ first[tables[-1] & 255])
    return np.stack(tables)


_CRC = _crc32c_tables()


@kernel
def _byte(data: Array, at: int) -> int:
    # An unsigned index spares the test for a negative one.
    return np.int64(data[np.uint64(at)])  # type: ignore[return-value]


@kernel
def _uint32(data: Array, at: int) -> int:
    return _byte(data, at) | _byte(data, at + 1) << 8 | _byte(data, at + 2) << 16 | _byte(data, at + 3) << 24


@kernel
def _matches_checksum(data: Array, at: int, end: int) -> bool:
    """Compare the masked CRC-32C of the bytes with the four that follow them."""
    crc = 0xFFFFFFFF
    while at + 8 <= end:
        low, high = crc ^ _uint32(data, at), _uint32(data, at + 4)
        crc = 0
        for n in range(4):
            crc ^= _CRC[7 - n, low >> 8 * n & 255] ^ _CRC[3 - n, high >> 8 * n & 255]
        at += 8
    for rest in range(at, end):
        crc = _CRC[0, (crc ^ _byte(data, rest)) & 255] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF == _uint32(data, end)


@kernel
def split_records(data: Array, max_bytes: int, bounds: Array) -> tuple[int, int]:
    """Write the bounds of the whole and sound records. Return their number, and what is wrong with the next."""
    at = count = bounds[0] = 0
    while count + 1 < len(bounds) and at + HEAD_BYTES <= len(data):
        if not _matches_checksum(data, at, at + 8):
            return count, BAD_HEAD
        if _uint32(data, at + 4) or _uint32(data, at) > max_bytes:
            return count, TOO_LARGE
        end = at + HEAD_BYTES + _uint32(data, at)
        if end + TAIL_BYTES > len(data):
            break
        if not _matches_checksum(data, at + HEAD_BYTES, end):
            return count, BAD_CHECKSUM
        at, count = end + TAIL_BYTES, count + 1
        bounds[count] = at
    return count, WHOLE


@kernel
def _varint(data: Array, at: int, end: int) -> tuple[int, int]:
    """Return the value and where it ends, which is past `end` if it is malformed."""
    value = shift = 0
    while at < end and shift < 70:
        byte = _byte(data, at)
        value |= (byte & 127) << shift
        at, shift = at + 1, shift + 7
        if byte < 128:
            return value, at
    return 0, end + 1


@kernel
def _field(data: Array, at: int, end: int) -> tuple[int, int, int]:
    """Return a field's tag, and where its content begins and ends. The tag of a malformed field is `_BAD`."""
    if at + 2 <= end:
        tag, size = _byte(data, at), _byte(data, at + 1)
        if tag & 0x87 == _DELIMITED and tag >= 8 and size < 128 and at + 2 + size <= end:
            return tag, at + 2, at + 2 + size
    tag, start = _varint(data, at, end)
    stop = end + 1
    if tag & 7 == _DELIMITED:
        size, start = _varint(data, start, end)
        stop = start + size if 0 <= size <= end else stop
    elif tag & 7 == _VARINT:
        stop = _varint(data, start, end)[1]
    elif tag & 7 == _FIXED_32:
        stop = start + 4
    elif tag & 7 == _FIXED_64:
        stop = start + 8
    return (tag, start, stop) if tag >= 8 and stop <= end else (_BAD, end, end)


@kernel
def _holds_values(tag: int, kind: int) -> bool:
    """Numbers are packed into one field, or have a field each."""
    if tag == _FIELD_1:
        return True
    return (kind == FLOATS and tag == 1 << 3 | _FIXED_32) or (kind == INTEGERS and tag == 1 << 3 | _VARINT)


@kernel
def _count_values(data: Array, at: int, end: int, kind: int) -> int:
    count = 0
    while at < end:
        tag, start, at = _field(data, at, end)
        if tag == _BAD:
            return _BAD
        if not _holds_values(tag, kind):
            continue
        if kind == BYTES:
            count += 1
        elif kind == FLOATS:
            if (at - start) & 3:
                return _BAD
            count += (at - start) >> 2
        else:
            while start < at:
                start, count = _varint(data, start, at)[1], count + 1
            if start > at:
                return _BAD
    return count


@kernel
def _parse_feature(data: Array, at: int, end: int) -> tuple[int, int, int, int]:
    """Return a Feature's kind, the bounds of its list, and the number of its values or else `_BAD`."""
    kind = first = last = 0
    while at < end:
        tag, start, at = _field(data, at, end)
        if tag == _BAD:
            return 0, 0, 0, _BAD
        if tag & 7 == _DELIMITED and tag >> 3 <= INTEGERS:
            kind, first, last = tag >> 3, start, at
    return kind, first, last, _count_values(data, first, last, kind)


@kernel
def _parse_entry(data: Array, at: int, end: int) -> tuple[int, int, int, int]:
    """Return the bounds of an entry's name and of its value. The first is `_BAD` if the entry is malformed."""
    name_start = name_end = value_start = value_end = 0
    while at < end:
        tag, start, at = _field(data, at, end)
        if tag == _BAD:
            return _BAD, 0, 0, 0
        if tag == _FIELD_1:
            name_start, name_end = start, at
        elif tag == _FIELD_2:
            value_start, value_end = start, at
    return name_start, name_end, value_start, value_end


@kernel
def _parse_short_entry(data: Array, at: int, end: int) -> tuple[int, int, int]:
    """Recognise the usual entry: its name, then a Feature with one field of values, and every length in one byte.

    Return where the name ends, the kind and the number of values, which is `_BAD` for any other entry.
    """
    if not 10 < end - at < 128 or _byte(data, at) != _FIELD_1:
        return 0, 0, _BAD
    name_end = at + 2 + _byte(data, at + 1)
    size = end - name_end - 6
    if size < 1:
        return 0, 0, _BAD
    kind = _byte(data, name_end + 2) >> 3
    heads = _FIELD_2 | size + 4 << 8 | (kind << 3 | _DELIMITED) << 16 | size + 2 << 24
    if _uint32(data, name_end) != heads or _uint32(data, name_end + 2) >> 16 != _FIELD_1 | size << 8:
        return 0, 0, _BAD
    count = _BAD
    if kind == BYTES:
        count = 1
    elif kind == FLOATS and not size & 3:
        count = size >> 2
    elif kind == INTEGERS and size <= 8:
        # An integer ends with each byte whose top bit is clear.
        last_bytes = ~_last_bytes(data, end, size) >> 7 & 0x0101010101010101 >> 64 - 8 * size
        count = last_bytes * 0x0101010101010101 >> 56 if _byte(data, end - 1) < 128 else _BAD
    return name_end, kind, count


@kernel
def _last_bytes(data: Array, end: int, size: int) -> int:
    """Return the last `size` bytes before `end`, and at most eight. A record's head makes eight safe to read."""
    word = _uint32(data, end - 8) | _uint32(data, end - 4) << 32
    return word if size >= 8 else word >> 64 - 8 * size & (1 << 8 * size) - 1


@kernel
def _find_name(data: Array, names: Array, section: int, start: int, end: int) -> int:
    """Return the row of the hash table that has this name, or else a free one."""
    size, mask = end - start, len(names) - 1
    slot, at = section, end
    while at > start:
        slot, at = (slot ^ slot >> 29 ^ _last_bytes(data, at, at - start)) * _HASH_FACTOR, at - 8
    slot = (slot ^ slot >> 29) * _HASH_FACTOR >> 36
    while True:
        row = np.uint64(slot & mask)
        if not names[row, SECTION]:
            return slot & mask
        if names[row, SECTION] == section and names[row, NAME_END] - names[row, NAME_START] == size:
            left, other = size, names[row, NAME_START]
            while left > 0 and _last_bytes(data, start + left, left) == _last_bytes(data, other + left, left):
                left -= 8
            if left <= 0:
                return slot & mask
        slot += 1


@kernel
def index_features(
    data: Array, bounds: Array, lists: Array, names: Array, is_sound: Array
) -> tuple[int, int]:
    """Fill the tables of value lists and of names, and clear `is_sound` for each malformed record.

    `names` is a hash table, whose size is a power of two and whose free rows are zero. Return the number of lists and
    of names. If either table is too small, its number is negative.
    """
    used = named = 0
    for row in range(len(bounds) - 1):
        at, end = bounds[row] + HEAD_BYTES, bounds[row + 1] - TAIL_BYTES
        sound = True
        while sound and at < end:
            tag, entry_end, at = _field(data, at, end)
            sound, section = tag != _BAD, tag >> 3
            if tag != _FIELD_1 and tag != _FIELD_2:
                continue
            while sound and entry_end < at:
                tag, entry, entry_end = _field(data, entry_end, at)
                sound = tag != _BAD
                if tag != _FIELD_1:
                    continue
                name_end, kind, count = _parse_short_entry(data, entry, entry_end)
                is_short = section == CONTEXT and count != _BAD
                name, start, stop, step, steps_end = entry + 2, name_end + 4, entry_end, 0, 0
                if not is_short:
                    name, name_end, step, steps_end = _parse_entry(data, entry, entry_end)
                    if name == _BAD:
                        sound = False
                        break
                known = np.uint64(_find_name(data, names, section, name, name_end))
                if not names[known, SECTION]:
                    if 2 * named >= len(names):
                        return used, _FULL
                    names[known, SECTION], names[known, FIRST], named = section, used, named + 1
                    names[known, NAME_START], names[known, NAME_END], names[known, LAST] = (
                        name,
                        name_end,
                        used,
                    )
                # An entry without steps gets one empty list too, which shows that the record has it.
                while True:
                    if not is_short:
                        start, stop = step, steps_end
                        if section == FEATURE_LISTS and step < steps_end:
                            tag, start, stop = _field(data, step, steps_end)
                            sound &= tag != _BAD
                            start = start if tag == _FIELD_1 else stop
                        step = stop
                        kind, start, stop, count = _parse_feature(data, start, stop)
                        sound &= count != _BAD
                    if used == len(lists):
                        return _FULL, named
                    new = np.uint64(used)
                    lists[np.uint64(names[known, LAST]), NEXT] = used
                    lists[new, ROW], lists[new, ENTRY], lists[new, KIND] = row, entry, kind
                    lists[new, START], lists[new, END], lists[new, COUNT], lists[new, NEXT] = (
                        start,
                        stop,
                        count,
                        0,
                    )
                    names[known, LAST], used = used, used + 1
                    names[known, LISTS] += 1
                    if step >= steps_end:
                        break
        is_sound[row] = sound
    return used, named


@kernel
def select_lists(lists: Array, first: int, is_sound: Array, chosen: Array, lengths: Array) -> tuple[int, int]:
    """Copy the lists of one name from the sound records, and count each record's values, or leave its length at -1.

    Of several entries of that name in a record the last one counts. Return the number of lists, and a bit for each kind
    that has values.
    """
    count = kinds = row_start = 0
    at, row, entry = first, -1, -1
    while True:
        # Records are alike, so the coming lists of this name are about as far apart as the next one is.
        prefetch_bytes(lists, (at + _AHEAD * (lists[at, NEXT] - at)) * lists.strides[0])
        if is_sound[lists[at, ROW]]:
            if lists[at, ENTRY] != entry:
                count = row_start if lists[at, ROW] == row else count
                row, entry, row_start = lists[at, ROW], lists[at, ENTRY], count
                lengths[row] = 0
            if lists[at, COUNT]:
                lengths[row] += lists[at, COUNT]
                kinds |= 1 << lists[at, KIND]
                for column in range(NEXT):
                    chosen[count, column] = lists[at, column]
                count += 1
        at = lists[at, NEXT]
        if not at:
            return count, kinds


@kernel
def decode_values(data: Array, lists: Array, kind: int, integers: Array, raw: Array, offsets: Array) -> None:
    """Decode sound lists of one kind: integers into `integers`, and floats and bytes into `raw`.

    `offsets[1:]` gets where each string of bytes ends.
    """
    count = size = 0
    for n in range(len(lists)):
        prefetch_bytes(data, lists[min(n + _AHEAD, len(lists) - 1), START])
        at, end = np.int64(lists[n, START]), np.int64(lists[n, END])
        while at < end:
            tag, start, at = _field(data, at, end)  # type: ignore[arg-type, assignment]
            if not _holds_values(tag, kind):
                continue
            if kind == INTEGERS:
                while start < at:
                    integers[count], start = _varint(data, start, at)  # type: ignore[arg-type]
                    count += 1
                continue
            for position in range(start, at):
                raw[np.uint64(size)], size = _byte(data, position), size + 1
            if kind == BYTES:
                count += 1
                offsets[count] = size
