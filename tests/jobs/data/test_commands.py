"""`evenkeel check` and `evenkeel init`."""

import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.job_file import load_job
from evenkeel.launcher.commands.data import check, init
from evenkeel.monitor.common.errors import InputError
from support.common import evenkeel, movielens
from support.data import WRITERS, csv_text, job_file, table, write_csv


def test_the_profile(tmp_path, capsys):
    prices = ["", "oops", *[2] * 198]
    write_csv(tmp_path / "rows.csv", {"item": [1, 2, 3, 4] * 50, "price": prices, "label": [0, 0, 0, 1] * 50})
    (tmp_path / "items.csv").write_text("item,kind\n1,a\n2,a\n2,b\n3,b\n")
    (tmp_path / "late.csv").write_text("item,price,label\n1,2,0\n9,2,1\n")
    features = {
        "item": {"kind": "id", "dim": 1000},
        "kind": {"kind": "id", "hash_buckets": 10**8},
        "price": "number",
    }
    check(job_file(tmp_path, features, validation="late.csv", join={"files": "items.csv", "key": "item"}))
    printed = capsys.readouterr().out.replace(f"{tmp_path}/", "")
    for expected in [
        "train: 199 rows from 1 file, 25.1% positive\n",
        "validation: 2 rows, 50.0% positive\n  item: 1 of 2 ids (50.0%) unseen in training",
        "price  number   mean 2, median 2, from 2 to 2; 1 empty, first in rows.csv, line 2\n",
        "quarantined: 1 row\n  rows.csv, line 3, column price: 'oops' is not a finite number\n",
        " GB a rank, for 4.8 GB of embeddings and optimizer slots",
        "items.csv, line 4: item 2 has a row already",
        "items.csv has no row for 50 training rows, such as item 4 in rows.csv, line 5",
        "job.yaml is ready to run",
    ]:
        assert expected in printed


def test_bad_data_is_exit_2_without_a_traceback(tmp_path):
    done = evenkeel("check", job_file(tmp_path, train="part-*"), status=2)
    assert done.stderr == f"Error: {tmp_path}/part-* matches no file.\n"


def drafted(path, label=None):
    output = path.parent / "drafted.yaml"
    output.unlink(missing_ok=True)
    init(str(path), output, label)
    job = load_job(output)
    return job, Dataset(job)


def kinds(job):
    return {name: feature.kind for name, feature in job.model.inputs().items()}


@pytest.mark.parametrize("name", WRITERS)
def test_a_draft_from_every_format(tmp_path, name):
    WRITERS[name](tmp_path / name, table())
    job, data = drafted(tmp_path / name)
    assert kinds(job) == {"user": "id", "item": "id", "seen": "ids", "price": "number", "shape": "numbers"}
    assert (list(job.model.user), data.train.size, data.invalid_rows) == (["user"], 40, 0)


def test_a_draft_from_a_spreadsheet_export(tmp_path):
    columns = {
        "": range(200),
        "Order": [f"o{n}" for n in range(200)],
        "Shop": ["main"] * 200,
        "Day": [f"2024-01-{n % 28 + 1:02}" for n in range(200)],
        "Zip": ["01234", "99999"] * 100,
        "Net price": [f"{n},5" for n in range(200)],
        "Status": ["kept", "kept", "kept", "sent back"] * 50,
    }
    (tmp_path / "orders.csv").write_text("Orders of January\n\n" + csv_text(columns, delimiter=";"))
    job, data = drafted(tmp_path / "orders.csv")
    assert kinds(job) == {"Zip": "id", "Net price": "number"}
    assert (job.data.label.column, job.data.label.positive, data.train.size) == ("Status", "sent back", 200)
    text = (tmp_path / "drafted.yaml").read_text()
    assert re.findall(r"Not used: (.*)", text) == [
        "Order (different in every row)",
        "Shop (the same in all rows)",
        "Day (a time)",
        '"" (a column without a name)',
    ]
    assert "by_time: Day" in text


def test_a_draft_from_a_file_without_a_header(tmp_path):
    (tmp_path / "ratings.dat").write_text("".join(f"{n % 59}::{n % 67}::{n % 5 + 1}\n" for n in range(200)))
    job, data = drafted(tmp_path / "ratings.dat", "c3")
    assert (job.data.label.at_least, data.train.size, kinds(job)) == (3, 200, {"c1": "id", "c2": "id"})


def test_a_draft_from_sentences_without_a_label(tmp_path, capsys):
    (tmp_path / "good.txt").write_text(
        "".join(f'"fine{", fine" * (n % 4)} film {"very " * n}\n' for n in range(20))
    )
    job, data = drafted(tmp_path / "good.txt")
    assert (kinds(job), job.data.train[0].label, data.train.size) == ({"text": "text"}, 1, 20)
    assert "no column looks like a label" in capsys.readouterr().out


def test_a_draft_from_texts_and_class_names(tmp_path):
    columns = {
        "body": [f"Please refund order {n}, it came late." for n in range(30)],
        "note": ["请退款给我", "东西坏了"] * 15,
        "tags": ["Film Noir|Sci Fi|War", "Drama|Short Film"] * 15,
        "class": ["billing", "delivery", "other"] * 10,
    }
    write_csv(tmp_path / "tickets.csv", columns)
    job, data = drafted(tmp_path / "tickets.csv")
    assert kinds(job) == {"body": "text", "note": "text", "tags": "ids"}
    assert (job.model.kind, data.classes) == ("classifier", ["billing", "delivery", "other"])


odd_names = st.sampled_from(
    ["${HOME}", "a*", "a..b", "null", "1e3", "<<", "x: y #z", "a\u2028b", "é\x85x", "'", "- a"]
)


@settings(max_examples=20)
@given(st.lists(odd_names, min_size=2, max_size=3, unique=True))
def test_column_names_stay_text_in_a_draft(tmp_path, names):
    WRITERS["rows.parquet"](tmp_path / "rows.parquet", {name: ["a", "b"] * 5 for name in names})
    job, _ = drafted(tmp_path / "rows.parquet", names[0])
    assert [job.data.label.column, *(feature.column for feature in job.model.inputs().values())] == names


def test_init_writes_beside_relative_paths_and_overwrites_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "jobs").mkdir()
    write_csv(tmp_path / "rows.csv", table())
    init("r*.csv", Path("jobs/a.yaml"))
    assert Dataset(load_job(Path("jobs/a.yaml"))).train.size == 40
    with pytest.raises(InputError, match="exists"):
        init("rows.csv", Path("rows.csv"))


def test_a_draft_from_movielens(tmp_path):
    init(str(movielens() / "ratings.csv"), tmp_path / "job.yaml")
    job = load_job(tmp_path / "job.yaml")
    assert (list(job.model.user), list(job.model.item)) == (["userId"], ["movieId"])
    assert Dataset(job).train.size == 100_836
