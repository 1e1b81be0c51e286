"""Natural faults. Each is written into a healthy job's data, model or settings, and nothing is injected."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.random import Generator

from benchmarks.judgement.datasets import Table, count_rows
from benchmarks.judgement.jobs import CUSTOM, FAMILIES, Job, log_uniform, pick

FIRST_LINE = 2
"""The line of a file's first row, below the header."""


@dataclass(frozen=True)
class Fault:
    """What the guard should find."""

    description: str
    causes: tuple[str, ...]
    """Any of these is right."""
    lines: dict[str, frozenset[int]] = field(default_factory=dict)
    """The guilty lines, by the name of their file."""
    rank: int | None = None


def leave_unchanged(rng: Generator, job: Job) -> None:
    pass


@dataclass(frozen=True)
class FaultKind:
    plant: Callable[[Generator, Job], Fault]
    """Changes the job, and returns what it did."""
    families: tuple[str, ...]
    traits: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    """The values that these traits may take for the fault to matter."""
    prepare: Callable[[Generator, Job], None] = leave_unchanged
    """Makes the harmless changes that the clean twin shares."""


def _lines(rows: Any) -> frozenset[int]:
    return frozenset(int(row) + FIRST_LINE for row in rows)


def _all_lines(table: Table) -> frozenset[int]:
    return _lines(range(count_rows(table)))


def _pick_file(rng: Generator, job: Job, earliest: float = 0.0, latest: float = 1.0) -> str:
    return list(job.train)[int(rng.uniform(earliest, latest) * len(job.train))]


def _pick_row(rng: Generator, job: Job, earliest: float = 0.0, latest: float = 1.0) -> tuple[str, int]:
    name = _pick_file(rng, job, earliest, latest)
    return name, int(rng.integers(count_rows(job.train[name])))


def use_fragile_function(rng: Generator, job: Job) -> None:
    job.model_options["amount"] = pick(rng, ["log", "sqrt", "inverse"])


def use_norm(rng: Generator, job: Job) -> None:
    job.model_options["amount"] = "norm"


def _spoil_amounts(job: Job, table: Table, rows: Any) -> frozenset[int]:
    """Give the rows an amount at which the model's function, or its gradient, is not finite."""
    table["amount"][rows] = -1.0 if job.model_options["amount"] in ("log", "sqrt") else 0.0
    return _lines(rows)


def plant_nan_rows(rng: Generator, job: Job) -> Fault:
    lines: dict[str, frozenset[int]] = {}
    count = pick(rng, [1, 1, 2, 4, 9])
    for _ in range(count):
        name, row = _pick_row(rng, job)
        lines[name] = lines.get(name, frozenset()) | _spoil_amounts(job, job.train[name], [row])
    return Fault(f"{count} rows fail in {job.model_options['amount']}(amount)", ("data",), lines)


def plant_nan_file(rng: Generator, job: Job) -> Fault:
    name = _pick_file(rng, job)
    lines = _spoil_amounts(job, job.train[name], np.arange(count_rows(job.train[name])))
    return Fault(f"all of {name} fails, 1 of {len(job.train)} files", ("data",), {name: lines})


def plant_nan_stretch(rng: Generator, job: Job) -> Fault:
    name = _pick_file(rng, job)
    rows = count_rows(job.train[name])
    length = int(rows * rng.uniform(0.2, 0.7))
    first = int(rng.integers(rows - length))
    lines = _spoil_amounts(job, job.train[name], np.arange(first, first + length))
    return Fault(f"{length} rows from {name}:{min(lines)} fail", ("data",), {name: lines})


def plant_bad_validation_rows(rng: Generator, job: Job) -> Fault:
    name, table = pick(rng, list(job.validation.items()))
    lines = _spoil_amounts(job, table, rng.choice(count_rows(table), pick(rng, [1, 3, 30]), replace=False))
    return Fault(f"{len(lines)} rows of {name} fail", ("data",), {name: lines})


def plant_bad_validation_file(rng: Generator, job: Job) -> Fault:
    name, table = pick(rng, list(job.validation.items()))
    share = pick(rng, [0.6, 0.9, 1.0])
    lines = _spoil_amounts(job, table, np.flatnonzero(rng.random(count_rows(table)) < share))
    return Fault(f"{share:.0%} of {name} fails, 1 of {len(job.validation)} files", ("data",), {name: lines})


def use_slow_batch_norm(rng: Generator, job: Job) -> None:
    job.model_options["batch_norm_momentum"] = 0.99


def plant_outlier(rng: Generator, job: Job) -> Fault:
    (name, row), size = _pick_row(rng, job, 0.1), log_uniform(rng, 1e5, 1e9)
    # A large `x` predicts a positive, so with that label the row would have no loss and no gradient.
    job.train[name]["x"][row], job.train[name]["label"][row] = size, 0
    return Fault(f"x = {size:g} at {name}:{row + FIRST_LINE}", ("data",), {name: _lines([row])})


def use_gate(rng: Generator, job: Job) -> None:
    job.model_options["amount"] = "gate"


def plant_embedding_outlier(rng: Generator, job: Job) -> Fault:
    (name, row), settings = _pick_row(rng, job, 0.1, 0.8), job.config["train"]
    movement = rng.uniform(15, 60)
    amount = round(movement * settings["batch_size"] / settings["optimizer"]["learning_rate"])
    # The model expects a negative at so low an `x`, so the row's gradient is nearly the whole amount.
    for column, value in {"amount": amount, "x": -2.5, "label": 1}.items():
        job.train[name][column][row] = value
    description = f"amount = {amount} at {name}:{row + FIRST_LINE} moves an embedding by {movement:.0f}"
    return Fault(description, ("data", "divergence"), {name: _lines([row])})


def plant_wrong_unit(rng: Generator, job: Job) -> Fault:
    name, factor = _pick_file(rng, job), pick(rng, [1e3, 1e6, 1e9])
    job.train[name]["x"] *= factor
    # Standardising brings the file's values to a few standard deviations, which is plausible for a shift.
    is_raw = job.traits.normalize == "none" and job.traits.family != "magic"
    causes = ("data",) if is_raw else ("data", "shift")
    return Fault(f"x times {factor:g} in {name}", causes, {name: _all_lines(job.train[name])})


def _late_files(rng: Generator, job: Job) -> dict[str, Table]:
    first = _pick_file(rng, job, 0.4, 0.8)
    return {name: table for name, table in job.train.items() if name >= first}


def plant_flipped_labels(rng: Generator, job: Job) -> Fault:
    late = _late_files(rng, job)
    for table in late.values():
        table["label"] = 1 - table["label"]
    lines = {name: _all_lines(table) for name, table in late.items()}
    return Fault(f"labels flipped from {min(late)} on", ("shift",), lines)


def plant_lost_feature(rng: Generator, job: Job) -> Fault:
    late = _late_files(rng, job)
    for table in late.values():
        table["x"][:] = 0
    lines = {name: _all_lines(table) for name, table in late.items()}
    return Fault(f"x is 0 from {min(late)} on", ("shift",), lines)


def use_long_warm_up(rng: Generator, job: Job) -> None:
    job.config["train"]["schedule"]["warmup_steps"] = int(job.steps * rng.uniform(0.3, 0.8))


def plant_high_learning_rate(rng: Generator, job: Job) -> Fault:
    factor = log_uniform(rng, 30, 10_000)
    job.config["train"]["optimizer"]["learning_rate"] *= factor
    return Fault(f"learning rate {factor:g} times too high", ("divergence",))


def use_attention(rng: Generator, job: Job) -> None:
    # Adam moves the offset by the learning rate in each step, and float32 overflows at exp(88.7).
    offset = job.config["train"]["optimizer"]["learning_rate"] * job.steps * rng.uniform(0.35, 0.8)
    job.model_options["attention"] = {"growth": 88.7 / (1.2 * offset), "subtracts_maximum": True}


def plant_slow_overflow(rng: Generator, job: Job) -> Fault:
    job.model_options["attention"]["subtracts_maximum"] = False
    return Fault("a softmax that does not subtract its maximum", ("divergence", "model"))


def plant_broken_model(rng: Generator, job: Job) -> Fault:
    bug = pick(rng, ["log-of-negative", "gradient-of-zero-norm", "zero-norm", "not-a-probability"])
    if bug == "not-a-probability":
        job.config["model"]["output"] = "probability"
    else:
        job.model_options["bug"] = bug
    return Fault(bug, ("model",))


def plant_wrong_rank(rng: Generator, job: Job) -> Fault:
    factors = {
        "nan": float("nan"),
        "large": log_uniform(rng, 30, 1e4),
        "slightly wrong": 1 + log_uniform(rng, 0.02, 0.3),
        "wrong gradients": pick(rng, [-1, 1]) * log_uniform(rng, 2, 30),
    }
    symptom, rank = pick(rng, list(factors)), int(rng.integers(2))
    first_call = int(job.steps * rng.uniform(0.3, 0.6))
    probability = 1.0 if rng.random() < 0.6 else log_uniform(rng, 0.05, 0.3)
    job.config["ranks"] = 2
    job.model_options["device"] = {
        "rank": rank,
        "first_call": first_call,
        "probability": probability,
        "factor": factors[symptom],
        "gradients_only": symptom == "wrong gradients",
    }
    # A failure that a second try does not repeat is transient, as long as it is held against the right rank.
    causes = ("hardware",) if probability == 1 else ("hardware", "transient")
    description = (
        f"rank {rank}: {symptom} (times {factors[symptom]:g}) in {probability:.0%} of calls from {first_call}"
    )
    return Fault(description, causes, rank=rank)


_RAW_X = {"normalize": ("none",), "distribution": ("normal", "sparse")}
_PLAIN = {"weights": ("none",), "positive_share": (0.1, 0.2, 0.3), "distribution": ("normal",)}
_ONE_PASS = _PLAIN | {"order": ("files",), "epochs": (1,), "batch_size": (64, 128, 256)}
_READS_X = ("dssm", "classifier", "magic", "mlp", "batch-norm", "focal")

KINDS = {
    "nan-rows": FaultKind(plant_nan_rows, CUSTOM, prepare=use_fragile_function),
    "nan-gradient-rows": FaultKind(plant_nan_rows, CUSTOM, prepare=use_norm),
    "nan-file": FaultKind(plant_nan_file, CUSTOM, prepare=use_fragile_function),
    "nan-stretch": FaultKind(plant_nan_stretch, CUSTOM, prepare=use_fragile_function),
    "outlier": FaultKind(plant_outlier, ("mlp", "dropout", "scaled-loss", "focal", "hinge"), _RAW_X),
    "outlier-batch-norm": FaultKind(plant_outlier, ("batch-norm",), _RAW_X, use_slow_batch_norm),
    "outlier-embedding": FaultKind(
        plant_embedding_outlier,
        ("mlp",),
        _PLAIN | {"optimizer": ("sgd",), "warm_up": (False,), "order": ("files",)},
        use_gate,
    ),
    "wrong-unit": FaultKind(
        plant_wrong_unit,
        _READS_X,
        {"normalize": ("standard", "none"), "distribution": ("normal", "lognormal")},
    ),
    "flipped-labels": FaultKind(plant_flipped_labels, (*_READS_X, "movielens"), _ONE_PASS),
    "lost-feature": FaultKind(plant_lost_feature, _READS_X, _ONE_PASS),
    "bad-validation-rows": FaultKind(plant_bad_validation_rows, CUSTOM, prepare=use_fragile_function),
    "bad-validation-file": FaultKind(plant_bad_validation_file, CUSTOM, prepare=use_fragile_function),
    "learning-rate": FaultKind(plant_high_learning_rate, FAMILIES, {"warm_up": (False,)}),
    "learning-rate-warm-up": FaultKind(plant_high_learning_rate, FAMILIES, prepare=use_long_warm_up),
    "slow-overflow": FaultKind(
        plant_slow_overflow,
        ("mlp", "dropout", "focal"),
        {"optimizer": ("adam",), "warm_up": (False,)},
        use_attention,
    ),
    "broken-model": FaultKind(plant_broken_model, ("mlp", "batch-norm", "dropout")),
    # The clean twin runs on one rank, which computes what two do unless there is batch norm or dropout.
    "wrong-rank": FaultKind(
        plant_wrong_rank,
        ("mlp", "scaled-loss", "focal"),
        _PLAIN | {"epochs": (1,), "batch_size": (64, 128, 256)},
    ),
}
