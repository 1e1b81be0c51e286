"""A number such as 2.500 is never read as 2.5 in a column that has decimal commas, however far apart the two are."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evenkeel.jobs.data.artifacts.inputs import memory_input
from evenkeel.jobs.data.artifacts.new_rows import new_rows
from evenkeel.jobs.data.readers import delimited
from evenkeel.monitor.common.errors import InputError
from support.data import cells, classifier, csv_text, open_new, prepared, refusal, stored_run, write_excel

RAW = {"x": {"kind": "number", "normalize": "none"}}
GROUPED, COMMAS = ["2.500", "700"], ["1.234,5", "0,5"]


def write(path, values):
    labels = [n % 2 for n in range(len(values))]
    path.write_text(csv_text({"x": values, "label": labels}, delimiter="\t"))


@pytest.mark.parametrize("values", [GROUPED * 200 + COMMAS, COMMAS + GROUPED * 200])
def test_in_two_chunks_of_a_file(tmp_path, monkeypatch, values):
    monkeypatch.setattr(delimited, "_BLOCK_CHARACTERS", 500)
    write(tmp_path / "rows.tsv", values)
    message = refusal(tmp_path, RAW, "rows.tsv")
    assert "column x: '2.500' can be read in two ways" in message
    assert f"'1.234,5' in line {2 + values.index('1.234,5')} of {tmp_path / 'rows.tsv'} is read" in message
    data = prepared(tmp_path, RAW, {"files": "rows.tsv", "decimal": ","})
    assert set(cells(data, "x")) == {2500, 700, 1234.5, 0.5}


@pytest.mark.parametrize(
    ("values", "options"), [(COMMAS, {}), (["0.5", *COMMAS], {}), (GROUPED, {"decimal": ","})]
)
def test_in_two_files_of_any_sets(tmp_path, values, options):
    write(tmp_path / "a.tsv", values)
    write(tmp_path / "b.tsv", GROUPED)
    first = {"files": "a.tsv", **options}
    for train, validation in (([first, "b.tsv"], 0), (first, "b.tsv"), ("b.tsv", first)):
        message = refusal(tmp_path, RAW, train, validation=validation)
        assert "b.tsv, line 2, column x: '2.500' can be read in two ways" in message


def test_in_another_column_of_the_file(tmp_path):
    (tmp_path / "rows.tsv").write_text(csv_text({"x": GROUPED, "y": COMMAS, "label": [0, 1]}, delimiter="\t"))
    assert "column x: '2.500' can be read in two ways" in refusal(tmp_path, RAW | {"y": "number"}, "rows.tsv")


def test_a_side_tables_commas_count_for_new_rows(tmp_path):
    (tmp_path / "rows.csv").write_text("item,label\na,0\nb,1\n")
    (tmp_path / "items.tsv").write_text(csv_text({"item": ["a", "b"], "x": COMMAS}, delimiter="\t"))
    write(tmp_path / "new.tsv", GROUPED)
    job, _, stored = stored_run(tmp_path, model=classifier(RAW), join=[{"files": "items.tsv", "key": "item"}])
    with pytest.raises(InputError, match="have decimal commas"), open_new(job, stored, tmp_path / "new.tsv"):
        pass
    with new_rows(stored, job, [memory_input({"x": ["2.500"]})]) as rows:
        assert rows.read(np.arange(1)).cells(stored.layout, "x").tolist() == [[2.5]]


@pytest.mark.parametrize("options", [{}, {"decimal": ","}, {"decimal": ",", "where": "x < 1000"}])
def test_a_workbooks_number_cells_keep_their_values(tmp_path, options):
    write(tmp_path / "a.tsv", COMMAS)
    write_excel(tmp_path / "b.xlsx", {"x": [1.125, 700, "n/a", 2000], "label": [0, 1, 0, 1]})
    data = prepared(tmp_path, RAW, ["a.tsv", {"files": "b.xlsx", **options}])
    assert list(cells(data, "x")[:4]) == [1234.5, 0.5, 1.125, 700]


def test_a_workbook_may_mix_number_cells_with_text(tmp_path):
    write_excel(tmp_path / "rows.xlsx", {"x": [1.125, "2.500", 1.5, "0,5"], "label": [0, 1, 0, 1]})
    data = prepared(tmp_path, RAW, {"files": "rows.xlsx", "decimal": ","})
    assert list(cells(data, "x")) == [1.125, 2500, 1.5, 0.5]


@pytest.mark.parametrize(
    ("source", "values"),
    [({}, ["2.500", "0.5"]), ({"decimal": "."}, ["2.500", "1"]), ({"legacy_types": True}, ["2.500", "1"])],
)
def test_a_file_may_differ_if_it_shows_so_or_its_source_says_so(tmp_path, source, values):
    write(tmp_path / "a.tsv", COMMAS)
    write(tmp_path / "b.tsv", values)
    data = prepared(tmp_path, RAW, ["a.tsv", {"files": "b.tsv", **source}])
    assert list(cells(data, "x")) == [1234.5, 0.5, *map(float, values)]


@pytest.mark.parametrize(
    ("trained", "is_refused"), [(COMMAS, True), (["2.5", "3"], False), (["7", "2.5"] * 200 + ["0,5"], False)]
)
def test_in_new_rows(tmp_path, trained, is_refused):
    write(tmp_path / "rows.tsv", trained)
    write(tmp_path / "new.tsv", GROUPED)
    job, _, stored = stored_run(tmp_path, train="rows.tsv", model=classifier(RAW))
    if is_refused:
        with (
            pytest.raises(InputError, match="the training files have decimal commas"),
            open_new(job, stored, tmp_path / "new.tsv"),
        ):
            pass
    else:
        with open_new(job, stored, tmp_path / "new.tsv") as rows:
            assert rows.read(np.arange(2)).cells(stored.layout, "x")[:, 0].tolist() == [2.5, 700]


@given(st.lists(st.integers(0, 20_000), min_size=2, max_size=80), st.integers(0, 80), st.integers(20, 400))
def test_grouped_numbers_are_read_right_or_not_at_all(tmp_path_factory, numbers, place, block):
    folder, texts = tmp_path_factory.mktemp("grouped"), [f"{n:,}".replace(",", ".") for n in numbers]
    write(folder / "rows.tsv", [*texts[:place], "1.234,5", *texts[place:]])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delimited, "_BLOCK_CHARACTERS", block)
        try:
            found = list(cells(prepared(folder, RAW, "rows.tsv"), "x"))
        except InputError as error:
            assert "can be read in two ways" in str(error) and max(numbers) >= 1000
        else:
            assert found == [*numbers[:place], 1234.5, *numbers[place:]]
