"""New files are read with the training source's options where those fit, and each file keeps its own label."""

import json
import shutil

import numpy as np
import openpyxl
import pytest
import yaml

from support.common import summary_of, train_here
from support.inference import command

CITIES = {"dear": "Москва", "cheap": "Тверь"}
OPTIONS = {"encoding": "cp1251", "decimal": ","}


def write_lines(path, lines, encoding="cp1251"):
    path.write_bytes("".join(f"{line}\n" for line in lines).encode(encoding))
    return path


def edit_job(run, tmp_path, edit):
    """Return a copy of the run, with `edit` applied to its job's `data` section."""
    copy = shutil.copytree(run, tmp_path / "edited")
    job = yaml.safe_load((copy / "job.yaml").read_text())
    edit(job["data"])
    (copy / "job.yaml").write_text(yaml.safe_dump(job, sort_keys=False))
    return copy


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Prices such as `1.234` are in the thousands, and each file holds one class."""
    folder = tmp_path_factory.mktemp("reading")
    for name, thousands in (("dear", 5), ("cheap", 1)):
        lines = [f"{CITIES[name]}\t{thousands}.{200 + n}" for n in range(40)]
        for kind in ("train", "held"):
            write_lines(folder / f"{kind}-{name}.tsv", ["city\tprice", *lines[kind == "held" :]])

    def sources(kind):
        dear = {"files": f"{kind}-dear.tsv", "label": "dear", "domain": "north", "weight": 3}
        return [dear | OPTIONS, {"files": f"{kind}-cheap.tsv", "label": "cheap", "domain": "south"} | OPTIONS]

    model = {"kind": "classifier", "features": {"city": "id", "price": "number"}, "layers": [4]}
    job = {
        "data": {"train": sources("train"), "validation": sources("held")},
        "model": model | {"adversary": {"layers": []}},
        "train": {"max_steps": 10, "batch_size": 16},
    }
    (folder / "job.yaml").write_text(yaml.safe_dump(job))
    train_here(folder / "job.yaml", folder / "run")
    return folder / "run"


@pytest.fixture(scope="module")
def expected(run):
    """The probability for the city Тверь at a price of 1234."""
    rows = command("predict", run, run.parent / "train-cheap.tsv", "--keep", "price").rows
    return next(row["probability"] for row in rows if row["price"] == "1.234")


@pytest.mark.parametrize("encoding", ["cp1251", "utf-8"])
def test_a_new_file_inherits_the_decimal_mark_and_the_encoding_unless_it_is_utf8(
    run, expected, tmp_path, encoding
):
    file = write_lines(tmp_path / "new.tsv", ["city\tprice", "Тверь\t1.234"], encoding)
    done = command("predict", run, file)
    assert done.rows[0]["probability"] == expected
    assert "with decimal ','" in done.err and "does not know" not in done.err


def test_evaluate_inherits_them_too(run, tmp_path):
    original = run.parent / "held-cheap.tsv"
    copy, flags = shutil.copy(original, tmp_path), ["--json", "--read", "label=cheap"]
    new, known = (json.loads(command("evaluate", run, file, *flags).out) for file in (copy, original))
    assert new["metrics"]["logloss"] == known["metrics"]["logloss"]


def test_read_overrides_what_is_inherited(run, expected, tmp_path):
    file = write_lines(tmp_path / "new.tsv", ["city\tprice", "Тверь\t1,234"], "koi8-r")
    done = command("predict", run, file, "--read", "decimal=.", "--read", "encoding=koi8-r")
    assert done.rows[0]["probability"] == expected
    assert command("predict", run, file, "--read", "decimal=x", status=2).err.count("--read: decimal") == 1


@pytest.mark.parametrize("name", ["other.csv", "other.tsv"])
def test_a_file_of_another_layout_inherits_no_decimal_mark_and_flags_ambiguous_cells(
    run, expected, tmp_path, name
):
    done = command("predict", run, write_lines(tmp_path / name, ["city,price", "Тверь,1.234", "Тверь,1234"]))
    assert [row["probability"] for row in done.rows] == ["", expected]
    assert "can be read in two ways" in done.rows[0]["problem"] and "--read KEY=VALUE" in done.err
    done = command(
        "predict", run, write_lines(tmp_path / name, ["city,price", "Тверь,1234.0", "Тверь,0.125"])
    )
    assert [row["problem"] for row in done.rows] == ["", ""] and done.rows[0]["probability"] == expected


def test_a_delimiter_and_a_sheet_carry_over_where_the_file_has_them(run, expected, tmp_path):
    def edit(data):
        data["train"][0] |= {"files": ["gone.txt"], "delimiter": "#"}
        data["train"][1] |= {"files": ["gone.xlsx"], "sheet": "Prices"}

    edited = edit_job(run, tmp_path, edit)
    files = [write_lines(tmp_path / "a.txt", ["city#price", "Тверь#1.234"])]
    files.append(write_lines(tmp_path / "b.txt", ["city|price", "Тверь|1234"]))
    for sheets in ({"Old": 9, "Prices": 1234}, {"Only": 1234}):
        book = openpyxl.Workbook()
        for title, price in sheets.items():
            sheet = book.create_sheet(title)
            sheet.append(["city", "price"])
            sheet.append(["Тверь", price])
        files.append(tmp_path / f"{len(sheets)}.xlsx")
        book.save(files[-1])
    assert [command("predict", edited, file).rows[0]["probability"] for file in files] == [expected] * 4


def test_each_file_of_a_glob_keeps_its_own_label_weight_and_domain(run):
    found = json.loads(command("evaluate", run, run.parent / "held-*.tsv", "--json").out)
    assert found["metrics"] == pytest.approx(summary_of(run)["metrics"]["validation"], abs=1e-6)
    assert dict(zip(found["classes"], np.sum(found["confusion"], 1), strict=True)) == {
        "cheap": 39,
        "dear": 117,
    }


def test_a_file_without_a_label_of_its_own_or_with_two_is_refused(run, tmp_path):
    file = shutil.copy(run.parent / "held-dear.tsv", tmp_path)
    assert "no column label" in command("evaluate", run, file, status=2).err

    def name_it_twice(data):
        for source in data["train"]:
            source["files"] = [file]

    edited = edit_job(run, tmp_path, name_it_twice)
    assert "differ in domain, label, weight" in command("evaluate", edited, file, status=2).err
    found = json.loads(command("evaluate", edited, file, "--json", "--read", "label=dear").out)
    assert np.sum(found["confusion"]) == 117
    assert len(command("predict", edited, file).rows) == 39
