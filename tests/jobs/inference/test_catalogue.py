"""Items, users, histories and seen items through a chain of warm starts."""

import json
import shutil
from collections import Counter
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from evenkeel.jobs import load_model
from evenkeel.jobs.data.retrieval.stored import StoredCatalogue
from evenkeel.jobs.data.row_ids import hash_cells
from evenkeel.monitor import InputError
from support.catalogue import HISTORY, MODEL, day_rows, grouped, score_lists, train_day, write_side_table
from support.common import summary_of
from support.inference import command, read_rows, write_rows

pytestmark = pytest.mark.long


class WithoutGraph:
    def __init__(self, run, bundle, scratch, width):
        names = {name: name for name in run.prediction_features}
        self.raw, self.signatures = SimpleNamespace(names=names, weight_names={}), {}

    def save(self, folder):
        pass


def items_of(*days):
    return {row["item"] for day in days for row in day_rows(day)}


def listed(run, *flags):
    return grouped(command("recommend", run, "--all-users", "-k", 999, *flags).rows)


@cache
def exported(run):
    """Other tests have the SavedModel, which takes most of an export's time."""
    with patch("evenkeel.jobs.export.saved_model.Servable", WithoutGraph):
        command("export", run, "-o", to := run.with_name(f"{run.name}-export"))
    return [
        {row["id"]: row for row in pq.read_table(to / name).to_pylist()}
        for name in ("items.parquet", "users.parquet")
    ]


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    """Two days, after which the first day's run and files are gone, and the side table has changed in between."""
    folder = tmp_path_factory.mktemp("chain")
    first = train_day(folder, 0)
    for name in ("day-0.csv", "after-0.csv"):
        (folder / name).unlink()
    write_side_table(folder, range(5, 100), shift=1)
    second = train_day(folder, 1, "model.exclude_seen=true")
    shutil.rmtree(first)
    return second


def test_the_second_day_exports_the_items_users_and_histories_of_both(chain):
    items, users = exported(chain)
    rows = day_rows(0) + day_rows(1)
    assert items.keys() == items_of(0, 1) != items_of(1)
    # An item that the second day lacks has the first day's features, but the second day's side table if that has it.
    last = {row["item"]: row for row in day_rows(0) + day_rows(1)}
    for name, own in items.items():
        number = int(name[1:])
        assert own["features"] == {
            "item": name,
            "price": pytest.approx(float(last[name]["price"])),
            "tags": last[name]["tags"].split("|"),
            "genre": f"g{(number + (number >= 5)) % 3}",
        }
    histories, ages = grouped(rows), grouped(rows, of="age")
    assert users.keys() == histories.keys()
    for name, own in users.items():
        assert own["features"] == {"user": name, "age": float(ages[name][-1]), "history": histories[name]}
        assert sorted(own["seen"]) == sorted(set(histories[name]))


def test_nothing_that_was_seen_on_either_day_is_recommended(chain):
    seen, every = grouped(day_rows(0) + day_rows(1)), items_of(0, 1)
    assert {user: set(own) for user, own in listed(chain).items()} == {
        user: every - set(own) for user, own in seen.items()
    }
    assert set(listed(chain, "--include-seen")["u0"]) == every
    rows = command(
        "recommend", chain, "--user", "u0", "-k", 999, "--include-seen", "--keep", "title,tags"
    ).rows
    titles = {row["item"]: row["title"] for row in rows}
    assert titles == {item: f"Film {item[1:]}" if int(item[1:]) >= 5 else "" for item in every}
    assert [row["item"] for row in rows] == listed(chain, "--include-seen")["u0"]


def test_the_reported_metrics_are_those_of_the_recommendations_and_of_popularity(chain, tmp_path):
    file, reported = chain.parent / "after-1.csv", summary_of(chain)["metrics"]["validation"]
    users = write_rows(tmp_path / "users.csv", list({row["user"]: row for row in read_rows(file)}.values()))
    expected = score_lists(
        grouped(command("recommend", chain, "--users", users, "-k", 10).rows), file, [3, 10]
    )
    counts, seen = Counter(row["item"] for row in day_rows(1)), grouped(day_rows(0) + day_rows(1))
    popular = sorted(items_of(0, 1), key=lambda item: (-counts[item], hash_cells(pa.array([item]))[0]))
    lists = {
        row["user"]: [item for item in popular if item not in seen[row["user"]]] for row in read_rows(file)
    }
    expected |= {f"popularity_{name}": value for name, value in score_lists(lists, file, [3, 10]).items()}
    expected["unreachable_rows"] = sum(row["item"] not in lists[row["user"]] for row in read_rows(file))
    assert (
        0 < expected["unreachable_rows"] < 150
        and expected["recall_at_10"]
        and expected["popularity_recall_at_10"]
    )
    assert {name: reported[name] for name in expected} == pytest.approx(expected)
    assert json.loads(command("evaluate", chain, file, "--json").out)["metrics"] == pytest.approx(reported)
    assert "model  popularity" in command("evaluate", chain, file).out


def test_a_run_without_a_stored_catalogue_makes_the_same_one_from_its_files(chain, tmp_path):
    run = shutil.copytree(chain, tmp_path / "run")
    (run / "features" / "catalogue.json").unlink()
    assert exported(run) == exported(chain)


def test_jobs_that_differ_only_in_the_tower_of_a_feature_share_no_catalogue(tmp_path):
    user, item = {"user": "id"}, {"item": "id"}
    first = train_day(tmp_path, 0, name="first", model={"user": user | {"age": "number"}, "item": item})
    second = train_day(tmp_path, 0, name="second", model={"user": user, "item": {"age": "number"} | item})
    for run in (first, second):
        (run / "features" / "catalogue.json").unlink()
    assert "age" in exported(first)[1]["u4"]["features"]
    assert exported(second)[0]["i4"]["features"]["age"] in range(20)


def test_the_age_limit_applies_to_items_users_seen_items_and_histories(chain, tmp_path):
    run = train_day(tmp_path, 2, "model.max_age_runs=2", parent=chain)
    items, users = exported(run)
    assert items.keys() == items_of(1, 2) != items_of(0, 1, 2)
    expected = grouped(day_rows(1) + day_rows(2))
    assert {name: own["features"]["history"] for name, own in users.items()} == expected
    assert {name: set(own["seen"]) for name, own in users.items()} == {
        name: set(own) for name, own in expected.items()
    }
    evaluated = json.loads(command("evaluate", run, tmp_path / "after-2.csv", "--json").out)["metrics"]
    assert evaluated == pytest.approx(summary_of(run)["metrics"]["validation"])


def test_the_parent_is_evaluated_again_in_the_catalogue_that_an_excluded_file_leaves(chain, tmp_path):
    write_rows(tmp_path / "day-2-bad.csv", day_rows(3))
    both = f"data.train={tmp_path}/day-2*.csv"
    before = summary_of(train_day(tmp_path, 2, both, parent=chain))["parent"]["metrics"]["validation"]
    after = summary_of(train_day(tmp_path, 2, both, parent=chain, from_step=0, exclude=["*-bad.csv"]))
    own, parents = after["metrics"]["validation"], after["parent"]["metrics"]["validation"]
    assert parents["unreachable_rows"] == own["unreachable_rows"] > before["unreachable_rows"]
    assert parents["popularity_mrr"] == own["popularity_mrr"]


def test_evicted_ids_leave_the_catalogue(chain, tmp_path):
    evicting = {"kind": "id", "evict_after_runs": 1}
    model = {"user": MODEL["user"] | {"user": evicting}, "item": MODEL["item"] | {"item": evicting}}
    items, users = exported(train_day(tmp_path, 2, model=model, parent=chain))
    assert items.keys() == items_of(2) and users.keys() == grouped(day_rows(2)).keys()


def test_a_parent_of_an_earlier_release_hands_on_what_its_files_hold(tmp_path):
    first = train_day(tmp_path, 0, "model.store_catalogue=false")
    assert not StoredCatalogue.find(first / "features")
    assert set(listed(train_day(tmp_path, 1))["u0"]) == items_of(0, 1)
    (tmp_path / "day-0.csv").unlink()
    run = train_day(tmp_path, 1, name="without")
    assert "are not inherited" in (run / "events.jsonl").read_text() and set(listed(run)["u5"]) == items_of(1)


def test_a_quarantined_row_shapes_no_item(tmp_path):
    rows = day_rows(0)
    rows += [
        rows[0] | {"price": "3e38", "time": 300},
        rows[0] | {"item": "i77", "price": "3e38", "time": 301},
    ]
    run = train_day(tmp_path, 0, rows=rows, model={"similarity": "dot"})
    assert summary_of(run)["quarantined_rows"] == 2
    items = exported(run)[0]
    assert items.keys() == items_of(0)
    price = float(grouped(rows[:-2], by="item", of="price")[rows[0]["item"]][-1])
    assert items[rows[0]["item"]]["features"]["price"] == pytest.approx(price)
    evaluated = json.loads(command("evaluate", run, tmp_path / "after-0.csv", "--json").out)["metrics"]
    assert evaluated == pytest.approx(summary_of(run)["metrics"]["validation"])


def test_held_out_rows_do_not_hide_their_own_items(tmp_path):
    rows = list({(row["user"], row["item"]): row for row in day_rows(0)}.values())
    rows.sort(key=lambda row: row["time"])
    validation = "data.validation={share: 0.2, by_time: time}"
    run = train_day(tmp_path, 0, validation, "model.exclude_seen=true", "model.top_k=99", rows=rows)
    reported = summary_of(run)["metrics"]["validation"]
    held = int(reported["rows"])
    trained = {row["item"] for row in rows[:-held]}
    new = sum(row["item"] not in trained for row in rows[-held:])
    assert reported["unreachable_rows"] == new
    assert reported["recall_at_99"] == pytest.approx(1 - new / held)


def test_a_user_whose_tower_has_only_a_history_is_known_by_its_owner(tmp_path):
    run = train_day(tmp_path, 0, model={"user": {"history": HISTORY}})
    seen, file = grouped(day_rows(0)), tmp_path / "users.txt"
    file.write_text("u3\nnobody\n")
    own = write_rows(tmp_path / "own.csv", [{"user": "u3", "history": " ".join(seen["u3"])}])
    rows = command("recommend", run, "--user", "u3", "--user", "nobody", "-k", 99, "--exclude-seen").rows
    lists = grouped(rows)
    assert {user: set(own) for user, own in lists.items()} == {
        "u3": items_of(0) - set(seen["u3"]),
        "nobody": items_of(0),
    }
    assert {row["user"] for row in rows if row["note"]} == {"nobody"}
    assert command("recommend", run, "--users", file, "-k", 99, "--exclude-seen").rows == rows
    assert (
        grouped(command("recommend", run, "--users", own, "-k", 99, "--exclude-seen").rows)["u3"]
        == lists["u3"]
    )
    assert listed(run, "--exclude-seen")["u3"] == lists["u3"]
    assert (
        "each user's user"
        in command("recommend", run, "--feature", "history=i1", "--exclude-seen", status=2).err
    )


def test_python_gives_what_the_commands_do(chain):
    file, messages, state = chain.parent / "after-1.csv", [], np.random.get_state()[1].copy()
    model, rows = load_model(chain, on_message=messages.append), read_rows(file)
    assert (np.random.get_state()[1] == state).all() and "Using" in messages[0]
    typed = [
        row | {"age": int(row["age"]), "price": float(row["price"]), "tags": row["tags"].split("|")}
        for row in rows
    ]
    for table in (rows, pa.Table.from_pylist(typed)):
        np.testing.assert_allclose(
            model.predict(table)["score"], command("predict", chain, file).numbers("score"), atol=1e-5
        )
    assert model.predict(pa.Table.from_pylist(typed)[:0]).column_names == ["probability", "score", "problem"]
    expected = grouped(command("recommend", chain, "--user", "u7", "--user", "u0").rows)
    for users in (["u7", "u0"], np.array(["u7", "u0"]), {"user": ["u7", "u0"]}):
        assert grouped(model.recommend(users).to_pylist()) == expected
    assert model.recommend([]).schema == model.recommend("u7").schema
    assert set(model.recommend("u7", items=["i1", "new"], exclude_seen=False)["item"].to_pylist()) == {
        "i1",
        "new",
    }
    for call, message in [
        (lambda: model.predict({"user": ["u1"]}), "no column"),
        (lambda: model.predict(3), "cannot be made an Arrow table"),
        (lambda: model.recommend(["u1"], k=0), "at least 1"),
        (lambda: load_model(chain / "nowhere"), "nowhere"),
    ]:
        with pytest.raises(InputError, match=message):
            call()


def test_a_server_recommends_the_same_from_the_export_alone(chain, tmp_path):
    import faiss
    import tensorflow as tf

    flags = ["-o", tmp_path / "models", "--new-version", "--index", "auto", "--vector-width", 16]
    with patch("evenkeel.jobs.export.saved_model.Servable", WithoutGraph):
        assert "models/1:" in command("export", chain, *flags).out
    assert "models/2:" in command("export", chain, *flags).out
    assert sorted(path.name for path in (tmp_path / "models").iterdir()) == ["1", "2"]
    assert "--new-version" in command("export", chain, *flags[:2], status=2).err
    assert (
        "is a model itself"
        in command("export", chain, "-o", tmp_path / "models/1", "--new-version", status=2).err
    )
    folder = tmp_path / "models" / "2"
    model = tf.saved_model.load(folder)
    items, users = (pq.read_table(folder / name).to_pydict() for name in ("items.parquet", "users.parquet"))

    def embed(tower, features):
        columns = {name: [own[name] for own in features] for name in features[0]}
        tensors = {name: tf.ragged.constant(own) for name, own in columns.items()}
        dense = {
            name: own.to_tensor("") if isinstance(own, tf.RaggedTensor) else own
            for name, own in tensors.items()
        }
        return model.signatures[tower](**dense)["vector"].numpy()

    np.testing.assert_allclose(embed("item", items["features"]), items["vector"], atol=1e-5)
    found = faiss.read_index(str(folder / "items.faiss")).search(
        embed("user", users["features"]), len(items["id"])
    )[1]
    lists = {
        user: [items["id"][n] for n in own if items["id"][n] not in seen][:5]
        for user, seen, own in zip(users["id"], users["seen"], found, strict=True)
    }
    for more in ([], ["--index", "Flat"]):
        assert grouped(command("recommend", chain, "--all-users", "-k", 5, *more).rows) == lists
    assert json.loads((folder / "evenkeel.json").read_text())["index"]["recall"] == 1


def test_an_export_with_a_bad_item_fails_and_leaves_the_earlier_one(chain, tmp_path, monkeypatch):
    monkeypatch.setattr("evenkeel.jobs.export.saved_model.Servable", WithoutGraph)
    to = tmp_path / "export"
    command("export", chain, "-o", to)
    before = (to / "items.parquet").read_bytes()
    file = write_rows(
        tmp_path / "items.csv", [{"item": "-a", "price": "0.5"}, {"item": "b", "price": "cheap"}]
    )
    for flags, message in [
        (["--items", file], "line 3"),
        (["--vector-width", 4], "only add zeros"),
        (["--index", "PQ4"], "--vector-width 12"),
    ]:
        assert message in command("export", chain, "-o", to, *flags, status=2).err
        assert (to / "items.parquet").read_bytes() == before
    command("export", chain, "-o", to, "--items", file, "--allow-partial", "--no-users")
    assert "line 3" in json.loads((to / "evenkeel.json").read_text())["left_out"][0]
    assert (
        pq.read_table(to / "items.parquet")["id"].to_pylist() == ["-a"]
        and not (to / "users.parquet").exists()
    )
    for flags, shown in [([], "'-a"), (["--verbatim"], "-a")]:
        assert command("recommend", chain, "--user", "u1", "--items", file, *flags).rows[0]["item"] == shown
