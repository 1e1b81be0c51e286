"""Draws healthy jobs: wide and awkward, but with settings that an engineer could have chosen."""

import hashlib
import json
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow.csv
import yaml
from numpy.random import Generator

from benchmarks.judgement import datasets
from benchmarks.judgement.datasets import Population, Table, count_rows, split_into_files, take_rows

T = TypeVar("T")

CUSTOM = ("mlp", "batch-norm", "dropout", "scaled-loss", "focal", "hinge")
SCRIPTS = ("script-regression", "script-class-weights")
BUILT_IN = ("dssm", "dssm-softmax", "classifier", "multi-class", "language-model", "movielens", "magic")
FAMILIES = BUILT_IN + CUSTOM + SCRIPTS

BATCH_SIZES = (32, 64, 128, 256, 512, 1024)
LEARNING_RATES = {"adam": (0.002, 0.01), "adagrad": (0.02, 0.08), "sgd": (0.05, 0.3)}
MIN_STEPS, MAX_STEPS = 200, 700
MAX_ROWS, VALIDATION_ROWS = 130_000, 12_000


def pick(rng: Generator, choices: Sequence[T]) -> T:
    return choices[rng.integers(len(choices))]


def log_uniform(rng: Generator, low: float, high: float) -> float:
    return float(f"{np.exp(rng.uniform(np.log(low), np.log(high))):.3g}")


@dataclass(frozen=True)
class Traits:
    """What sets a job apart. A family ignores the traits that it has no use for."""

    family: str
    optimizer: str
    warm_up: bool
    batch_size: int
    epochs: int
    steps: int
    """How many steps are aimed at. `Job.steps` has the number that the rows give."""
    positive_share: float
    weights: str
    order: str
    distribution: str
    normalize: str


@dataclass
class Job:
    traits: Traits
    config: dict[str, Any]
    """The job file. A script reads its settings from it too."""
    steps: int
    train: dict[str, Table] = field(default_factory=dict)
    validation: dict[str, Table] = field(default_factory=dict)
    model_options: dict[str, Any] = field(default_factory=dict)
    """What `custom_model.py` builds."""

    def describe(self) -> str:
        traits, learning_rate = self.traits, self.config["train"]["optimizer"]["learning_rate"]
        words = [traits.family, f"{traits.optimizer} {learning_rate:.3g}"]
        words += [f"{self.steps} steps of {self.config['train']['batch_size']}", traits.order]
        if traits.family in (*CUSTOM, "dssm", "classifier", "script-class-weights"):
            words += [f"{traits.positive_share:.1%} positive", f"weights {traits.weights}"]
            words += [f"x {traits.distribution}", f"normalize {traits.normalize}"]
        return ", ".join(words)

    def write(self, folder: Path) -> str:
        """Write the job's files into a new folder, and return a digest of them."""
        folder.mkdir(parents=True)
        (folder / "job.yaml").write_text(yaml.safe_dump(self.config, sort_keys=False))
        for name, table in (self.train | self.validation).items():
            pyarrow.csv.write_csv(pyarrow.table(table), folder / name)
        if self.traits.family in CUSTOM:
            shutil.copy(Path(__file__).with_name("custom_model.py"), folder / "model.py")
            (folder / "model.json").write_text(json.dumps(self.model_options))
        if self.traits.family in SCRIPTS:
            shutil.copy(Path(__file__).with_name("script.py"), folder)
        return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(folder.iterdir()))).hexdigest()


def draw_traits(rng: Generator, family: str, **fixed: Any) -> Traits:
    """Draw the traits that are not fixed, and avoid combinations that would be faults in themselves."""

    def draw(name: str, choices: Sequence[T]) -> T:
        return fixed.get(name, pick(rng, choices))

    orders = ["shuffled"] * 4 + ["by-label", "by-feature", "by-user", "drift", "jump"]
    order = draw("order", _SPECIAL_ORDERS.get(family, orders))
    share = log_uniform(rng, 0.002, 0.05) if rng.random() < 0.4 else log_uniform(rng, 0.05, 0.5)
    if order == "jump":
        share = min(share, 0.04)
    if order == "by-label" or family == "hinge":
        share = max(share, 0.2)
    share = fixed.get("positive_share", share)
    weights = draw("weights", ["balance", "balance", "rows", "none"] if share < 0.05 else _COMMON_WEIGHTS)
    if family == "script-class-weights":
        weights = "balance"
    distribution = draw("distribution", ["normal", "lognormal", "pareto", "sparse", "wide"])
    normalize = draw("normalize", ["standard", "standard", "log", "none"])
    has_large_inputs = normalize == "none" and distribution in ("lognormal", "pareto", "wide")
    suits_sgd = not has_large_inputs and (share >= 0.05 or weights == "balance")
    optimizers = ["adam", "adam", "adagrad"]
    if suits_sgd and family not in ("language-model", "movielens", "script-regression"):
        optimizers.append("sgd")
    steps = int(rng.integers(MIN_STEPS + 40, MAX_STEPS - 100))
    # Nothing can be learned from a handful of positives.
    batch_size = draw("batch_size", [size for size in BATCH_SIZES if size * steps * share >= 200])
    epochs = max(pick(rng, [1, 1, 2, 3]), -(-steps * batch_size // MAX_ROWS))
    if order.startswith("by-"):
        epochs = max(epochs, 2)
    return Traits(
        family=family,
        optimizer=draw("optimizer", optimizers),
        warm_up=draw("warm_up", [False, False, True]),
        batch_size=batch_size,
        epochs=fixed.get("epochs", epochs),
        steps=steps,
        positive_share=share,
        weights=weights,
        order=order,
        distribution=distribution,
        normalize=normalize,
    )


_COMMON_WEIGHTS = ("none", "none", "none", "balance", "rows")
_SPECIAL_ORDERS = {
    "dssm-softmax": ("shuffled", "shuffled", "by-user"),
    "multi-class": ("shuffled", "shuffled", "by-user", "by-feature"),
    "language-model": ("shuffled", "files"),
    "movielens": ("shuffled", "by-user"),
    "magic": ("shuffled", "shuffled", "by-label", "by-feature"),
    "script-regression": ("shuffled", "shuffled", "by-user"),
}


def draw_job(rng: Generator, traits: Traits) -> Job:
    """The order `files` reads rows that are alike throughout in the order of their files."""
    config = _draw_settings(rng, traits)
    if traits.family == "language-model":
        return _draw_language_job(rng, traits, config)
    files = int(rng.integers(12, 31))
    if traits.family in ("movielens", "magic"):
        train, validation = _split_real_rows(rng, traits)
        config["train"] |= _fit_batch_size(rng, traits, count_rows(train))
    else:
        train, validation = _draw_rows(rng, traits)
        _add_weights(rng, traits, train, config["data"])
    if column := {"by-label": "label", "by-feature": "x", "by-user": "user"}.get(traits.order):
        train = take_rows(train, np.argsort(train[column], kind="stable"))
    job = Job(
        traits,
        config,
        steps=config["train"]["epochs"] * (count_rows(train) // config["train"]["batch_size"]),
        train=split_into_files(train, "train", files),
        validation=split_into_files(validation, "validation", int(rng.integers(1, 4))),
    )
    _add_model(rng, job)
    return job


def _draw_settings(rng: Generator, traits: Traits) -> dict[str, Any]:
    learning_rate = log_uniform(rng, *LEARNING_RATES[traits.optimizer])
    return {
        "seed": int(rng.integers(1000)),
        "data": {
            "train": {"files": "train-*.csv"},
            "validation": "validation-*.csv",
            "order": "shuffled" if traits.order == "shuffled" else "files",
        },
        "train": {
            "epochs": traits.epochs,
            "batch_size": traits.batch_size,
            "optimizer": {"kind": traits.optimizer, "learning_rate": learning_rate},
            "schedule": {"warmup_steps": int(rng.integers(20, 100)) if traits.warm_up else 0},
        },
        "checkpoint": {"every_steps": pick(rng, [25, 50, 100])},
        "metrics": {"tensorboard": False},
    }


def _draw_language_job(rng: Generator, traits: Traits, config: dict[str, Any]) -> Job:
    steps = min(traits.steps, 350)
    config["data"] |= {"train": str(datasets.SHAKESPEARE), "validation": 0.03}
    config["model"] = {"kind": "language_model", "cell": pick(rng, ["gru", "lstm"])}
    config["model"] |= {"window": 16, "embedding_dim": 16, "layers": [32]}
    config["train"] |= {"epochs": 1, "max_steps": steps, "batch_size": 32}
    return Job(traits, config, steps)


def _split_real_rows(rng: Generator, traits: Traits) -> tuple[Table, Table]:
    table = datasets.read_movielens() if traits.family == "movielens" else datasets.read_magic()
    rows = rng.permutation(count_rows(table))
    held_out = min(VALIDATION_ROWS, len(rows) // 4)
    return take_rows(table, rows[held_out:]), take_rows(table, rows[:held_out])


def _fit_batch_size(rng: Generator, traits: Traits, rows: int) -> dict[str, int]:
    """A real data set has a fixed size, so the batch size decides the number of steps."""
    sizes = [size for size in BATCH_SIZES if MIN_STEPS <= traits.epochs * (rows // size) <= MAX_STEPS]
    return {"batch_size": pick(rng, sizes)}


def _draw_rows(rng: Generator, traits: Traits) -> tuple[Table, Table]:
    population = Population(rng, traits.distribution)
    rows = traits.steps // traits.epochs * traits.batch_size
    sizes = rows, VALIDATION_ROWS
    if traits.family == "dssm-softmax":
        train, validation = map(population.draw_purchases, sizes)
    elif traits.family == "multi-class":
        shares = rng.dirichlet(np.full(rng.integers(3, 12), 2.0))
        shares = 0.9 * shares + 0.1 / len(shares)
        train, validation = (population.draw_classes(size, shares) for size in sizes)
    elif traits.family == "script-regression":
        noise, unit = rng.uniform(0.6, 1.4), log_uniform(rng, 0.1, 10)
        train, validation = (population.draw_spend(size, noise, unit) for size in sizes)
    else:
        train = population.draw_clicks(rows, traits.positive_share, _draw_logit_shift(rng, traits, rows))
        # The AUC hardly depends on the share of positives, but its noise does.
        validation = population.draw_clicks(VALIDATION_ROWS, max(traits.positive_share, 0.2))
    return train, validation


def _draw_logit_shift(rng: Generator, traits: Traits, rows: int) -> np.ndarray | float:
    time = np.linspace(0, 1, rows)
    if traits.order == "drift":
        return rng.uniform(1, 3) * np.sin(2 * np.pi * (rng.uniform(0.5, 2) * time + rng.random()))
    if traits.order == "jump":
        is_late = time > rng.uniform(0.3, 0.8)
        return rng.uniform(2, 6) * (is_late if rng.random() < 0.7 else ~is_late)
    return 0.0


def _add_weights(rng: Generator, traits: Traits, train: Table, data: dict[str, Any]) -> None:
    if traits.weights == "balance" and traits.family not in ("dssm-softmax", "script-regression"):
        data["balance"] = True
    elif traits.weights == "rows":
        weights = rng.lognormal(sigma=rng.uniform(1, 2), size=count_rows(train))
        train["weight"] = (weights / weights.mean()).round(5) + 1e-5
        data["train"]["weight_column"] = "weight"


def _add_model(rng: Generator, job: Job) -> None:
    traits, family = job.traits, job.traits.family
    numbers = {"x": {"kind": "number", "normalize": traits.normalize}, "z": {"kind": "number"}}
    sizes = {"embedding_dim": 8, "layers": pick(rng, [[16], [32, 16]])}
    if family in ("dssm", "dssm-softmax", "movielens"):
        model = {"kind": "dssm", "user": {"user": "id"}, "item": {"item": "id"}, **sizes}
        model["similarity"] = pick(rng, ["cosine", "cosine", "dot"])
        if family == "dssm":
            model["item"] |= numbers
        if family == "dssm-softmax":
            model |= {"loss": "softmax", "top_k": [10]}
    elif family == "magic":
        others = {"kind": "numbers", "columns": [f"x{number}" for number in (1, 2, 3, 4, 5, 6, 7, 8, 10)]}
        model = {"kind": "classifier", "features": {"x": {"kind": "number"}, "others": others}, **sizes}
    elif family in ("classifier", "multi-class"):
        model = {"kind": "classifier", "features": {"user": "id", "item": "id", **numbers}, **sizes}
        model |= {"dropout": pick(rng, [0.0, 0.0, 0.1]), "layer_norm": pick(rng, [False, False, True])}
    elif family in SCRIPTS:
        model = {"regression": family == "script-regression", "normalize": traits.normalize}
    else:
        ids = {name: {"kind": "id", "dim": 8} for name in ("user", "item")}
        amount = {"amount": {"kind": "number", "normalize": "none"}}
        model = {"kind": "custom", "file": "model.py", "features": ids | numbers | amount}
        _add_model_options(rng, job)
    job.config["model"] = model


def _add_model_options(rng: Generator, job: Job) -> None:
    optimizer = job.config["train"]["optimizer"]
    match job.traits.family:
        case "batch-norm":
            job.model_options["batch_norm_momentum"] = pick(rng, [0.9, 0.97])
        case "dropout":
            job.model_options["dropout"] = pick(rng, [0.1, 0.3, 0.5])
        case "focal" | "hinge":
            job.model_options["loss"] = job.traits.family
        case "scaled-loss":
            scale = log_uniform(rng, 1e-3, 1e3)
            job.model_options |= {"loss": "scaled", "loss_scale": scale}
            # These settings are in the gradient's unit, so they have to follow the loss's scale.
            if optimizer["kind"] == "sgd":
                optimizer["learning_rate"] /= scale
            else:
                optimizer |= {"epsilon": 1e-7 * scale, "initial_accumulator": 1e-4 * scale**2}
