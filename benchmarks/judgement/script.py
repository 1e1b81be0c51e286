"""A user's own Keras script under `ModelGuard`. In a kept job folder, run it with `python script.py`."""

from pathlib import Path
from typing import Any

import keras
import numpy as np
import pyarrow.csv
import tensorflow as tf
import yaml

from evenkeel.monitor import ModelGuard


def read_rows(folder: Path, pattern: str) -> dict[str, np.ndarray]:
    tables = [pyarrow.csv.read_csv(path) for path in sorted(folder.glob(pattern))]
    return {
        name: np.concatenate([table[name].to_numpy() for table in tables]).astype(np.float32)
        for name in tables[0].column_names
    }


def read_inputs(rows: dict[str, np.ndarray], train: dict[str, np.ndarray], normalize: str) -> np.ndarray:
    x = rows["x"] if normalize == "none" else (rows["x"] - train["x"].mean()) / train["x"].std()
    return np.stack([x, rows["z"], rows["amount"]], axis=1)


def build_model(config: dict[str, Any]) -> keras.Model:
    keras.utils.set_random_seed(config["seed"])
    is_regression, optimizer = config["model"]["regression"], config["train"]["optimizer"]
    head = keras.layers.Dense(1, None if is_regression else "sigmoid")
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(16, "relu"), head])
    learning_rate = optimizer["learning_rate"]
    if warmup_steps := config["train"]["schedule"]["warmup_steps"]:
        learning_rate = keras.optimizers.schedules.PolynomialDecay(0.0, warmup_steps, learning_rate)
    model.compile(
        keras.optimizers.get({"class_name": optimizer["kind"], "config": {"learning_rate": learning_rate}}),
        "mse" if is_regression else "binary_crossentropy",
        jit_compile=False,
    )
    return model


def train(folder: Path, run_dir: Path, recovery: dict[str, Any]) -> dict[str, float | None]:
    """Train the job in `folder`, and return its validation metrics."""
    config = yaml.safe_load((folder / "job.yaml").read_text())
    rows, validation = read_rows(folder, "train-*.csv"), read_rows(folder, "validation-*.csv")
    inputs, validation_inputs = (
        read_inputs(own, rows, config["model"]["normalize"]) for own in (rows, validation)
    )
    labels, weights = rows["label"], rows.get("weight", np.ones_like(rows["label"]))
    if config["data"].get("balance"):
        weights = np.where(labels > 0, 0.5 / labels.mean(), 0.5 / (1 - labels.mean())).astype(np.float32)
    rng, is_shuffled = np.random.default_rng(config["seed"]), config["data"]["order"] == "shuffled"
    epochs = [
        rng.permutation(len(labels)) if is_shuffled else np.arange(len(labels))
        for _ in range(config["train"]["epochs"])
    ]
    order = np.concatenate(epochs).reshape(-1, config["train"]["batch_size"])
    batches = tf.data.Dataset.from_tensor_slices((inputs[order], labels[order][..., None], weights[order]))
    model, sections = build_model(config), {name: config[name] for name in ("checkpoint", "metrics")}
    with ModelGuard(model, run_dir=run_dir, steps=len(order), recovery=recovery, **sections) as guard:
        guard.fit(batches, verbose=0, shuffle=False)
        predictions = np.asarray(model(validation_inputs))[:, 0]
        if config["model"]["regression"]:
            return {"mse": float(np.mean(np.square(predictions - validation["label"], dtype=np.float64)))}
        return guard.score(validation["label"], predictions)


if __name__ == "__main__":
    print(train(Path(__file__).parent, Path("runs/script"), {}))
