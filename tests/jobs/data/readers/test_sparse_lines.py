"""LIBSVM, libffm, and both orders of Paddle's slots."""

import numpy as np
import pytest
from sklearn.datasets import dump_svmlight_file

from evenkeel.jobs.data.readers import libsvm
from evenkeel.monitor.common.errors import InputError
from support.data import classifier, prepared, read_raw


def written(folder, text):
    (folder / "train.txt").write_text(text)
    return folder / "train.txt"


def test_libsvm_with_all_its_options(tmp_path):
    text = "# made by hand\n+1 qid:3 1:0.5 40:-2e1 # doc:7 a b\n\n-1\tqid:4  2:+.25 \n-1 qid:4\n7:1\n1 3:x\n1 2:1"
    columns, lines, malformed = read_raw(written(tmp_path, text))
    assert columns == {
        "label": ["1", "-1", "-1", None, "1"],
        "qid": ["3", "4", "4", None, None],
        "features": [[("1", 0.5), ("40", -20)], [("2", 0.25)], [], [("7", 1)], [("2", 1)]],
    }
    assert (lines, malformed) == ([2, 4, 5, 6, 8], {7: "holds '3:x', which is not index:value"})


def test_libsvm_as_scikit_learn_writes_it(tmp_path, monkeypatch):
    monkeypatch.setattr(libsvm, "_BLOCK_CHARACTERS", 200)
    random = np.random.default_rng(0)
    matrix = (random.normal(size=(60, 9)) * (random.random((60, 9)) < 0.3)).astype(np.float32)
    labels = random.choice([-1, 1], 60)
    dump_svmlight_file(matrix, labels, str(tmp_path / "a9a"), comment="notes")
    columns = read_raw(tmp_path / "a9a")[0]
    assert [[dict(row).get(str(n), 0) for n in range(9)] for row in columns["features"]] == matrix.tolist()
    data = prepared(tmp_path, train="a9a", model=classifier({"features": "ids"}))
    assert data.class_rows == [np.sum(labels < 0), np.sum(labels > 0)]


def test_libffm_has_a_column_for_each_field(tmp_path):
    path = written(tmp_path, "1 0:5:1 2:40:0.5 0:6:2\n0 10:7:1\n")
    assert read_raw(path)[0] == {
        "label": ["1", "0"],
        "field_0": [[("5", 1), ("6", 2)], []],
        "field_2": [[("40", 0.5)], []],
        "field_10": [[], [("7", 1)]],
    }
    with pytest.raises(InputError, match="has no column field_3"):
        read_raw(path, ["field_3"])
    assert read_raw(path, ["field_3"], columns=["field_3"])[0] == {"field_3": [[], []]}


def test_a_cut_off_libsvm_line(tmp_path):
    with pytest.raises(InputError, match="looks cut off: its last line, line 3"):
        read_raw(written(tmp_path, "1 1:1\n0 2:1\n1 3:"))


def test_named_columns_still_read_such_lines_as_delimited_text(tmp_path):
    path = written(tmp_path, "1 5:1\n0 6:1\n")
    assert read_raw(path, columns=["label", "a"])[0] == {"label": ["1", "0"], "a": ["5:1", "6:1"]}


@pytest.mark.parametrize("slots", [("click", "user", "seen"), ("1", "2", "3")])
@pytest.mark.parametrize("is_reversed", [False, True])
@pytest.mark.parametrize("is_wanted", [False, True])
def test_both_orders_of_slots(tmp_path, slots, is_reversed, is_wanted):
    rows = [([str(n % 2)], [str(n)], [str(n + 100), str(n + 200)]) for n in range(20)]
    pairs = [[(slot, own) for slot, cell in zip(slots, row, strict=True) for own in cell] for row in rows]
    step = -1 if is_reversed else 1
    path = written(
        tmp_path, "".join(" ".join(":".join(own[::step]) for own in line) + "\n" for line in pairs)
    )
    expected = dict(zip(slots, map(list, zip(*rows, strict=True)), strict=True))
    assert read_raw(path, list(slots) if is_wanted else None)[0] == expected


def test_rare_slots_with_few_values_are_not_turned_around(tmp_path):
    path = written(tmp_path, "".join(f"w{n}:1 w{n + 1}:2\n" for n in range(20)))
    assert "w7" in read_raw(path)[0]


def test_an_order_of_slots_that_the_file_does_not_show(tmp_path):
    path = written(tmp_path, "0:1 1:2\n1:1 2:2\n2:1 0:2\n")
    with pytest.raises(InputError, match="Set the source's `slot_order`"):
        read_raw(path, ["1", "2"])
    assert read_raw(path, ["1"], slot_order="value:slot")[0]["1"] == [["0"], ["1"], ["2"]]
    assert read_raw(path, ["1", "2"], legacy_types=True)[0]["1"] == [["2"], ["1"], None]
