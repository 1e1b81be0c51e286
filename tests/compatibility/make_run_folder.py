"""Stores a tiny run of the installed Evenkeel, which every later one must open and resume.

    python tests/compatibility/make_run_folder.py

It writes `released/VERSION/`, where `{{FOLDER}}` stands for that folder's own path:

    job.yaml, clicks.csv   the job and its generated data
    run/                   30 steps on two ranks, with a NaN and a cut of the learning rate
    resumed.safetensors    the weights and slots after a resume to 40 steps, on one rank
    new_rows.csv           rows to predict on, some with unknown ids and empty cells
    predictions.json       their probabilities by the last checkpoint of run/, and by its best model
"""

import json
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.examples.clicks import ClickLog, write_csv
from evenkeel.jobs.job_file import load_job
from evenkeel.jobs.training.trainer import Trainer
from evenkeel.monitor.distributed.communicator import SingleProcess

JOB = """\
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
NEW_ROWS = """\
user,history,item,category,price,clicked
u1,i0 i3 i5,i2,c4,19.5,1
u7,i6,i5,c1,7.25,0
u3,i1 i2 i4 i7,i0,c9,120,1
stranger,i2 unheard-of,i1,c4,30,0
u2,,new-item,new-category,,0
"""


def run(folder, *arguments):
    command = [sys.executable, "-m", "evenkeel.launcher", "run", "job.yaml", *arguments]
    subprocess.run(command, cwd=folder, check=True)


def newest(shelf):
    return max(shelf.glob("step-*")) / "state.safetensors"


def probabilities(folder, weights):
    job = load_job(folder / "job.yaml")
    trainer = Trainer(job, Dataset(job), SingleProcess(), job.train.batch_size)
    trainer.restore(load_file(weights), trainer.notes())
    # Beside the same held-out share, so that the vocabularies and the normalisation are the run's.
    sets = f"data.validation.sets.new={folder / 'new_rows.csv'}"
    new = Dataset(load_job(folder / "job.yaml", [sets])).validation["new"]
    logits = trainer.predict(new.rows.read(np.arange(new.size)))["output"]
    return (1 / (1 + np.exp(-logits.astype(np.float64)))).tolist()


def make(folder):
    (folder / "job.yaml").write_text(JOB)
    (folder / "new_rows.csv").write_text(NEW_ROWS)
    write_csv(ClickLog(rows=200, users=12, items=8, click_rate=0.4).columns(), folder / "clicks.csv")
    run(folder, "--run-dir", "run", "-n", "2", "--inject", "nan-gradient@7:1", "--inject", "lr-surge@24")
    shutil.copytree(folder / "run", folder / "resumed")
    run(folder, "--run-dir", "resumed", "--set", "train.max_steps=40")
    shutil.copyfile(newest(folder / "resumed/checkpoints"), folder / "resumed.safetensors")
    shelves = {"last": folder / "run/checkpoints", "best": folder / "run/best"}
    predictions = {name: probabilities(folder, newest(shelf)) for name, shelf in shelves.items()}
    (folder / "predictions.json").write_text(json.dumps(predictions, indent=1) + "\n")

    for name in ("resumed", "cache", "run/logs"):
        shutil.rmtree(folder / name)
    for path in filter(Path.is_file, folder.rglob("*")):
        content = path.read_bytes()
        if bytes(folder) in content:
            # Other files count the journal's bytes, and a manifest has a checksum.
            assert path.name not in ("events.jsonl", "manifest.json"), f"{path} holds a path"
            path.write_bytes(content.replace(bytes(folder), b"{{FOLDER}}"))


if __name__ == "__main__":
    target = Path(__file__).parent / "released" / version("evenkeel")
    if target.exists():
        sys.exit(f"{target} exists, and is never made again. Raise the version, and run `make install`.")
    with tempfile.TemporaryDirectory() as scratch:
        make(Path(scratch).resolve())
        shutil.copytree(scratch, target)
