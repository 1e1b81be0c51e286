"""A small log with three labels, and jobs of each kind that predict them."""

import numpy as np
import yaml

from evenkeel.jobs.examples.clicks import write_csv

TASKS = {
    "click": {"label": "clicked"},
    "buy": {"label": "bought", "given": "click", "weight": 2},
    "watch": {"label": "seconds", "loss": "mse"},
    "likes": {"label": "likes", "loss": "poisson"},
}
FEATURES = {"user": "id", "item": "id", "price": "number"}
CUSTOM_MODEL = """
import keras
from keras import layers, ops

def build(features):
    inputs = {name: keras.Input(f.shape, dtype=f.dtype, name=name) for name, f in features.items()}
    columns = [x if len(x.shape) == 2 else x[:, None] for x in inputs.values()]
    hidden = layers.Dense(16, "relu", name="hidden")(layers.Concatenate()(columns))
    outputs = {task: layers.Dense(1, name=task + "_head")(hidden) for task in ("click", "buy", "watch", "likes")}
    outputs["watch"] = 300 + 100 * outputs["watch"]
    return keras.Model(inputs, outputs)
"""
MODELS = {
    "ranker": {"kind": "ranker", "features": FEATURES, "embedding_dim": 4, "layers": [16], "cross_layers": 1}
    | {"experts": 2},
    "dssm": {"kind": "dssm", "user": {"user": "id"}, "item": {"item": "id", "price": "number"}}
    | {"embedding_dim": 4, "layers": [8]},
    "custom": {"kind": "custom", "file": "model.py"}
    | {"features": FEATURES | {name: {"kind": "id", "dim": 4} for name in ("user", "item")}},
}


def task_log(rows=4000, seed=0):
    """Each label follows the item and the price. `bought` is a placeholder where there was no click."""
    random = np.random.default_rng(seed)
    item, price, position = (
        random.integers(12, size=rows),
        random.normal(size=rows),
        random.integers(4, size=rows),
    )
    appeal = (item % 3 - 1) - price
    clicked = random.logistic(size=rows) < 1.5 * appeal - 0.8 * position + 1
    return {
        "user": np.char.add("u", random.integers(30, size=rows).astype(str)),
        "item": np.char.add("i", item.astype(str)),
        "price": price.round(3),
        "position": 1 + position,
        "country": random.choice(["DE", "FR", "JP"], rows, p=[0.6, 0.3, 0.1]),
        "clicked": clicked.astype(int),
        "bought": np.where(clicked, random.logistic(size=rows) < 1.5 * appeal - 2, -7).astype(int),
        "seconds": (300 + 60 * appeal + 40 * random.normal(size=rows)).round(1),
        "likes": random.poisson(np.exp(0.5 + 0.5 * appeal)),
    }


def task_job(folder, kind="ranker", log=None, source=CUSTOM_MODEL, data=None, **model):
    """Writes log.csv, held.csv and job.yaml: 90 steps, a checkpoint every 10."""
    folder.mkdir(parents=True, exist_ok=True)
    write_csv(log or task_log(), folder / "log.csv")
    write_csv(task_log(600, seed=1), folder / "held.csv")
    (folder / "model.py").write_text(source)
    job = {
        "data": {"train": "log.csv", "validation": "held.csv"} | (data or {}),
        "model": MODELS[kind] | {"tasks": TASKS} | model,
        "train": {"max_steps": 90, "batch_size": 128, "optimizer": {"kind": "adam", "learning_rate": 0.02}},
        "checkpoint": {"every_steps": 10, "probation_steps": 5},
    }
    (folder / "job.yaml").write_text(yaml.safe_dump(job, sort_keys=False))
    return folder / "job.yaml"
