"""Examples and sequence examples are decoded into typed columns."""

import struct
import zlib

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from evenkeel.jobs.data.readers import tfrecord
from evenkeel.monitor.common.errors import InputError
from support.data import cells, decoded, example, framed, prepared, read_raw, refusal, sequence_example

values = st.one_of(
    st.lists(st.integers(-(2**63), 2**63 - 1), max_size=3),
    st.lists(st.floats(width=32, allow_nan=False), max_size=40),
    st.lists(st.text("aé ", max_size=150), max_size=3),
)


def write(path, payloads):
    path.write_bytes(b"".join(map(framed, payloads)))
    return path


def as_list(cell):
    return cell if cell is None or isinstance(cell, list) else [cell]


@settings(
    max_examples=40,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.lists(values, min_size=1, max_size=6), st.booleans(), st.sampled_from([16, 100, 1 << 16]))
def test_any_values_survive_in_blocks_of_any_size(tmp_path, monkeypatch, written, is_sequence, block):
    monkeypatch.setattr(tfrecord, "_MAX_BLOCK_BYTES", block)
    records = [{type(own[0]).__name__ if own else "empty": own} for own in written]
    payloads = [
        sequence_example({}, {name: [own[:1], own[1:]] for name, own in record.items()})
        if is_sequence
        else example(record)
        for record in records
    ]
    columns, lines, malformed = read_raw(write(tmp_path / "rows.tfrecord", payloads))
    assert (lines, malformed) == (list(range(1, len(records) + 1)), {})
    assert set(columns) == {name for record in records for name in record}
    for name, found in columns.items():
        assert list(map(as_list, found)) == [record.get(name) for record in records]


def test_a_feature_list_is_a_list(tmp_path):
    histories = [[3, 1, 2], [], [[4, 5], [6]]]
    write(tmp_path / "rows.tfrecord", [sequence_example({"label": 1}, {"seen": own}) for own in histories])
    data = prepared(tmp_path, {"seen": "ids"}, "rows.tfrecord")
    assert decoded(data, "seen") == [["3", "1", "2"], [], ["4", "5", "6"]]
    released = {"files": "rows.tfrecord", "legacy_types": True}
    assert "no column seen" in refusal(tmp_path, {"seen": "ids"}, released)


def test_a_name_in_both_the_context_and_the_feature_lists(tmp_path, monkeypatch):
    both, listed = sequence_example({"item": 7}, {"item": [1, 2]}), sequence_example({}, {"item": [3]})
    path = write(tmp_path / "rows.tfrecord", [listed, both])
    assert read_raw(path)[0] == {"feature_lists.item": [[3], [1, 2]], "item": [None, [7]]}
    monkeypatch.setattr(tfrecord, "_BLOCK_RECORDS", 1)
    assert list(map(as_list, read_raw(path, ["feature_lists.item"])[0]["feature_lists.item"])) == [
        [3],
        [1, 2],
    ]
    with pytest.raises(InputError, match=r"Name the column feature_lists\.item"):
        read_raw(path, ["item"])


def test_floats_as_ids_keep_their_spelling(tmp_path):
    floats = [0.1, 17.0, float("nan"), 3e7, *[2.5] * 100]
    write(
        tmp_path / "rows.tfrecord",
        [example({"x": own, "y": own, "label": n % 2}) for n, own in enumerate(floats)],
    )
    data = prepared(tmp_path, {"x": "id", "y": {"kind": "number", "normalize": "none"}}, "rows.tfrecord")
    assert set(data.features.vocabulary("x").to_pylist()) >= {"0.10000000149011612", "17", "2.5"}
    assert [(error.line, "lost digits" in error.problem) for error in data.row_errors] == [(4, True)]
    assert cells(data, "y")[:2] == [0.10000000149011612, 17]


@pytest.mark.parametrize("block", [1, 100])
def test_records_that_disagree_on_kind_or_case(tmp_path, monkeypatch, block):
    records = [{"x": ["a", "b"]}, {"X": 7}, {"x": 0.5, "X": 1}, {}, {"x": 8}, {"x": b"\xff"}]
    path = write(tmp_path / "rows.tfrecord", map(example, records))
    monkeypatch.setattr(tfrecord, "_BLOCK_RECORDS", block)
    assert read_raw(path, ["x"])[0]["x"] == [["a", "b"], ["7"], ["0.5"], None, ["8"], [r"\xff"]]


@pytest.mark.parametrize(("legacy", "expected"), [(False, "0xff01"), (True, "\\xff\x01")])
def test_binary_ids(tmp_path, legacy, expected):
    write(tmp_path / "rows.tfrecord", [example({"x": own, "label": 1}) for own in (b"\xff\x01", b"plain")])
    data = prepared(tmp_path, {"x": "id"}, {"files": "rows.tfrecord", "legacy_types": legacy})
    assert set(data.features.vocabulary("x").to_pylist()) == {expected, "plain"}


def test_other_encodings_of_the_same_message(tmp_path):
    def feature_x(kind, content):
        # The value comes before the name, and a field that no schema has comes last.
        entry = bytes([0x12, len(content) + 2, kind << 3 | 2, len(content)]) + content + b"\x0a\x01x\x48\x01"
        return bytes([0x0A, len(entry) + 2, 0x0A, len(entry)]) + entry

    unpacked, merged = feature_x(3, b"\x08\x05\x08\x06"), example({"x": 1}) + example({"x": [2, 3]})
    bad_name = example({"x": 1, "é": 2}).replace("é".encode(), b"\xff\xff")
    path = write(tmp_path / "a.tfrecord", [unpacked, feature_x(3, b"\x0a\x01\x80"), merged, bad_name])
    assert read_raw(path) == ({"x": [[5, 6], [2, 3]]}, [1, 3], dict.fromkeys([2, 4], "is not a tf.Example"))
    path = write(tmp_path / "b.tfrecord", [feature_x(2, b"\x0d" + struct.pack("<f", 1.5))])
    assert read_raw(path)[0] == {"x": [1.5]}


def test_thousands_of_names_and_of_empty_steps(tmp_path):
    context = {f"f{n}": n for n in range(1500)}
    path = write(tmp_path / "rows.tfrecord", [sequence_example(context, {"steps": [[]] * 30_000 + [9]})])
    assert read_raw(path, ["f0", "f1499", "steps"])[0] == {"f0": [0], "f1499": [1499], "steps": [9]}


@pytest.mark.parametrize("level", range(10))
@pytest.mark.parametrize("window", [9, 15, 31])
def test_any_level_of_zlib_and_gzip(tmp_path, level, window):
    content = b"".join(framed(example({"x": n})) for n in range(300))
    (tmp_path / "shard").write_bytes(zlib.compress(content, level, window))
    assert read_raw(tmp_path / "shard")[0] == {"x": list(range(300))}


def test_a_record_whose_length_looks_like_a_pickle(tmp_path):
    path = write(tmp_path / "shard", [example({"x": "a" * 622})])
    assert path.read_bytes()[:2] == b"\x80\x02"
    assert read_raw(path)[1] == [1]
