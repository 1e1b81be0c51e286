"""Lists of ids that are pooled by weight, from the file to the export."""

import json
import uuid

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from evenkeel.jobs.data.row_ids import hash_features, read_ids
from evenkeel.jobs.embeddings.tables import Embeddings
from evenkeel.jobs.optim.optimizer import Optimizer
from evenkeel.jobs.spec.train import UpdateRuleSpec
from support.common import train_here
from support.data import classifier, example, prepared, refusal, write_csv, write_jsonl, write_parquet
from support.inference import command

MAP = pa.map_(pa.string(), pa.float64())
FORMS = ["map", "structs", "two lists", "json object", "json structs", "csv"]


def random_maps(rows, seed=0):
    random = np.random.default_rng(seed)
    return [
        {f"t{n}": random.integers(-2, 9) / 4 for n in random.permutation(6)[: random.integers(6)]}
        for _ in range(rows)
    ]


def write(folder, form, maps, **options):
    """Write the maps in one of their forms, and return the arguments of a job on them."""
    feature, columns = {"kind": "ids", **options}, {"label": [n % 2 for n in range(len(maps))]}
    if form in ("two lists", "csv"):
        columns |= {"tags": [list(own) for own in maps], "w": [list(own.values()) for own in maps]}
        feature["weights"] = "w"
    elif form.endswith("structs"):
        columns["tags"] = [[{"weight": w, "id": name} for name, w in own.items()] for own in maps]
    else:
        columns["tags"] = pa.array(maps, MAP) if form == "map" else maps
    name = "rows.csv" if form == "csv" else "rows.jsonl" if form.startswith("json") else "rows.parquet"
    {"rows.csv": write_csv, "rows.jsonl": write_jsonl, "rows.parquet": write_parquet}[name](
        folder / name, columns
    )
    return {"train": name, "model": classifier({"tags": feature}, embedding_dim=3)}


@pytest.mark.parametrize("pooling", ["mean", "sum"])
@pytest.mark.parametrize("form", FORMS)
def test_look_ups_and_gradients_are_those_of_a_matrix_of_weights(tmp_path, form, pooling):
    maps = random_maps(60)
    data = prepared(tmp_path, **write(tmp_path, form, maps, pooling=pooling, max_length=3, missing="t0"))
    known = ["", "?", *data.features.vocabulary("tags").to_pylist()]
    matrix = np.zeros((len(maps), len(known)))
    for row, own in enumerate(maps):
        for name in [name for name in own if name != "t0"][-3:]:
            matrix[row, known.index(name)] = own[name]
    if pooling == "mean":
        matrix /= np.maximum(np.abs(matrix).sum(axis=1, keepdims=True), 1e-9)
    ids, upstream = (
        data.train.read(np.arange(len(maps))).ids,
        np.random.default_rng(0).random((60, 3), np.float32),
    )
    for sharded in ((), ("tags",)):
        embeddings = Embeddings(data.layout, Optimizer(UpdateRuleSpec(kind="sgd")), sharded=sharded)
        embeddings.reset(seed=0, pretrained={})
        table = np.vstack(
            [np.zeros(3), embeddings.read_weights([np.arange(1, len(known), dtype=np.int32)])["tags"]]
        )
        np.testing.assert_allclose(embeddings.look_up(ids), matrix @ table, atol=1e-6)
        (gradient,) = embeddings.gradients(ids, upstream)
        assert sorted(gradient.rows) == list(range(2, len(known)))
        np.testing.assert_allclose(gradient.sums, (matrix.T @ upstream)[gradient.rows], atol=1e-4)


@pytest.mark.parametrize("form", FORMS)
def test_a_weight_that_is_no_finite_number_is_named(tmp_path, form):
    maps = random_maps(400)
    for row, weight in enumerate([np.nan, np.inf, 1e39, None], 10):
        maps[row] = {"t1": 1.0, "t2": weight}
    if form.startswith("json"):
        maps[10]["t2"] = "N/A"
    data = prepared(tmp_path, **write(tmp_path, form, maps))
    first_line, column = 12 if form == "csv" else 11, "w" if form in ("two lists", "csv") else "tags"
    assert [(e.line, e.column) for e in data.row_errors] == [(first_line + n, column) for n in range(4)]
    assert all("weight that is missing or not a finite number" in e.problem for e in data.row_errors)
    assert data.train.masked_keys.tolist() == [10, 11, 12, 13]


def test_lists_of_other_lengths_are_named(tmp_path):
    job = write(tmp_path, "csv", [])
    (tmp_path / "rows.csv").write_text("tags,w,label\na|b,1|2,0\na|b,1,1\n")
    assert "line 3, column w: '1' does not hold one weight for each id of tags" in refusal(tmp_path, **job)


def test_rows_that_differ_only_in_weights_are_other_items(tmp_path):
    data = prepared(tmp_path, **write(tmp_path, "map", [{"a": 1}, {"a": 2}, {"a": 1}]))
    keys = np.arange(3)
    rows = data.train.read(keys)
    for own in (
        hash_features(rows, data.layout, ["tags"]),
        read_ids(data.train, data.layout, ["tags"], keys),
    ):
        assert own[0] == own[2] != own[1]
    assert data.train.cell(1, "tags") == ("tags", "a:2")


def test_weights_are_never_dropped_or_made_up(tmp_path):
    maps = [{"a": 1.0}, {"b": 2.0}]
    assert "`encoder: lstm`, has no weights" in refusal(
        tmp_path, **write(tmp_path, "map", maps, encoder="lstm")
    )
    assert "`weights` needs `pooling" in refusal(tmp_path, **write(tmp_path, "csv", maps, encoder="lstm"))
    assert "has weights of its own" in refusal(tmp_path, **write(tmp_path, "map", maps, weights="tags"))
    write_parquet(tmp_path / "plain.parquet", {"tags": [[], ["a"]], "label": [0, 1]})
    message = refusal(tmp_path, **write(tmp_path, "map", maps), validation="plain.parquet")
    assert "plain.parquet, line 2, column tags: the ids have no weights" in message


@pytest.mark.long
@pytest.mark.parametrize("kind", ["dssm", "classifier"])
def test_a_model_learns_from_weights_alone_and_its_export_agrees(tmp_path, kind):
    import tensorflow as tf

    random, rows = np.random.default_rng(0), 1200
    weights = random.random((rows, 2))
    devices = [uuid.UUID(int=3**80).bytes, b"\xff\0", b"\0\t", b"\xed\xa0\x80", "é".encode(), b"", b"NA"]
    columns = {
        "tags": pa.array([{"a": a, "b": b} for a, b in weights], MAP),
        "user": [{"country": ["NA", "US", "?"][n % 3], "device": devices[n % 7]} for n in range(rows)],
        "parts": [["p", None, "null", "q"][: n % 5] for n in range(rows)],
        "amounts": [random.normal(size=4)[: n % 5].tolist() for n in range(rows)],
        "item": [f"i{n % 4}" for n in range(rows)],
        "label": (weights[:, 0] > weights[:, 1]).astype(int),
    }
    for name in ("rows.parquet", "new.parquet"):
        pq.write_table(pa.table(columns), tmp_path / name)
    user = {"tags": "ids", "user.country": {"kind": "id", "hash_buckets": 99}, "user.device": "id"}
    item = {"item": "id", "parts": {"kind": "ids", "weights": "amounts", "pooling": "sum", "max_length": 2}}
    model = {"kind": "dssm", "user": user, "item": item} if kind == "dssm" else classifier(user | item)
    job = {
        "data": {"train": {"files": "rows.parquet", "missing": ["?"]}},
        "model": model | {"layers": [16], "embedding_dim": 4},
        "train": {"max_steps": 300, "batch_size": 64, "optimizer": {"learning_rate": 0.02}},
    }
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    run = tmp_path / "run"
    assert train_here(tmp_path / "job.yaml", run)["state"] == "finished"
    expected = command("predict", run, tmp_path / "new.parquet").numbers("probability")
    assert np.mean((expected > 0.5) == columns["label"]) > 0.9

    command("export", run, "-o", tmp_path / "export")
    described = json.loads((tmp_path / "export" / "evenkeel.json").read_text())["inputs"]
    assert described["parts_weights"] == {"feature": "parts", "kind": "weights", "columns": ["amounts"]}
    inputs = {
        "tags": [["a", "b"]] * rows,
        "tags_weights": np.float32(weights),
        "user_country": [own["country"] for own in columns["user"]],
        "user_device": [own["device"] for own in columns["user"]],
        "parts": [[name or "" for name in own] + [""] * (4 - len(own)) for own in columns["parts"]],
        "parts_weights": np.float32([own + [np.nan] * (4 - len(own)) for own in columns["amounts"]]),
        "item": columns["item"],
    }
    inputs["user_device"][0] = str(uuid.UUID(int=3**80))
    model = tf.saved_model.load(tmp_path / "export")
    serve = model.signatures["serving_default"]
    found = serve(**{name: tf.constant(values) for name, values in inputs.items()})["probability"]
    np.testing.assert_allclose(found, expected, atol=1e-5)
    record = {"tags": ["a", "b"], "tags_weights": weights[3].tolist(), "user.country": "NA", "item": "i3"}
    record |= {"user.device": [devices[3]], "parts": ["p", "", "null"], "amounts": columns["amounts"][3]}
    from_examples = model.signatures["examples"]
    found = from_examples(examples=tf.constant([example(record), b""]))["probability"].numpy()
    assert found[0] == pytest.approx(expected[3], abs=1e-5) and np.isfinite(found[1])
    assert np.isfinite(from_examples(examples=tf.constant([b""]))["probability"])
    for wrong, message in [
        ({"amounts": [1.0]}, "differ in length"),
        ({"item": ["a", "b"]}, "item has neither"),
    ]:
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            from_examples(examples=tf.constant([example(record | wrong)]))
    inputs["tags_weights"][7, 0] = np.nan
    with pytest.raises(
        tf.errors.InvalidArgumentError, match=r"tags_weights is not finite in the rows\] \[7\]"
    ):
        serve(**{name: tf.constant(values) for name, values in inputs.items()})

    if kind == "dssm":
        pq.write_table(pa.table(columns).slice(rows - 1), tmp_path / "last.parquet")
        ranked = command("recommend", run, "--users", tmp_path / "last.parquet").rows
        score = next(float(row["score"]) for row in ranked if row["item"] == columns["item"][-1])
        assert 1 / (1 + np.exp(-score)) == pytest.approx(expected[-1], abs=1e-5)
    pq.write_table(pa.table(columns | {"tags": [["a"]] * rows}), tmp_path / "new.parquet")
    assert "the ids have no weights" in command("predict", run, tmp_path / "new.parquet", status=2).err
