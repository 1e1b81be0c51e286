"""A run's custom model stays the function that was trained, whatever happens to the user's files."""

import json
import shutil
import sys

import numpy as np
import pytest

from evenkeel.jobs.model_code import Importer, ModelCode
from evenkeel.jobs.stored_code import StoredCode
from evenkeel.monitor.checkpoints.format import MODEL_KEY, read_manifest, replace_notes
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.run_folder import RunFolder
from support.common import SMALL_LOG, custom_job, events_of, started, summary_of, train_here
from support.inference import command
from support.processes import wait_until

MODEL = """
import os, pathlib
import keras
from keras import ops
from parts.scale import SIGN

GAIN = float((pathlib.Path(__file__).parent / "gain.txt").read_text())

class Model(keras.Model):
    def __init__(self):
        super().__init__()
        self.drop, self.head = keras.layers.Dropout(0.1), keras.layers.Dense(1)

    def call(self, inputs, training=False):
        x = ops.concatenate([inputs["item"], inputs["price"][:, None]], 1)
        return SIGN * GAIN * self.head(self.drop(x, training=training))

def build(features):
    return Model()
"""
FEATURES = {"item": {"kind": "id", "dim": 4}, "price": "number"}
FLIPPED = MODEL.replace("return SIGN", "return -SIGN")


def write_code(folder, source=MODEL, sign=1, gain=1):
    (folder / "parts").mkdir(parents=True, exist_ok=True)
    (folder / "model.py").write_text(source)
    (folder / "parts/scale.py").write_text(f"SIGN = {sign}\n")
    (folder / "gain.txt").write_text(str(gain))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    job = custom_job(folder, MODEL, FEATURES)
    write_code(folder)
    settings = ["train.max_steps=20", "checkpoint.incremental=true", "train.evaluate_every_steps=5"]
    train_here(job, folder / "run", *settings, inject=["nan-gradient@12"])
    return folder, command("predict", folder / "run", folder / "clicks.csv").out


@pytest.fixture
def folder(trained):
    yield trained[0]
    write_code(trained[0])


def predict(folder, *flags, run=None, status=0):
    return command("predict", run or folder / "run", folder / "clicks.csv", *flags, status=status)


def contents(run):
    return {path: path.read_bytes() for path in run.rglob("*") if path.is_file() and path.name != "lock"}


def notices(run):
    return " ".join(event.message for event in events_of(run, "notice"))


def test_edits_to_the_file_and_to_its_imports_change_no_prediction(folder, trained):
    write_code(folder, FLIPPED, sign=3)
    done = predict(folder)
    assert done.out == trained[1]
    assert f"{folder}/model.py, {folder}/parts/scale.py have changed since training" in done.err
    assert "parts" not in sys.modules


def test_what_the_run_could_not_copy_is_checked(folder, tmp_path):
    write_code(folder, gain=1.01)
    error = command("export", folder / "run", "-o", tmp_path / "export", "--best", status=2).err
    assert "does not compute what was trained" in error and "a data file" in error
    assert not (tmp_path / "export").exists()


@pytest.mark.long
def test_a_model_file_is_taken_only_if_it_computes_the_same(folder, trained, tmp_path):
    write_code(tmp_path, f"{MODEL}# tidied\n")
    assert predict(folder, "--model-file", tmp_path / "model.py").out == trained[1]
    write_code(tmp_path, sign=-1)
    assert "64 of the 64 rows" in predict(folder, "--model-file", tmp_path / "model.py", status=2).err

    run = shutil.copytree(folder / "run", tmp_path / "run")
    shutil.rmtree(run / "model_code")
    assert predict(folder, run=run).out == trained[1]
    write_code(folder, FLIPPED)
    assert "does not compute what was trained" in predict(folder, run=run, status=2).err
    # An earlier release stored neither the code nor any outputs, so the file counts as it is.
    last = run / "checkpoints/step-00000020"
    replace_notes(last, {key: own for key, own in read_manifest(last)["notes"].items() if key != MODEL_KEY})
    assert predict(folder, run=run).out != trained[1]
    (folder / "model.py").unlink()
    assert "pass --model-file FILE" in predict(folder, run=run, status=2).err


@pytest.mark.long
def test_a_replay_runs_the_code_of_the_incident_unless_given_a_file(folder):
    write_code(folder, MODEL.replace("return SIGN", "return float('nan') * SIGN"))
    replayed = command("replay", folder / "run", 1).out
    assert "has changed since training" in replayed and "the fault was transient" in replayed
    assert "Reproduced" in command("replay", folder / "run", 1, "--model-file", folder / "model.py").out


def test_a_finished_run_says_that_it_ignores_changed_code(folder):
    write_code(folder, sign=2)
    done = command("run", folder / "job.yaml", "--run-dir", folder / "run", "--set", "train.max_steps=20").out
    assert "were ignored" in done and "parts/scale.py has changed since it was trained" in done


@pytest.mark.long
def test_a_resume_says_what_changed_and_each_checkpoint_keeps_its_own_code(folder, tmp_path):
    run = shutil.copytree(folder / "run", tmp_path / "run")
    best = predict(folder, "--best", run=run).out
    write_code(folder, sign=-1)
    summary = train_here(folder / "job.yaml", run, "train.max_steps=22")
    assert f"changed since checkpoint 20 ({folder}/parts/scale.py). It computes another function" in notices(
        run
    )
    assert summary["best"]["step"] <= 20
    assert [own["kind"] for own in summary["warnings"]] == ["worse_than_best"]
    write_code(folder, "raise SystemExit")
    done = predict(folder, "--best", run=run)
    assert done.out == best and "far worse" not in done.err
    assert "far worse" in predict(folder, run=run).err

    write_code(folder, sign=-1, gain=2)
    train_here(folder / "job.yaml", run, "train.max_steps=23")
    assert f"since checkpoint 22 (what {folder}/model.py imports or reads)" in notices(run)


@pytest.mark.long
def test_a_warm_start_refuses_another_function_unless_that_is_intended(folder, tmp_path):
    job, run = folder / "job.yaml", tmp_path / "child"
    settings = [f"train.init_from={folder / 'run'}", "train.max_steps=2"]
    write_code(folder, FLIPPED)
    with pytest.raises(InputError, match=r"does not compute what the parent .* train.allow_changed_model"):
        train_here(job, run, *settings)
    assert train_here(job, run, *settings, "train.allow_changed_model=true")["state"] == "finished"
    assert "does not compute what the parent" in notices(run)


@pytest.mark.long
def test_a_rewind_to_the_parents_weights_checks_the_code_again(folder, tmp_path):
    job, run = folder / "job.yaml", tmp_path / "child"
    settings = [f"train.init_from={folder / 'run'}", "train.max_steps=2"]
    before = train_here(job, run, *settings)["parent"]["metrics"]["validation"]["auc"]
    write_code(folder, FLIPPED)
    files = contents(run)
    with pytest.raises(InputError, match="does not compute what the parent"):
        train_here(job, run, *settings, from_step=0)
    assert contents(run) == files
    after = train_here(job, run, *settings, "train.allow_changed_model=true", from_step=0)
    assert after["parent"]["metrics"]["validation"]["auc"] == pytest.approx(1 - before, abs=1e-4)


@pytest.mark.long
def test_a_rewind_with_weights_of_other_shapes_loses_nothing(folder, tmp_path):
    run = shutil.copytree(folder / "run", tmp_path / "run")
    write_code(folder, MODEL.replace("Dense(1)", "Dense(1, use_bias=False)"))
    files = contents(run)
    with pytest.raises(InputError, match="holds another model"):
        train_here(folder / "job.yaml", run, "train.max_steps=20", from_step=0)
    assert contents(run) == files


@pytest.mark.long
def test_a_warm_start_takes_a_model_that_depends_on_the_size_of_a_vocabulary(tmp_path):
    source = MODEL.replace(
        "    return Model()",
        "    global GAIN\n    GAIN = features['item'].vocabulary_size / 40\n    return Model()",
    )
    columns = SMALL_LOG.columns()
    job = custom_job(tmp_path, source, FEATURES, {name: own[:20] for name, own in columns.items()})
    write_code(tmp_path, source)
    train_here(job, tmp_path / "parent", "train.max_steps=2")
    custom_job(tmp_path, source, FEATURES, columns)
    child = train_here(job, tmp_path / "child", "train.max_steps=2", f"train.init_from={tmp_path / 'parent'}")
    sizes = [
        read_manifest(tmp_path / name / "checkpoints/step-00000002")["shapes"] for name in ("parent", "child")
    ]
    assert child["state"] == "finished" and sizes[0] != sizes[1]


@pytest.mark.long
def test_sharded_ranks_that_restart_keep_their_code_and_one_process_accepts_the_result(tmp_path):
    job, run = custom_job(tmp_path, MODEL, FEATURES), tmp_path / "run"
    write_code(tmp_path)
    flags = [
        "-n",
        2,
        "--set",
        "train.tables=sharded",
        "--set",
        "train.batch_size=2048",
        "--inject",
        "crash@25",
    ]
    with started("run", job, "--run-dir", run, *flags) as process:
        wait_until(lambda: (run / "model_code/launches.json").exists() or process.poll() is not None)
        write_code(tmp_path, FLIPPED)
        output = process.communicate(timeout=200)[0]
    summary = summary_of(run)
    assert (process.returncode, summary["restarts"]) == (0, 1), output
    assert "has changed" not in notices(run) and len(list(run.glob("model_code/*/model.py"))) == 1
    assert MODEL_KEY in read_manifest(run / "checkpoints/step-00000060")["notes"]
    found = json.loads(command("evaluate", run, tmp_path / "clicks.csv", "--json").out)
    assert found["metrics"]["auc"] == pytest.approx(summary["metrics"]["validation"]["auc"], abs=0.05)


def load(code):
    importer = Importer(code)
    with importer.active():
        return importer.load()


def test_the_copy_holds_the_files_own_imports_and_no_library(tmp_path, monkeypatch):
    project = tmp_path / "project"
    files = {
        "model.py": "import json, installed\nfrom pkg import inner\nVALUE = inner.VALUE + installed.VALUE",
        "pkg/__init__.py": "",
        "pkg/inner.py": "from .deep import VALUE",
        "pkg/deep.py": "VALUE = 1",
        "unused.py": "",
        "json.py": "raise ImportError",
        ".venv/site-packages/installed.py": "VALUE = 10",
    }
    for name, text in files.items():
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text(text)
    monkeypatch.syspath_prepend(project / ".venv/site-packages")
    code, stored = ModelCode.at(project / "model.py"), StoredCode(RunFolder(tmp_path))
    assert load(code).VALUE == 11
    assert set(code.sources) == {"model.py", "pkg/__init__.py", "pkg/inner.py", "pkg/deep.py"}
    stored.store(code, 5.0)
    assert [stored.digest_at(time) for time in (4.0, 6.0)] == [None, code.digest]

    # The caller's own module of that name is neither used nor lost.
    shutil.rmtree(project / "pkg")
    monkeypatch.setitem(sys.modules, "pkg", np)
    assert load(stored.load(code.digest, project / "model.py")).VALUE == 11
    assert sys.modules["pkg"] is np and "pkg.inner" not in sys.modules

    (tmp_path / "model_code" / code.digest / "pkg/deep.py").write_text("VALUE = 2")
    assert stored.load(code.digest, project / "model.py") is None
    (tmp_path / "model_code/launches.json").write_text('{"format": 99}')
    with pytest.raises(InputError, match="Upgrade Evenkeel"):
        stored.digest_at(6.0)
    del sys.modules["installed"]


def test_packages_keep_their_resources_and_one_that_begins_above_the_folder_is_left_alone(
    tmp_path, monkeypatch
):
    source = (
        "import importlib.resources, pkgutil\n"
        "from above.models.layers import VALUE\n"
        "TEXTS = importlib.resources.files('own').joinpath('a.txt').read_bytes(), pkgutil.get_data('own', 'a.txt')"
    )
    folder = tmp_path / "above/models"
    (folder / "own").mkdir(parents=True)
    files = {"model.py": source, "layers.py": "from ..values import VALUE", "../values.py": "VALUE = 3"}
    for name, text in (files | {"own/__init__.py": "", "own/a.txt": "a", "../__init__.py": ""}).items():
        (folder / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    code, stored = ModelCode.at(folder / "model.py"), StoredCode(RunFolder(tmp_path))
    load(code)
    stored.store(code, 0.0)
    module = load(stored.load(code.digest, folder / "model.py"))
    assert (module.VALUE, module.TEXTS, list(code.modules)) == (3, (b"a", b"a"), ["own"])
