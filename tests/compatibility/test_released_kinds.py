"""A released run of each kind resumes and predicts, and what it then writes has the names that were released.

make_run_folders.py says what each stored folder holds.
"""

import json
import runpy
import sys

import numpy as np
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from evenkeel.jobs import load_model
from support.common import evenkeel, events_of, summary_of, train_here
from support.compatibility import RELEASED_KINDS, ROUNDING, assert_resumed_weights, json_names, unpacked
from support.inference import command

SCRIPTS = [stored for stored in RELEASED_KINDS if (stored / "train.py").exists()]
JOBS = [stored for stored in RELEASED_KINDS if stored not in SCRIPTS]


def cases(folders):
    """Parametrizes a test by stored folder. Those of 0.2.0 cover the basic kinds, and later ones are `long`."""
    parameters = [
        pytest.param(
            stored,
            id=f"{stored.parent.name}-{stored.name}",
            marks=[pytest.mark.long] if stored.parent.name != "0.2.0" else [],
        )
        for stored in folders
    ]
    return pytest.mark.parametrize("stored", parameters)


@pytest.fixture
def folder(stored, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return unpacked(stored, tmp_path)


def column_names(path):
    return {f"{field.name}: {field.type}" for field in pq.read_schema(path)}


def signature_names(export):
    """Describes the signatures as TensorFlow Serving reads them, from the SavedModel itself."""
    import tensorflow as tf
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    (graph,) = SavedModel.FromString((export / "saved_model.pb").read_bytes()).meta_graphs
    names = {f"tag {tag}" for tag in graph.meta_info_def.tags}
    for name, signature in graph.signature_def.items():
        if name.startswith("__"):
            continue
        # A caller must pass every input, so a new one breaks it too.
        names.add(f"{name} takes: {', '.join(sorted(signature.inputs))}")
        for side, tensors in (("input", signature.inputs), ("output", signature.outputs)):
            for key, tensor in tensors.items():
                shape = tf.TensorShape(tensor.tensor_shape)
                names.add(f"{name} {side} {key}: {tf.as_dtype(tensor.dtype).name} {shape}")
    return names


def assert_table(found, expected):
    for column, cells in expected.items():
        close = [
            pytest.approx(cell, rel=ROUNDING, abs=1e-6) if isinstance(cell, float) else cell for cell in cells
        ]
        assert found[column].to_pylist() == close, column


@cases(RELEASED_KINDS)
def test_it_opens(folder):
    stored = summary_of(folder / "run")
    # Without these two, the whole journal is read.
    (folder / "run/snapshot.json").unlink()
    (folder / "run/history.json").unlink()
    found = json.loads(command("status", "run", "--json").out)
    for key in ("state", "step", "metrics", "weights_sha256"):
        assert found[key] == stored[key]


@cases(JOBS)
def test_it_predicts_what_its_release_did(stored, folder, check_names):
    if (folder / "run/model_code").exists():
        for source in folder.glob("*.py"):
            source.unlink()
    for released in json.loads((folder / "commands.json").read_text()):
        command(*released["arguments"], "-o", "table.parquet")
        check_names(f"{released['arguments'][0]}, {stored.name}", column_names("table.parquet"))
        assert_table(pq.read_table("table.parquet"), released["table"])
        if stored.name in ("sharded", "ranker"):
            model, is_predict = load_model("run"), released["arguments"][0] == "predict"
            rows = pyarrow.csv.read_csv("new_rows.csv")
            assert_table(
                model.predict(rows) if is_predict else model.recommend(["u1", "stranger"], 3),
                released["table"],
            )


@cases(JOBS)
def test_it_resumes_to_the_weights_that_its_release_reached(stored, folder, check_names):
    before = summary_of(folder / "run")
    train_here(folder / "job.yaml", folder / "run", "train.max_steps=20")
    assert_resumed_weights(folder, 20)
    summary = summary_of(folder / "run")
    assert len(summary["incidents"]) == len(before["incidents"])
    assert summary["quarantined_rows"] == before["quarantined_rows"]
    # These two come from the evaluation at step 20. Other parts of the summary may come from the stored journal.
    check_names(
        f"summary, {stored.name}", json_names({key: summary[key] for key in ("metrics", "confusion")})
    )


@cases(JOBS)
def test_evaluate_prints_the_released_keys(stored, folder, check_names):
    file = {"language_model": "book.txt", "seq2seq": "pairs.csv"}.get(stored.name, "held_out.csv")
    printed = json.loads(command("evaluate", "run", file, "--json").out)
    check_names(f"evaluate, {stored.name}", json_names(printed))


@cases(JOBS)
@pytest.mark.long
def test_its_export_has_the_released_signatures(stored, folder, check_names):
    command("export", "run", "-o", "export", *(["--index", "auto"] if stored.name == "sharded" else []))
    export = folder / "export"
    description = json.loads((export / "evenkeel.json").read_text())
    check_names(f"export's signatures, {stored.name}", signature_names(export))
    check_names(
        f"export's evenkeel.json, {stored.name}", json_names(description, words={"kind", "dtype", "items"})
    )
    if description["index"]:
        check_names(
            f"export's files, {stored.name}", {f"{path.name}: file" for path in export.glob("items.*")}
        )
    if description["items"]:
        check_names(f"export's items.parquet, {stored.name}", column_names(export / "items.parquet"))
    if description["users"]:
        check_names(f"export's users.parquet, {stored.name}", column_names(export / "users.parquet"))


@cases(SCRIPTS)
def test_a_script_resumes_and_predicts_as_its_release_did(stored, folder, monkeypatch, check_names):
    expected = json.loads((folder / "predictions.json").read_text())
    (folder / "predictions.json").unlink()
    monkeypatch.setattr(sys, "argv", ["train.py"])
    runpy.run_path("train.py")
    np.testing.assert_allclose(json.loads((folder / "predictions.json").read_text()), expected, atol=1e-6)
    assert_resumed_weights(folder, 20)
    check_names(f"summary, {stored.name}", json_names({"metrics": summary_of(folder / "run")["metrics"]}))


@pytest.mark.long
@cases(RELEASED_KINDS)
def test_the_launcher_resumes_it(stored, folder):
    if stored in SCRIPTS:
        evenkeel("run", "--run-dir", "run", "--", "python", "train.py")
    else:
        # The sharded run was saved on two ranks.
        ranks = 3 if stored.name == "sharded" else 1
        evenkeel("run", "job.yaml", "--run-dir", "run", "-n", ranks, "--set", "train.max_steps=20")
        assert events_of(folder / "run", "training")[-1].step == 10
    assert_resumed_weights(folder, 20)
