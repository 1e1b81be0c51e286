"""Stores tiny runs of the installed Evenkeel, which every later release must resume and predict from.

    python tests/compatibility/make_run_folders.py [KIND...]

It stores the run with faults, and each kind that no release has stored yet. Name a kind to store it again, if its
files have changed in a way that no other folder of this release shows. test_kept_formats.py names missing formats.

It trains and predicts through the command line, and never replaces a folder that exists. In the stored
files, `{{FOLDER}}` stands for the path of the folder that holds them.

`released/VERSION/` is a two-tower model that has recovered from faults:

    job.yaml, clicks.csv   the job and its generated data
    run/                   30 steps on two ranks, with a NaN and a cut of the learning rate
    resumed.safetensors    the weights and slots after a resume to 40 steps, on one rank
    new_rows.csv           rows to predict on, some with unknown ids and empty cells
    predictions.json       their probabilities by the last checkpoint of run/, and by its best model

`released_kinds/VERSION/KIND/` is one run of an entry of `KINDS`:

    job.yaml or train.py   the job or the script, beside its generated data
    run/                   10 steps on one rank, or on two with sharded tables
    resumed.safetensors    the weights and slots after a resume to 20 steps
    commands.json          the commands that use the model, each with the table that it wrote from run/
    predictions.json       for a script, in place of those: what it predicted as soon as it had resumed
"""

import json
import os
import random
import shutil
import socket
import subprocess
import sys
import tempfile
from functools import partial
from importlib.metadata import version
from pathlib import Path

import pyarrow.parquet as pq

from evenkeel.jobs.examples.clicks import ClickLog, write_csv

FAULTS_JOB = """\
name: released
data: {train: clicks.csv, validation: 0.2, label: clicked, cache: cache}
model:
  kind: dssm
  user:
    user: id
    history: {kind: ids, table: item}
  item:
    item: id
    category: {kind: id, hash_buckets: 8}
    price: {kind: number, normalize: log}
  embedding_dim: 2
  layers: [4, 2]
train:
  max_steps: 30
  batch_size: 32
  optimizer: {kind: adam, learning_rate: 0.02}
  evaluate_every_steps: 15
checkpoint: {every_steps: 10, probation_steps: 3, keep: 1}
recovery: {mode: rollback}
metrics: {tensorboard: false}
"""
FAULTS_NEW_ROWS = """\
user,history,item,category,price,clicked
u1,i0 i3 i5,i2,c4,19.5,1
u7,i6,i5,c1,7.25,0
u3,i1 i2 i4 i7,i0,c9,120,1
stranger,i2 unheard-of,i1,c4,30,0
u2,,new-item,new-category,,0
"""

# With the default epsilon, Adam turns the rounding error of a zero gradient into a step that differs between CPUs.
ADAM = "{kind: adam, learning_rate: 0.02, epsilon: 1e-3}"
COLUMNS = "user,item,time,price,words,size,site,clicked"
NEW_ROWS = f"""\
{COLUMNS}
u1,i2,200,19.5,red shoe,small,web,1
u1,i5,201,7.25,blue hat,medium,app,0
u3,i0,40,60,green coat,large,web,1
stranger,i1,202,30,unheard-of hat,small,app,0
u2,new-item,203,,,large,web,0
"""
CUSTOM_MODEL = """\
import keras
from keras import layers, ops


def build(features):
    inputs = {name: keras.Input(f.shape, dtype=f.dtype, name=name) for name, f in features.items()}
    user = layers.Embedding(features["user"].vocabulary_size, 2)(inputs["user"])
    root = ops.expand_dims(ops.sqrt(inputs["price"]), 1)
    joined = layers.BatchNormalization()(layers.Concatenate()([user, inputs["item"], root]))
    return keras.Model(inputs, layers.Dense(1)(joined))


loss = keras.losses.BinaryFocalCrossentropy(from_logits=True)
metrics = {"squared_error": keras.metrics.MeanSquaredError()}
"""
SCRIPT = """\
import json
import signal
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from evenkeel.monitor import ModelGuard

features = np.sin(np.arange(20 * 16 * 3) ** 2).reshape(20, 16, 3).astype("float32")
labels = (features[..., :1] > features[..., 1:2]).astype("float32")
layers = [keras.layers.Dense(3, "tanh"), keras.layers.BatchNormalization(), keras.layers.Dense(1, "sigmoid")]
model = keras.Sequential([keras.Input((3,)), *layers])
optimizer = keras.optimizers.Adam(0.02, epsilon=1e-3)


def forward_backward(x, y):
    with tf.GradientTape() as tape:
        predictions = model(x, training=True)
        loss = tf.reduce_mean(keras.losses.binary_crossentropy(y, predictions))
    return loss, predictions, tape.gradient(loss, model.trainable_variables)


settings = {"checkpoint": {"every_steps": 10, "keep": 1}, "metrics": {"tensorboard": False}}
with ModelGuard(model, optimizer, run_dir="run", steps=20, **settings) as guard:
    Path("predictions.json").write_text(json.dumps(model(features[0]).numpy().ravel().tolist()) + "\\n")
    while (number := guard.next_step) <= 20:
        if step := guard.step(forward_backward, features[number - 1], labels[number - 1]):
            optimizer.apply(step.gradients, model.trainable_variables)
        # The guard takes one more step after a request to stop.
        if number == 9 and "--stop" in sys.argv:
            signal.raise_signal(signal.SIGUSR1)
    guard.score(labels[0], model(features[0]))
"""
FIT_SCRIPT = """\
import json
import signal
from pathlib import Path

import keras
import numpy as np

from evenkeel.monitor import ModelGuard

features = np.sin(np.arange(32 * 3) ** 2).reshape(32, 3).astype("float32")
labels = (features[:, :1] > features[:, 1:2]).astype("float32")
base = keras.layers.Dense(3, "tanh", trainable=False)
model = keras.Sequential([keras.Input((3,)), base, keras.layers.Dense(1, "sigmoid")])


def stop_on_request(epoch, logs):
    # The guard takes one more step after a request to stop.
    if epoch == 2 and Path("stop-early").exists():
        signal.raise_signal(signal.SIGUSR1)


def fit(guard, **options):
    model.compile(keras.optimizers.Adam(0.02, epsilon=1e-3), "binary_crossentropy", jit_compile=False)
    guard.fit(features, labels, batch_size=16, shuffle=False, verbose=0, **options)


settings = {"checkpoint": {"every_steps": 10, "keep": 1}, "metrics": {"tensorboard": False}}
with ModelGuard(model, run_dir="run", **settings) as guard:
    fit(guard, epochs=2)
    Path("predictions.json").write_text(json.dumps(model(features[:16]).numpy().ravel().tolist()) + "\\n")
    base.trainable = True
    early_stopping = keras.callbacks.EarlyStopping("loss", patience=8, restore_best_weights=True)
    fit(guard, epochs=8, callbacks=[early_stopping, keras.callbacks.LambdaCallback(None, stop_on_request)])
"""

# The snapshot and the history count the journal's bytes, so a path in these files must keep its length.
JOURNAL_FILES = ("events.jsonl", "snapshot.json", "history.json", "summary.json")
PREDICT = ["predict", "run", "new_rows.csv"]
RECOMMEND = ["recommend", "run", "--user", "u1", "--user", "stranger", "-k", "3"]
GENERATE = ["generate", "run", "--prompts", "prompts.txt", "--temperature", "0", "--length", "4"]


def evenkeel(folder, *arguments, status=0):
    done = subprocess.run([sys.executable, "-m", "evenkeel.launcher", *arguments], cwd=folder)
    assert done.returncode == status, f"evenkeel {' '.join(arguments)} exited with {done.returncode}"


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).write_text(text)


def click_log(rows, *, seed=0, items=6):
    """Returns CSV text with ids, a time, a number, a text, two columns of classes and a binary label."""
    draw, lines = random.Random(seed), [COLUMNS]
    for time in range(rows):
        user, item, price = draw.randrange(5), draw.randrange(items), draw.randrange(1, 90)
        words = f"{draw.choice(['red', 'blue', 'green'])} {draw.choice(['shoe', 'hat', 'coat'])}"
        size, site = ["small", "medium", "large"][price // 30], draw.choice(["web", "app"])
        clicked = int(draw.random() < (0.8 if (user + item) % 2 else 0.3))
        lines.append(f"u{user},i{item},{time},{price},{words},{size},{site},{clicked}")
    return "\n".join(lines) + "\n"


def job_file(data, model, optimizer=ADAM):
    return (
        f"name: released\ndata: {{{data}, cache: cache}}\nmodel:\n"
        + "".join(f"  {line}\n" for line in model)
        + f"train:\n  max_steps: 10\n  batch_size: 16\n  optimizer: {optimizer}\n"
        + "checkpoint: {every_steps: 10, keep: 1}\nmetrics: {tensorboard: false}\n"
    )


def write_table_job(folder, label, model, optimizer=ADAM, more_data=""):
    data = f"train: log.csv, validation: held_out.csv, label: {label}{more_data}"
    files = {"log.csv": click_log(110), "held_out.csv": click_log(30, seed=1), "new_rows.csv": NEW_ROWS}
    write_files(folder, files | {"job.yaml": job_file(data, model, optimizer)})


def classifier(folder):
    """Writes a classifier of three classes, on a text and a bucketed number."""
    features = "features: {words: text, price: {kind: number, buckets: 3}}"
    write_table_job(folder, "size", ["kind: classifier", features, "embedding_dim: 2", "layers: [3]"])
    return [PREDICT]


def adversary(folder):
    """Writes a classifier of two classes, with a domain adversary."""
    features = "features: {x: {kind: numbers, columns: [price, time]}}"
    model = ["kind: classifier", features, "layers: [3]", "adversary: {column: site, layers: [2]}"]
    write_table_job(folder, "clicked", model, "{kind: sgd, learning_rate: 0.3}")
    return [PREDICT]


def custom(folder):
    """Writes a custom model with batch norm. One row's price has no square root, so the run quarantines it."""
    features = "features: {user: id, item: {kind: id, dim: 2}, price: {kind: number, normalize: none}}"
    write_table_job(folder, "clicked", ["kind: custom", "file: model.py", features])
    log = click_log(110) + "u0,i0,110,-1,red hat,small,web,1\n"
    write_files(folder, {"model.py": CUSTOM_MODEL, "log.csv": log})
    return [PREDICT]


def retrieval(folder):
    """Writes a two-tower model with a history, a side table and the in-batch softmax."""
    model = [
        "kind: dssm",
        "user: {user: id, liked: {kind: ids, max_length: 3, history: {of: item, by: user, time: time}}}",
        'item: {item: id, tags: {kind: ids, separator: "|"}}',
        "embedding_dim: 2",
        "layers: []",
        "loss: softmax",
        "similarity: dot",
    ]
    optimizer = "{kind: adagrad, learning_rate: 0.1, initial_accumulator: 0.01}"
    write_table_job(folder, "clicked", model, optimizer, ", join: [{files: items.csv, key: item}]")
    items = "item,tags\n" + "".join(f"i{n},t{n % 2}|t{2 + n % 3}\n" for n in range(6))
    write_files(folder, {"items.csv": items})
    return [PREDICT, RECOMMEND]


def warm_start(folder):
    """Trains a parent, and writes a two-tower model that starts from it, meets new items and has gates."""
    towers = ["user: {user: id}", "item: {item: id, price: number}"]
    write_table_job(folder, "clicked", ["kind: dssm", *towers, "embedding_dim: 2", "layers: [3]"])
    evenkeel(folder, "run", "job.yaml", "--run-dir", "../parent")
    (folder / "accepted").symlink_to("../parent")
    job = (folder / "job.yaml").read_text().replace("\ntrain:\n", "\ntrain:\n  init_from: accepted\n")
    gates = "accept: {at_most: {logloss: 5}, max_drop: {auc: 0.9}}\n"
    write_files(folder, {"job.yaml": job + gates, "log.csv": click_log(110, seed=2, items=8)})
    return [PREDICT, RECOMMEND]


def language_model(folder):
    """Writes a GRU over characters."""
    model = ["kind: language_model", "window: 6", "cell: gru", "embedding_dim: 2", "layers: [3]"]
    draw = random.Random(0)
    text = "".join(" ".join(draw.choices(["abc", "cab", "bad"], k=3)) + "\n" for _ in range(50))
    job = job_file("train: book.txt, validation: 0.2", model)
    write_files(folder, {"job.yaml": job, "book.txt": text, "new_rows.txt": "abc ca\nbaz\n"})
    write_files(folder, {"prompts.txt": "ab\nca\n"})
    return [["predict", "run", "new_rows.txt"], GENERATE]


def seq2seq(folder):
    """Writes an LSTM that reverses digits."""
    model = ["kind: seq2seq", "input: digits", "target: reversed", "embedding_dim: 2", "units: 2"]
    draw = random.Random(0)
    texts = ["".join(draw.choices("123", k=draw.randint(2, 3))) for _ in range(80)]
    pairs = "digits,reversed\n" + "".join(f"{text},{text[::-1]}\n" for text in texts)
    job = job_file("train: pairs.csv, validation: 0.2", model)
    write_files(folder, {"job.yaml": job, "pairs.csv": pairs, "prompts.txt": "12\n331\n"})
    write_files(folder, {"new_rows.csv": "digits,reversed\n123,321\n19,91\n"})
    return [PREDICT, GENERATE]


def script(folder):
    """Writes a training loop under `ModelGuard`."""
    write_files(folder, {"train.py": SCRIPT})
    return []


def sharded(folder):
    """Trains a parent, and writes a two-tower warm start with sharded tables, increments and row-wise Adagrad.

    It evicts two of its parent's items, gives one of their rows to a new item, and inherits the catalogue.
    """
    model = [
        "kind: dssm",
        "user: {user: id, liked: {kind: ids, max_length: 3, history: {of: item, by: user, time: time}}}",
        # A checkpoint is an increment only if most rows are unchanged, and the hashed table sees to that.
        "item: {item: {kind: id, evict_after_runs: 1}, site: {kind: id, hash_buckets: 300}}",
        "embedding_dim: 2",
        "layers: [3]",
        "top_k: [2]",
    ]
    write_table_job(folder, "clicked", model)
    job = (folder / "job.yaml").read_text().replace("every_steps: 10", "every_steps: 5, incremental: true")
    tables = "tables: sharded\n  embedding_optimizer: {kind: rowwise_adagrad, learning_rate: 0.1}"
    job = job.replace("\ntrain:\n", f"\ntrain:\n  {tables}\n")
    write_files(folder, {"job.yaml": job, "log.csv": click_log(110, items=8)})
    evenkeel(folder, "run", "job.yaml", "--run-dir", "../parent")
    (folder / "accepted").symlink_to("../parent")
    job = job.replace("\ntrain:\n", "\ntrain:\n  init_from: accepted\n")
    write_files(folder, {"job.yaml": job, "log.csv": click_log(110, seed=2, items=7).replace("i6", "i9")})
    return [PREDICT, RECOMMEND]


def ranker(folder):
    """Writes a ranker with experts, three tasks, slices and a serving value. The run excludes one of its two files."""
    model = [
        "kind: ranker",
        "features: {user: id, item: id, words: text, size: {kind: id, serving_value: small}}",
        "embedding_dim: 2",
        "cross_layers: 1",
        "experts: 2",
        "layers: [3]",
        "task_layers: [2]",
        "tasks:",
        "  click: {label: clicked}",
        "  spend: {label: price, given: click, loss: huber}",
        "  visits: {label: time, loss: poisson}",
    ]
    data = "train: [log.csv, wrong.csv], validation: held_out.csv, slices: [site, {unseen: item}]"
    files = {"log.csv": click_log(110), "wrong.csv": click_log(20, seed=2), "new_rows.csv": NEW_ROWS}
    held_out = click_log(30, seed=1, items=7)
    write_files(folder, files | {"held_out.csv": held_out, "job.yaml": job_file(data, model)})
    return [PREDICT]


def stored_code(folder):
    """Writes a custom model whose file imports a module beside it. The run keeps a copy of both."""
    features = "features: {user: id, item: {kind: id, dim: 2}, price: {kind: number, normalize: none}}"
    write_table_job(folder, "clicked", ["kind: custom", "file: model.py", features])
    main = 'from network import build, loss, metrics\n\n__all__ = ["build", "loss", "metrics"]\n'
    write_files(folder, {"model.py": main, "network.py": CUSTOM_MODEL})
    return [PREDICT]


def fit_stages(folder):
    """Writes a script that calls `fit` twice, and is stopped in the second stage, which has early stopping."""
    write_files(folder, {"train.py": FIT_SCRIPT})
    return []


# Each writes its inputs into a folder, and returns the commands that use its model.
KINDS = [classifier, adversary, custom, retrieval, warm_start, language_model, seq2seq, script]
KINDS += [sharded, ranker, stored_code, fit_stages]
FIRST_RUN_FLAGS = {sharded: ["-n", "2"], ranker: ["--exclude", "wrong.csv"]}
# These put all of the resumed weights into state.safetensors.
RESUME_FLAGS = {sharded: ["-n", "2", "--set=train.tables=replicated", "--set=checkpoint.incremental=false"]}


def table_from(folder, arguments):
    """Runs a command that writes a table, and returns the table's columns."""
    evenkeel(folder, *arguments, "-o", "../table.parquet")
    return pq.read_table(folder / "../table.parquet").to_pydict()


def write_json(path, value):
    path.write_text(json.dumps(value, indent=1) + "\n")


def store_resumed_weights(folder, *arguments):
    """Resumes a copy of the run with these arguments of `evenkeel run`, and keeps its last weights."""
    shutil.copytree(folder / "run", folder / "../resumed")
    evenkeel(folder, "run", "--run-dir", "../resumed", *arguments)
    resumed = folder / "../resumed"
    newest = max([*resumed.glob("stage-*/checkpoints/step-*")] or resumed.glob("checkpoints/step-*"))
    shutil.copyfile(newest / "state.safetensors", folder / "resumed.safetensors")


def make_run_with_faults(folder):
    write_files(folder, {"job.yaml": FAULTS_JOB, "new_rows.csv": FAULTS_NEW_ROWS})
    write_csv(ClickLog(rows=200, users=12, items=8, click_rate=0.4).columns(), folder / "clicks.csv")
    faults = ["--inject", "nan-gradient@7:1", "--inject", "lr-surge@24"]
    evenkeel(folder, "run", "job.yaml", "--run-dir", "run", "-n", "2", *faults)
    store_resumed_weights(folder, "job.yaml", "--set", "train.max_steps=40")
    tables = {"last": table_from(folder, PREDICT), "best": table_from(folder, [*PREDICT, "--best"])}
    write_json(folder / "predictions.json", {name: table["probability"] for name, table in tables.items()})


def make_run_of_kind(kind, folder):
    commands = kind(folder)
    if kind is script:
        # The launcher resumes a script only if it has not finished.
        stopped = subprocess.run([sys.executable, "train.py", "--stop"], cwd=folder)
        assert stopped.returncode == 75
        store_resumed_weights(folder, "--", "python", "train.py")
    elif kind is fit_stages:
        (folder / "stop-early").touch()
        evenkeel(folder, "run", "--run-dir", "run", "--", "python", "train.py", status=75)
        (folder / "stop-early").unlink()
        store_resumed_weights(folder, "--", "python", "train.py")
    else:
        evenkeel(folder, "run", "job.yaml", "--run-dir", "run", *FIRST_RUN_FLAGS.get(kind, ()))
        store_resumed_weights(folder, "job.yaml", "--set", "train.max_steps=20", *RESUME_FLAGS.get(kind, ()))
        tables = [{"arguments": arguments, "table": table_from(folder, arguments)} for arguments in commands]
        write_json(folder / "commands.json", tables)
    # No release reads the first two, and a warm start must do without its parent.
    for name in ("run/metrics.prom", "run/targets.json", "accepted"):
        (folder / name).unlink(missing_ok=True)


def scrub(folder):
    """Removes caches and logs, and replaces the paths of this machine. Fails if a path or its host name is left."""
    for name in ("cache", "run/logs", "run/tensorboard", "__pycache__"):
        shutil.rmtree(folder / name, ignore_errors=True)
    scratch = bytes(folder.parent)
    private = [scratch, os.fsencode(sys.prefix)]
    if socket.gethostname() != "localhost":
        private.append(f'"{socket.gethostname()}"'.encode())
    for path in filter(Path.is_file, folder.rglob("*")):
        content = path.read_bytes()
        if path.name not in (*JOURNAL_FILES, "manifest.json"):
            content = content.replace(bytes(folder), b"{{FOLDER}}")
        # A manifest has a checksum, so it cannot be edited at all.
        if path.name != "manifest.json":
            content = content.replace(scratch, b"/gone".ljust(len(scratch), b"_"))
        for text in private:
            assert text not in content, f"{path} holds {text}"
        path.write_bytes(content)


def store(make, target):
    if target.exists():
        print(f"{target} exists, and is never made again. For a new release, run `make install` first.")
        return
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch).resolve() / "job"
        folder.mkdir()
        make(folder)
        scrub(folder)
        shutil.copytree(folder, target)


def main(here, release, again):
    """Stores the folders of a release under `here`. `again` names kinds to store although an earlier release has."""
    if unknown := set(again) - {kind.__name__ for kind in KINDS}:
        sys.exit(f"These are not in KINDS: {', '.join(sorted(unknown))}")
    with tempfile.TemporaryDirectory() as site:
        # The journal records each rank's host, and cannot be edited afterwards.
        Path(site, "sitecustomize.py").write_text('import socket\nsocket.gethostname = lambda: "localhost"\n')
        os.environ["PYTHONPATH"] = site
        store(make_run_with_faults, here / "released" / release)
        for kind in KINDS:
            if kind.__name__ in again or not any(here.glob(f"released_kinds/*/{kind.__name__}")):
                store(partial(make_run_of_kind, kind), here / "released_kinds" / release / kind.__name__)


if __name__ == "__main__":
    main(Path(__file__).parent, version("evenkeel"), sys.argv[1:])
