"""Folders and globs, as Spark and Hive mean them."""

import gzip
import json

import pyarrow as pa
import pytest

from evenkeel.jobs.data.cache.schema_changes import added_columns
from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.data.files import find_files
from evenkeel.jobs.data.findings.report import DataReport
from evenkeel.jobs.job_file import load_job
from evenkeel.jobs.spec.data import Files
from evenkeel.launcher.runs.plan import RewindOptions, plan_run
from evenkeel.monitor.common.errors import InputError
from support.common import train_here
from support.data import classifier, contents, job_file, training_rows, write_csv
from support.lake import FEATURES, click_log, ids_of, opened, row_numbers, write_part, write_partitioned

LOG = click_log()
PART = LOG.drop_columns(["dt", "hour"])
LEFTOVERS = [
    "_temporary/0/_temporary/attempt_1/dt=2026-03-03/hour=2/part-9.parquet",
    "dt=2026-03-01/_temporary/0/hour=2/part-9.parquet",
    ".spark-staging-17/dt=2026-03-01/hour=2/part-9.parquet",
    "dt=2026-03-02/hour=2/.part-0.parquet.crc",
    "dt=2026-03-02/hour=2/part-1.parquet._COPYING_",
    "dt=2026-03-02/hour=2/part-2.parquet.tmp",
    "dt=2026-03-02/hour=10/_committed_17.parquet",
    "dt=2026-03-02_$folder$",
]


@pytest.fixture
def table(tmp_path):
    return write_partitioned(tmp_path / "clicks", LOG)


def planned(folder, source, exclude=(), features=FEATURES):
    job = load_job(job_file(folder, train=source, model=classifier(features)))
    return plan_run(job, None, RewindOptions(None, exclude))


@pytest.mark.parametrize(
    "pattern",
    ["clicks", "clicks/", "clicks/**", "clicks/**/*.parquet", "clicks/*/*/*", "clicks/dt=*", "clicks/*"],
)
def test_a_partitioned_table_gives_the_flat_files_rows_in_their_order(tmp_path, table, pattern):
    for name in LEFTOVERS:
        write_part(table / name, PART)
    write_part(table / "dt=2026-03-01/hour=2/part-7.parquet", PART.slice(0, 0))
    (table / "dt=2026-03-01/hour=2/part-7.parquet").touch()
    write_part(tmp_path / "flat.parquet", LOG)
    assert contents(opened(tmp_path, pattern)) == contents(opened(tmp_path, "flat.parquet"))


def test_unfinished_files_and_those_beside_partitions_are_named_and_not_read(tmp_path, table):
    write_part(table / "sample.parquet", LOG)
    write_part(table / LEFTOVERS[4], PART)
    (notice,) = planned(tmp_path, "clicks").notices
    assert "sample.parquet" in notice and "_COPYING_" in notice and "_SUCCESS" not in notice
    assert row_numbers(opened(tmp_path, "clicks")) == list(range(120))


def test_a_hidden_file_is_read_if_it_is_asked_for(tmp_path):
    for name in ("_a.parquet", "b.parquet", "c.part"):
        write_part(tmp_path / name, LOG)
    for pattern, found in (("_a.parquet", "_a.parquet"), ("_*", "_a.parquet"), ("*.part", "c.part")):
        assert [file.name for file in find_files(Files(files=[str(tmp_path / pattern)]))] == [found]


def test_a_folder_of_only_unfinished_files_says_so(tmp_path):
    write_part(tmp_path / "clicks" / LEFTOVERS[0], PART)
    with pytest.raises(InputError, match=r"no file but unfinished ones, such as .*_temporary"):
        opened(tmp_path, "clicks")


def test_one_partition_still_has_its_columns(tmp_path, table):
    for source in ("clicks/dt=2026-03-02/hour=10", "clicks/dt=2026-03-02/hour=10/part-0.parquet"):
        data = opened(tmp_path, source)
        assert (set(ids_of(data, "dt")), set(ids_of(data, "hour"))) == ({"2026-03-02"}, {"10"})


def test_partition_values_are_unescaped_and_keep_their_spelling(tmp_path):
    values = ["007", "50%", "NA", "__HIVE_DEFAULT_PARTITION__", "a%2Fb%3Dc", "x y"]
    for n, value in enumerate(values):
        write_part(tmp_path / f"t/_my%20tag={value}/0.parquet", PART.slice(20 * n, 20))
    data = opened(tmp_path, "t", {"tag": {"kind": "id", "column": "_my tag"}})
    assert ids_of(data, "tag")[::20] == ["007", "50%", "NA", None, "a/b=c", "x y"]


def test_a_partition_can_be_the_time_and_the_label(tmp_path):
    write_partitioned(tmp_path / "t", LOG, ["dt", "label"])
    data = opened(tmp_path, "t", validation={"share": 0.3, "by_time": "dt"})
    assert set(ids_of(data, "dt")) == {"2026-03-01", "2026-03-02"}
    assert data.class_rows[1] == sum(LOG["label"].to_pylist()[:80])


def test_a_files_own_column_comes_before_its_folders(tmp_path):
    write_part(tmp_path / "t/dt=other/0.parquet", LOG)
    assert ids_of(opened(tmp_path, "t"), "dt") == LOG["dt"].to_pylist()


def test_a_pattern_matches_partitions_of_a_folder_and_not_of_a_glob(tmp_path, table):
    for source, names in (("clicks", ["dt", "hour"]), ("clicks/*/*/*.parquet", [])):
        features = {"*": {"kind": "id", "exclude": ["row", "price"]}}
        job = load_job(job_file(tmp_path, train=source, model=classifier(features)))
        assert list(job.model.features) == ["user", "item", *names]


def test_folders_without_files_of_their_own_are_entered_in_numeric_order_and_links_once(tmp_path):
    for n, folder in enumerate(["2026/2/9", "2026/2/10", "2026/10/1"]):
        write_part(tmp_path / "t" / folder / "0.parquet", LOG.slice(40 * n, 40))
    (tmp_path / "t/2026/latest").symlink_to("10")
    (tmp_path / "t/2026/2/up").symlink_to("..")
    for source in ("t", "t/**/*.parquet"):
        assert row_numbers(opened(tmp_path, source)) == list(range(120))


def test_named_subfolders_that_are_read_as_one_table_are_pointed_out(tmp_path):
    for name in ("train", "test"):
        write_part(tmp_path / "t" / name / "0.parquet", LOG)
    (notice,) = planned(tmp_path, "t").notices
    assert "as one table" in notice and "t/test" in notice


def test_folders_that_are_nested_too_deeply_are_refused(tmp_path):
    write_part(tmp_path.joinpath(*["a"] * 34, "0.parquet"), LOG)
    with pytest.raises(InputError, match="more than 32 folders deep"):
        opened(tmp_path, "a")


@pytest.mark.parametrize("suffix", ["csv", "csv.gz", "json"])
def test_empty_text_parts_are_passed_over(tmp_path, suffix):
    (folder := tmp_path / "t").mkdir()
    write_csv(folder / "part-1.csv", LOG.to_pydict())
    for n in (0, 2):
        (folder / f"part-{n}.{suffix}").write_bytes(gzip.compress(b"") if suffix.endswith("gz") else b"")
    (folder / "_SUCCESS").touch()
    assert row_numbers(opened(tmp_path, "t")) == list(range(120))
    (folder / "export.csv").touch()
    with pytest.raises(InputError, match=r"export\.csv is empty"):
        opened(tmp_path, "t")


def test_a_marker_at_the_root_stands_for_all_partitions(tmp_path, table):
    source = {"files": "clicks", "marker": "_SUCCESS"}
    assert len(planned(tmp_path, source).job.data.train[0].files) == 6
    (table / "_SUCCESS").rename(table / "dt=2026-03-01/_SUCCESS")
    with pytest.raises(InputError, match="is not complete") as caught:
        planned(tmp_path, source)
    assert "dt=2026-03-02/hour=2" in str(caught.value) and "dt=2026-03-01" not in str(caught.value)


def test_a_partition_can_be_excluded_by_its_name(tmp_path, table):
    files = planned(tmp_path, "clicks", ["dt=2026-03-02"]).job.data.train[0].files
    assert len(files) == 4 and not any("03-02" in file for file in files)


def with_column_in(tmp_path, days, without="price"):
    log = click_log(days=4, hours=(0,), rows=500)
    for day in range(4):
        part = log.slice(500 * day, 500).drop_columns(["dt"] + ([] if day in days else [without]))
        write_part(tmp_path / f"t/dt=2026-03-0{day + 1}/0.parquet", part)
    path = job_file(tmp_path, train="t", model=classifier({"price": "number", "item": "id", "user": "id"}))
    job = load_job(path, ["data.validation={share: 0.25, by_time: dt}"])
    data = Dataset(job)
    return data, [(own.kind, own.column) for own in DataReport(job, data, None).findings]


def test_a_column_that_was_added_is_missing_in_older_files_and_no_finding(tmp_path):
    data, findings = with_column_in(tmp_path, days=(1, 2, 3))
    assert data.missing["price"] == 500 and findings == []
    assert any("price is not in 1 file of 4" in remark for remark in data.remarks)


@pytest.mark.parametrize("days", [(0, 1, 2), (0, 2, 3)])
def test_a_column_that_was_lost_is_a_finding(tmp_path, days):
    assert with_column_in(tmp_path, days)[1] == [("missing", "price")]


@pytest.mark.parametrize(
    ("having", "lacking", "is_added"),
    [
        ("month=1/day=31", "month=2/day=1", False),
        ("month=2/day=1", "month=1/day=31", True),
        ("dt=2026-03-01/hour=23", "dt=2026-03-02/hour=0", False),
        ("country=DE", "country=AT", False),
        ("country=AT/bucket=1/dt=2026-03-02", "country=DE/bucket=2/dt=2026-03-01", True),
    ],
)
def test_only_time_tells_a_column_that_was_added_from_one_that_was_lost(tmp_path, having, lacking, is_added):
    write_part(tmp_path / "t" / having / "0.parquet", PART)
    write_part(tmp_path / "t" / lacking / "0.parquet", PART.drop_columns("price"))
    files = opened(tmp_path, "t", {"price": "number"}).tables.train.files
    assert ("price" in added_columns(files)) == is_added


def test_a_column_that_fills_up_after_it_was_added_is_no_finding_against_the_parent(tmp_path):
    with_column_in(tmp_path, days=(2, 3))
    train_here(tmp_path / "job.yaml", tmp_path / "parent", "train.max_steps=1")
    write_part(tmp_path / "next/dt=2026-03-05/0.parquet", click_log(days=1, hours=(0,), rows=2000))
    job = load_job(
        tmp_path / "job.yaml", [f"data.train={tmp_path}/next", f"train.init_from={tmp_path}/parent"]
    )
    assert DataReport(job, Dataset(job), tmp_path / "parent").findings == []


def test_a_column_of_only_the_middle_files_is_found(tmp_path):
    assert with_column_in(tmp_path, days=(1,))[0].missing["price"] == 1000


def test_no_file_may_lack_the_label(tmp_path):
    with pytest.raises(InputError, match=r"dt=2026-03-01/0\.parquet has no column label"):
        with_column_in(tmp_path, days=(1, 2, 3), without="label")


def test_a_column_that_no_file_has_is_refused_by_name(tmp_path, table):
    with pytest.raises(InputError, match=r"no column prise .* Did you mean price"):
        opened(tmp_path, "clicks", {"prise": "number"})
    with pytest.raises(InputError, match="has no column wait, and no other file"):
        opened(tmp_path, {"files": "clicks", "weight_column": "wait"})


def test_a_stream_gives_only_its_committed_files(tmp_path):
    (log := tmp_path / "t/_spark_metadata").mkdir(parents=True)
    for n, name in enumerate(["a", "b", "c", "failed"]):
        write_part(tmp_path / f"t/{name}.parquet", LOG.slice(30 * n, 30))
    for batch, names in (("0", "a"), ("1.compact", "ab"), ("2", "c")):
        lines = [json.dumps({"path": f"file:///before/{name}.parquet", "action": "add"}) for name in names]
        (log / batch).write_text("\n".join(["v1", *lines]))
    assert row_numbers(opened(tmp_path, "t")) == list(range(90))


@pytest.mark.parametrize(
    ("mark", "kind"), [(".hoodie/hoodie.properties", "a Hudi"), ("metadata/v1.metadata.json", "an Iceberg")]
)
def test_other_table_formats_are_refused_by_name(tmp_path, mark, kind):
    write_part(tmp_path / "t/data/0.parquet", LOG)
    (tmp_path / "t" / mark).parent.mkdir()
    (tmp_path / "t" / mark).write_text("{}")
    with pytest.raises(InputError, match=f"is {kind} table"):
        opened(tmp_path, "t")


@pytest.mark.parametrize(
    ("url", "problem"),
    [
        ("s3://key:hush@logs/clicks", "cannot hold credentials"),
        ("s3://key:hu/hush@logs/clicks", "cannot hold credentials"),
        ("s3://logs/clicks?secret_key=hush", "cannot hold credentials"),
        ("https://example.test/hush.csv", "https:// is not supported"),
        ("s3:///hush", "name of a bucket"),
    ],
)
def test_a_url_that_cannot_be_used_is_refused_without_quoting_it(tmp_path, url, problem):
    with pytest.raises(InputError, match=problem) as caught:
        load_job(job_file(tmp_path, train=url))
    assert "hush" not in str(caught.value)


def test_urls_stay_urls_and_only_data_can_have_them(tmp_path):
    path = job_file(tmp_path, train="gs://logs/a/")
    assert load_job(path).data.train[0].files == ["gs://logs/a"]
    assert load_job(path, ["data.train=s3a://logs//b"]).data.train[0].files == ["s3://logs/b"]
    assert load_job(path, ["data.train=file:///a%20b"]).data.train[0].files == ["/a b"]
    with pytest.raises(InputError, match=r"train\.init_from: this must be a local path"):
        load_job(path, ["train.init_from=s3://logs/run"])


def test_added_columns_of_every_kind_are_missing_in_older_files(tmp_path):
    added = {
        "tags": pa.array([[("a", 2.0)]] * 60, pa.map_(pa.string(), pa.float64())),
        "shape": pa.array([[1.0, 2.0]] * 60),
        "who": pa.array([{"city": "x"}] * 60),
        "note": pa.array(["a b"] * 60),
    }
    write_part(tmp_path / "t/day=1/0.parquet", PART.slice(0, 60))
    write_part(tmp_path / "t/day=2/0.parquet", pa.table(PART.slice(60).to_pydict() | added))
    features = {"tags": "ids", "shape": "numbers", "who.city": "id", "note": "text"}
    data = opened(tmp_path, "t", features)
    assert data.missing == dict.fromkeys(features, 60) | {"shape": 2 * 60}
    assert len(training_rows(data)) == 120


def test_a_partition_named_like_a_missing_value_is_an_id_beside_csv_files_too(tmp_path):
    (folder := tmp_path / "t/country=NA").mkdir(parents=True)
    write_csv(folder / "0.csv", PART.to_pydict())
    assert set(ids_of(opened(tmp_path, "t", {"country": "id"}), "country")) == {"NA"}
