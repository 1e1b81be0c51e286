"""Globs, joins, the cache, and what a resume takes for the same data."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.data.features import UNKNOWN_ROW
from evenkeel.jobs.data.readers import delimited
from evenkeel.jobs.data.sources.changes import refuse_changed_files
from evenkeel.jobs.job_file import load_job
from evenkeel.launcher.runs.fingerprint import compute_fingerprint, diff_fingerprints
from evenkeel.monitor.common.errors import InputError
from support.data import FEATURES, WRITERS, cells, contents, job_file, prepared, refusal, table, write_csv

RAW = {"kind": "number", "normalize": "none"}


@pytest.fixture
def reads(monkeypatch):
    """The names of the delimited files that are read."""
    names, read = [], delimited.read
    monkeypatch.setattr(delimited, "read", lambda path, *rest: names.append(path.name) or read(path, *rest))
    return names


def test_shards_in_any_formats_equal_one_file(tmp_path):
    whole, shards = table(60), tmp_path / "day [1]"
    write_csv(tmp_path / "rows.csv", whole)
    shards.mkdir()
    (shards / "_SUCCESS").touch()
    for n, name in enumerate(["rows.csv", "rows.jsonl", "rows.parquet"]):
        WRITERS[name](shards / name, {key: whole[key][20 * n : 20 * n + 20] for key in reversed(whole)})
    expected = contents(prepared(tmp_path))
    for source in ("day [1]", "day [1]/*", "d*/**/rows.*", {"files": ["day [1]/*.csv", "day [1]/r*"]}):
        assert contents(prepared(tmp_path, train=source)) == expected
    assert prepared(tmp_path, train="day [1]").train.place(21) == (str(shards / "rows.jsonl"), 2)


def test_files_that_are_not_there(tmp_path):
    (tmp_path / "empty.csv").touch()
    (tmp_path / "header.csv").write_text("user,label\n")
    assert "part-*.csv matches no file" in refusal(tmp_path, train="part-*.csv")
    assert "rows.csv does not exist" in refusal(tmp_path)
    assert "empty.csv is empty" in refusal(tmp_path, train="empty.csv")
    assert "header.csv has no rows" in refusal(tmp_path, {"user": "id"}, "header.csv")


def test_wrong_columns(tmp_path):
    write_csv(tmp_path / "rows.csv", table())
    assert "Did you mean price?" in refusal(tmp_path, {"prize": "number"})
    assert "reads the label's column" in refusal(tmp_path, {"label": "number"})
    (tmp_path / "rows.csv").write_text("user,user,label\na,b,1\n")
    assert "2 columns named user" in refusal(tmp_path, {"user": "id"})


@pytest.mark.parametrize("name", WRITERS)
def test_a_shard_with_other_columns_is_named(tmp_path, name):
    write_csv(tmp_path / "first.csv", table())
    WRITERS[name](tmp_path / name, {key: cells for key, cells in table().items() if key != "price"})
    assert f"{name} has no column price" in refusal(tmp_path, train=["first.csv", name])


def test_a_join(tmp_path):
    (tmp_path / "rows.csv").write_text("item,label\n17.0,1\n18,0\n99,1\n17,0\n")
    (tmp_path / "items.csv").write_text("Item,size,kind\n18,4,b\n17,1,a\n18,100,c\n5,1000,d\n")
    data = prepared(tmp_path, {"size": RAW, "kind": "id"}, join={"files": "items.csv", "key": "item"})
    assert cells(data, "size") == [1, 4, 2, 1]
    assert cells(data, "kind") == [2, 3, UNKNOWN_ROW, 2]
    assert data.train.cell(1, "size") == ("size", "4")
    assert data.train.cell(2, "size") == ("size", "(no row in items.csv)")
    assert "items.csv, line 4: item 18 has a row already" in data.remarks[0]
    assert f"no row for 1 training row, such as item 99 in {tmp_path}/rows.csv, line 4" in data.remarks[1]


def test_a_join_that_matches_nothing(tmp_path):
    (tmp_path / "rows.csv").write_text("item,label\n1,1\n2,0\n")
    (tmp_path / "items.csv").write_text("item,size\ni1,4\n")
    assert "No item of the training rows has a row in" in refusal(
        tmp_path, {"size": RAW}, join={"files": "items.csv", "key": "item"}
    )


def test_leading_zeros(tmp_path):
    (tmp_path / "rows.csv").write_text("item,label\n007,1\n12,0\n")
    (tmp_path / "items.csv").write_text("item,size\n7,4\n12,8\n")
    (tmp_path / "both.csv").write_text("item,label\n007,1\n7,0\n")
    job = {"features": {"size": RAW}, "join": {"files": "items.csv", "key": "item"}}
    assert f"item is 7 in {tmp_path}/items.csv, and 007 in {tmp_path}/rows.csv" in refusal(tmp_path, **job)
    assert cells(prepared(tmp_path, **job, leading_zeros="ignore"), "size") == [4, 8]
    assert cells(prepared(tmp_path, **job, leading_zeros="keep"), "size") == [8, 8]
    assert cells(prepared(tmp_path, {"item": "id"}, ["both.csv", "rows.csv"]), "item") == [2, 4, 2, 3]


def test_only_new_or_changed_files_are_read(tmp_path, reads):
    for day in (1, 2):
        write_csv(tmp_path / f"day{day}.csv", table(seed=day))
    first = contents(prepared(tmp_path, train="day*.csv"))
    assert contents(prepared(tmp_path, train="day*.csv")) == first
    write_csv(tmp_path / "day3.csv", table(seed=3))
    prepared(tmp_path, FEATURES | {"user": {"kind": "id", "min_count": 2}}, "day[23].csv", validation=0.5)
    assert sorted(reads) == ["day1.csv", "day2.csv", "day3.csv"]
    write_csv(tmp_path / "day1.csv", table(seed=4))
    assert contents(prepared(tmp_path, train="day[12].csv")) != first
    assert reads[3:] == ["day1.csv"]


def test_many_at_once_read_a_file_once_and_a_damaged_cache_is_rebuilt(tmp_path, reads):
    write_csv(tmp_path / "rows.csv", table())
    job = load_job(job_file(tmp_path, cache="cache"))
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda _: contents(Dataset(job)), range(4)))
    assert reads == ["rows.csv"]
    for part in (tmp_path / "cache").rglob("*.arrow"):
        part.write_bytes(b"cut")
    assert found == [contents(Dataset(job))] * 4


def test_a_cache_that_cannot_be_written(tmp_path):
    write_csv(tmp_path / "rows.csv", table())
    assert "Set data.cache" in refusal(tmp_path, cache="rows.csv/cache")


def test_a_file_that_grows_while_it_is_read(tmp_path, monkeypatch):
    def read_while_written(path, *rest, read=delimited.read):
        yield from read(path, *rest)
        write_csv(path.location, table(41))

    write_csv(tmp_path / "rows.csv", table())
    monkeypatch.setattr(delimited, "read", read_while_written)
    assert "rows.csv changed while it was read" in refusal(tmp_path)


def _identity(path, *overrides):
    job = load_job(path, overrides)
    return compute_fingerprint(job, Dataset(job))


@pytest.fixture
def begun(tmp_path):
    (tmp_path / "a").mkdir()
    for day in (1, 2):
        write_csv(tmp_path / "a" / f"day{day}.csv", table(seed=day))
    path = job_file(tmp_path / "a", train="day*.csv", validation=0.2)
    return path, _identity(path)


def test_a_resume_may_move_the_data_and_change_the_length(tmp_path, begun):
    shutil.move(tmp_path / "a", tmp_path / "b")
    now = _identity(tmp_path / "b/job.yaml", "ranks=3", "train.epochs=9", "train.optimizer.learning_rate=1")
    assert diff_fingerprints(begun[1], now) == []


def test_a_resume_names_the_files_that_differ(begun):
    path, stored = begun
    write_csv(path.with_name("day1.csv"), table(seed=5))
    write_csv(path.with_name("day3.csv"), table(seed=6))
    path.with_name("day2.csv").unlink()
    found = [text.removeprefix(f"{path.parent}/") for text in diff_fingerprints(stored, _identity(path))]
    assert found == ["day1.csv has changed", "day3.csv is new", "day2.csv is no longer read"]
    with pytest.raises(InputError, match=r"day1\.csv has changed"):
        refuse_changed_files(stored["files"], Dataset(load_job(path)).tables)


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("seed=1", "seed"),
        ("model.embedding_dim=2", "model.embedding_dim"),
        ("data.balance=true", "data.balance"),
        ("data.downsample.negatives=0.5", "data.downsample.negatives"),
        ("data.reweight={columns: price, bins: 2}", "data.reweight"),
        ("data.validation.by_time=price", "data.validation.by_time"),
        ("data.train.weight_column=price", "data.train.0.weight_column"),
        ("data.train.decimal=.", "data.train.0.decimal"),
    ],
)
def test_a_resume_names_the_setting_that_differs(begun, override, named):
    (found,) = diff_fingerprints(begun[1], _identity(begun[0], override))
    assert found.startswith(f"{named} was ")
