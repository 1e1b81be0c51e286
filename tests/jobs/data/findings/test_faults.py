"""Each kind of fault is named with its column and its first file, and ordinary variation is not."""

import numpy as np
import pytest

from benchmarks.data_checks.chain import check_day
from benchmarks.data_checks.faults import PLANTERS, plant_fault
from benchmarks.data_checks.site import Site, job_of_day, write_day
from evenkeel.monitor.page.files import build_file_data
from support.findings import FEATURES, Chain, changed, day, log, named, taken, write_files

FAULTS = {
    "null": ("missing", "age", changed("age", lambda ages: ages * np.nan)),
    "null ids": ("missing", "user", changed("user", lambda ids: np.where(np.arange(len(ids)) % 2, ids, ""))),
    "default": ("constant", "price", changed("price", lambda prices: 0 * prices + 9.99)),
    "default id": ("constant", "item", changed("item", lambda ids: np.full(len(ids), "unknown"))),
    "cents": ("scale", "price", changed("price", lambda prices: 100 * prices)),
    "minutes": ("scale", "dwell", changed("dwell", lambda seconds: seconds / 60)),
    "shift": ("distribution", "age", changed("age", lambda ages: ages + 30)),
    "category": (
        "distribution",
        "device",
        changed("device", lambda ids: np.char.replace(ids, "phone", "tablet")),
    ),
    "prefix": ("unknown_ids", "item", changed("item", lambda ids: np.char.add("sku-", ids))),
    "placeholder": ("outlier", "age", changed("age", lambda ages: np.append(ages[1:], 999_999))),
    "repeated placeholder": (
        "outlier",
        "age",
        changed("age", lambda ages: np.where(np.arange(len(ages)) % 10, ages, -1)),
    ),
    "twice": ("duplicates", None, taken(lambda labels: np.tile(np.arange(len(labels)), 2))),
    "leak": ("leak", "dwell", lambda own: own | {"dwell": own["dwell"] + 40 * own["label"]}),
    "leak by null": ("leak", "age", lambda own: own | {"age": np.where(own["label"], own["age"], np.nan)}),
    "lost clicks": (
        "label_rate",
        "label",
        changed("label", lambda own: own * (np.arange(len(own)) % 5 == 0)),
    ),
    "misjoined": ("distribution", "price", changed("price", lambda prices: prices[::-1])),
}


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    chain = Chain(tmp_path_factory.mktemp("parent"))
    assert not chain.next(day(1)).findings and not chain.next(day(2)).findings
    return chain.runs[-1]


@pytest.mark.parametrize("name", FAULTS)
@pytest.mark.parametrize("first", [0, 3])
def test_a_fault_against_the_parent(tmp_path, parent, name, first):
    kind, column, fault = FAULTS[name]
    report = Chain(tmp_path).check(day(3, fault, range(first, 6)), parent)
    assert named(report) == [(kind, column, f"{first:02}")]
    assert [path[-10:-8] for path in report.findings[0].files] == (["03", "04", "05"] if first else [])


@pytest.mark.parametrize("name", sorted(FAULTS.keys() - {"misjoined", "repeated placeholder"}))
def test_a_fault_in_one_file_without_a_parent(tmp_path, name):
    kind, column, fault = FAULTS[name]
    report = Chain(tmp_path).check(day(1, fault, [4]))
    assert named(report) == [(kind, column, "04")] and len(report.findings[0].files) == 1


def test_the_message_gives_both_sizes_and_the_file(tmp_path, parent):
    (finding,) = Chain(tmp_path).check(day(3, FAULTS["cents"][2], range(3, 6)), parent).findings
    before, after = (float(own.replace(",", "")) for own in finding.message.split()[2:7:4])
    assert (before, after) == (pytest.approx(20.1, rel=0.04), pytest.approx(2010, rel=0.04))
    assert finding.message.endswith("from 03.parquet on: 100 times")


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (FAULTS["leak"][2], ("leak", "dwell", "00")),
        (FAULTS["twice"][2], ("duplicates", None, "00")),
        (taken(np.argsort), ("sorted", "label", "00")),
    ],
)
def test_a_fault_of_every_file_in_a_first_run(tmp_path, fault, expected):
    assert named(Chain(tmp_path).check(day(1, fault))) == [expected]


def test_rows_that_are_sorted_and_then_shuffled_are_no_finding(tmp_path):
    assert not Chain(tmp_path).check(day(1, taken(np.argsort)), order="shuffled").findings


def test_sorted_files_show_although_the_runs_of_the_rare_label_are_short(tmp_path):
    rows = 200
    files = [own | {"label": (np.arange(rows) >= 0.75 * rows).astype(int)} for own in day(1, rows=rows)]
    assert named(Chain(tmp_path).check(files, order="files")) == [("sorted", "label", "00")]


def test_a_default_that_also_fills_the_missing_cells_is_a_constant(tmp_path):
    chain, gaps = (
        Chain(tmp_path),
        changed("age", lambda ages: np.where(np.arange(len(ages)) % 3, ages, np.nan)),
    )
    chain.next(list(map(gaps, day(2))))
    files = [*map(gaps, day(3)[:3]), *map(changed("age", np.zeros_like), day(3)[3:])]
    assert named(chain.next(files)) == [("missing", "age", "03"), ("constant", "age", "03")]


def test_a_file_that_comes_twice(tmp_path, parent):
    files = day(3)
    assert named(Chain(tmp_path).check([*files[:5], files[1]], parent)) == [("duplicates", None, "05")]


def test_a_placeholder_is_named_and_can_be_declared_missing(tmp_path, parent):
    files = day(3, changed("age", lambda ages: np.where(np.arange(len(ages)) % 20, ages, -1)))
    (finding,) = Chain(tmp_path / "plain").check(files, parent).findings
    assert finding.message.startswith("age: -1 is ") and "from 18 to 70 in the parent" in finding.message
    chain = Chain(tmp_path / "declared", FEATURES | {"age": {"kind": "number", "missing": [-1]}})
    chain.next(day(2, size=1, rows=9000))
    assert not chain.next(files).findings


def test_files_that_hold_the_parents_rows_again(tmp_path, parent):
    assert named(Chain(tmp_path).check(day(3)[:4] + day(2)[4:], parent)) == [("duplicates", None, "04")]


def test_a_chain_that_always_trains_on_old_rows_has_no_stale_files(tmp_path):
    chain = Chain(tmp_path)
    for number in range(3):
        assert not chain.next([log(number), log(number + 1)]).findings


def test_one_id_of_a_list_that_gives_the_label_away(tmp_path):
    def tagged(number, leaks):
        columns = log(number, 3000)
        tags = np.random.default_rng(number + 50).integers(1, 30, (3000, 3))
        if leaks:
            tags[columns["label"] == 1, 0] = 0
        return [columns | {"tags": tags.astype(str).tolist()}]

    chain = Chain(tmp_path, FEATURES | {"tags": "ids"})
    assert not chain.next(tagged(1, False)).findings
    report = chain.next(tagged(2, True))
    assert named(report) == [("leak", "tags", "00")]
    assert report.profile()["train"]["columns"]["tags"]["label_auc"] == 1


def test_a_file_with_missing_cells_does_not_hide_another_unit_in_all(tmp_path, parent):
    files = day(3, FAULTS["cents"][2])
    files[2]["price"][::2] = np.nan
    assert named(Chain(tmp_path).check(files, parent)) == [
        ("missing", "price", "02"),
        ("scale", "price", "00"),
    ]


def test_the_page_flags_a_feature_by_the_column_that_it_reads(tmp_path):
    chain = Chain(tmp_path, {"age": "number", "cost": {"kind": "number", "column": "price"}})
    data = build_file_data(chain.check(day(1, FAULTS["cents"][2], [4], rows=300)).event(None))
    assert [(own["name"], own["flagged"]) for own in data["features"]] == [("cost", [4]), ("age", [])]


@pytest.mark.parametrize(
    ("files", "first"),
    [
        (day(3, rows=200), "00"),
        (day(3, size=4), "00"),
        (day(3, taken(lambda _: slice(40)), range(2, 6)), "02"),
    ],
    ids=["small", "files missing", "cut short"],
)
def test_too_few_rows(tmp_path, parent, files, first):
    assert named(Chain(tmp_path).check(files, parent)) == [("row_count", None, first)]


def test_a_file_that_the_user_excluded_is_not_missing_and_others_still_are(tmp_path):
    chain = Chain(tmp_path)
    for number, size, excluded in ((1, 4, 0), (2, 4, 0), (3, 3, 1), (4, 4, 20)):
        assert named(chain.next(day(number, size=size), excluded=excluded)) == []
    assert named(chain.next(day(5, size=2), excluded=1)) == [("row_count", None, "00")]


def test_an_excluded_file_may_have_held_most_of_the_rows(tmp_path):
    chain = Chain(tmp_path)
    chain.next(day(1, taken(lambda _: slice(100)), [1], size=2))
    for number in (2, 3):
        report = chain.next(day(number, size=1, rows=100), excluded=1)
        assert "row_count" not in [kind for kind, *_ in named(report)]
    assert ("row_count", None, "00") in named(chain.next(day(4, size=1, rows=100)))


def test_a_tiny_file_of_the_parent_does_not_split_a_stretch_of_short_files(tmp_path):
    chain = Chain(tmp_path)
    chain.next(day(1, taken(lambda _: slice(2)), [3], size=8, rows=200))
    report = chain.next(day(2, taken(lambda _: slice(10)), range(2, 8), size=8, rows=200))
    assert named(report) == [("row_count", None, "02")]


@pytest.mark.parametrize("normalize", ["standard", "minmax"])
@pytest.mark.parametrize(("kind", "rows"), [("scale", slice(None)), ("outlier", 7)])
def test_a_flattened_normalisation_is_said(tmp_path, normalize, kind, rows):
    files = day(1)
    files[2]["price"][rows] *= 1e9
    report = Chain(tmp_path, FEATURES | {"price": {"kind": "number", "normalize": normalize}}).check(
        files, validation=0
    )
    assert named(report) == [(kind, "price", "02")] and "flattens" in report.findings[0].message
    assert kind == "scale" or "02.parquet, line 8" in report.findings[0].message


def test_validation_rows_are_compared_with_training(tmp_path):
    chain, files = Chain(tmp_path), day(1)
    sets = {
        "sound": write_files(tmp_path / "sound", [log(7)]),
        "cents": write_files(tmp_path / "cents", [FAULTS["cents"][2](log(8))]),
        "trained": write_files(tmp_path / "trained", [taken(lambda _: slice(700))(files[2])]),
    }
    found = chain.check(files, validation={"sets": sets}).findings
    assert [(own.kind, own.column, own.file) for own in found] == [
        ("scale", "price", f"{sets['cents']}/00.parquet"),
        ("leak", None, f"{sets['trained']}/00.parquet"),
    ]


def test_rows_held_out_by_time_are_compared_with_the_rest(tmp_path):
    columns = log(0, 10_000) | {"time": np.arange(10_000)}
    columns["price"][9000:] *= 100
    report = Chain(tmp_path).check([columns], validation={"share": 0.1, "by_time": "time"})
    assert named(report) == [("scale", "price", "00")] and "(validation)" in report.findings[0].message


@pytest.mark.parametrize(
    ("items", "factor", "expected"),
    [(200, 1, []), (200, 100, [("scale", "weight", "00")]), (100, 1, [("unknown_ids", "item", "00")])],
)
def test_a_side_table_is_compared_with_the_parents(tmp_path, items, factor, expected):
    def join(name, items, factor):
        columns = {"item": [f"i{n}" for n in range(items)], "weight": factor * log(0, items)["price"]}
        return {"files": write_files(tmp_path / name, [columns]), "key": "item"}

    chain = Chain(tmp_path, FEATURES | {"weight": "number"})
    chain.next(day(1, size=1), join=join("before", 200, 1))
    assert named(chain.next(day(2, size=1), join=join("now", items, factor))) == expected


def test_the_mix_of_several_classes(tmp_path):
    def labelled(number, shares):
        classes = np.random.default_rng(number).choice(["cat", "dog", "fox"], 1500, p=shares)
        return day(number, changed("label", lambda _: classes), size=1)

    chain = Chain(tmp_path)
    assert not chain.next(labelled(1, [0.5, 0.3, 0.2])).findings
    (finding,) = chain.next(labelled(2, [0.1, 0.1, 0.8])).findings
    assert (finding.kind, finding.column) == ("label_rate", "label") and "'fox'" in finding.message


def test_files_of_one_class_each_may_differ(tmp_path):
    files = [
        log(n) | {"label": np.full(1500, n // 2), "age": log(n)["age"] + 100 * (n // 2)} for n in range(4)
    ]
    assert not Chain(tmp_path).check(files, order="shuffled").findings


@pytest.mark.parametrize("size", [1, 6])
def test_calendar_columns_counters_and_sessions_are_no_findings(tmp_path, size):
    kinds = {"hour": "number", "weekday": "id", "is_weekend": "number", "time": "number", "row": "number"}
    chain = Chain(tmp_path, FEATURES | kinds | {"sine": "number", "session": "id"})
    for number, weekday in enumerate(["Fri", "Sat", "Sun"]):
        files = day(number, size=size)
        for hour, own in enumerate(files):
            rows = 1500 * (size * number + hour) + np.arange(1500)
            constants = {
                "hour": hour,
                "weekday": weekday,
                "is_weekend": int(number > 0),
                "sine": np.sin(number),
            }
            own |= {name: np.full(1500, value) for name, value in constants.items()}
            own |= {
                "row": rows,
                "session": rows // 5,
                "time": 1.7e9 + 20 * np.random.default_rng(0).permutation(rows),
            }
        assert not chain.next(files).findings


@pytest.mark.parametrize(
    ("hour", "kind"), [(lambda file: 3600 * file, "scale"), (lambda file: 0, "constant")]
)
def test_a_calendar_column_can_go_wrong_too(tmp_path, hour, kind):
    chain = Chain(tmp_path, FEATURES | {"hour": "number"})
    chain.next([own | {"hour": np.full(1500, file)} for file, own in enumerate(day(1))])
    report = chain.next([own | {"hour": np.full(1500, hour(file))} for file, own in enumerate(day(2))])
    assert [found[:2] for found in named(report)] == [(kind, "hour")]


def test_tiny_and_empty_files_and_slow_drift_are_no_findings(tmp_path):
    chain = Chain(tmp_path)
    for number in range(5):
        files = day(number, changed("price", lambda prices, factor=1.3**number: factor * prices))
        files[number] = taken(lambda _, rows=number**2: slice(rows))(files[number])
        assert not chain.next(files).findings


@pytest.mark.long
def test_a_generated_site_has_findings_on_its_broken_days_alone(tmp_path):
    site, rng, parent = Site(seed=3, rows_per_hour=1500), np.random.default_rng(0), None

    def check(hours, name):
        job = job_of_day(write_day(hours, tmp_path / "logs" / name), tmp_path / "cache")
        return check_day(job, tmp_path / name, parent)

    for number, kind in enumerate([None, *PLANTERS]):
        if kind:
            fault, hours = plant_fault(rng, site.day(number), kind)
            assert named(check(hours, kind)) == [(kind, fault.column, f"{fault.first_hour:02}")], fault
        assert not check(site.day(number), f"day-{number}").findings
        parent = tmp_path / f"day-{number}"
