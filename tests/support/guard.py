"""A guarded loop without TensorFlow or MPI: logistic regression in NumPy, with threads for ranks."""

from dataclasses import dataclass, field

import numpy as np

from evenkeel.monitor import Guard, Health, RunEnded
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.common.settings import MonitorSettings
from evenkeel.monitor.health.update_ratio import update_ratios
from evenkeel.monitor.journal.run_state import RunState
from evenkeel.monitor.recovery.policy import RunSize
from evenkeel.monitor.recovery.protocols import BadRow, Fingerprint
from evenkeel.monitor.recovery.spot_checks import fingerprint_of
from support.thread_ranks import on_ranks

ROWS, BATCH = 4096, 64


def toy_data():
    random = np.random.default_rng(0)
    inputs = random.normal(size=(ROWS, 4)).astype(np.float32)
    return inputs, (inputs @ [1, -1, 0.5, 0] + random.logistic(size=ROWS) > 0).astype(np.float32)


def keys_of(step, rank=0, ranks=1):
    return np.array_split(np.arange((step - 1) * BATCH, step * BATCH) % ROWS, ranks)[rank]


class Toy:
    def __init__(self, inputs, labels):
        self.inputs, self.labels = inputs, labels
        self.weights, self.unused = np.empty(4, np.float32), np.empty(2, np.float32)

    def measure(self, keys):
        inputs, labels = self.inputs[keys], self.labels[keys]
        with np.errstate(all="ignore"):
            logits = inputs @ self.weights
            gradient = inputs.T @ (np.exp(-np.logaddexp(0, -logits)) - labels)
            health = Health(
                loss=float(np.logaddexp(0, np.where(labels > 0, -logits, logits)).sum()),
                weight=len(keys),
                rows=len(keys),
                gradient_norm=float(np.linalg.norm(gradient)),
                nonfinite_predictions=int((~np.isfinite(logits)).sum()),
                prediction_spread=float(logits.std()) if len(keys) > 7 else np.inf,
                positives=float(labels.sum()),
            )
        return health, gradient

    def arrays(self):
        return {"weights": self.weights, "unused": self.unused}

    def notes(self):
        return {}

    def restore(self, arrays, notes):
        self.weights[:], self.unused[:] = arrays["weights"], arrays["unused"]

    def reset(self):
        self.weights[:], self.unused[:] = 0.1, 0

    def learning_rate(self, step):
        return 0.2

    def rows_in(self, steps):
        return BATCH * len(steps)

    def watch_update(self):
        before = self.weights.copy()
        return lambda: update_ratios([("weights", before, self.weights)])


@dataclass
class ToyAttempt:
    toy: Toy
    keys: np.ndarray
    original: Fingerprint | None = None

    @property
    def size(self):
        return len(self.keys)

    def measure(self, rows, filler):
        return self.toy.measure(self.keys[rows])[0]

    def rerun(self):
        return self.toy.measure(self.keys)[0]

    def numbers(self):
        return self.toy.inputs[self.keys]

    def fingerprint(self):
        return self.original

    def share(self):
        return self.keys

    def compute_share(self, keys):
        health, gradient = self.toy.measure(keys)
        return fingerprint_of(health.loss, [gradient])

    def describe_rows(self, rows, healthy, is_faulty):
        return [BadRow(key, "toy.csv", key + 2) for key in self.keys[rows].tolist()]

    def find_nonfinite_op(self, rows, filler):
        return None

    def replay_tensors(self):
        return {"batch": {"keys": self.keys}}


@dataclass
class ToyRun:
    state: RunState = field(default_factory=RunState)
    events: list = field(default_factory=list)
    weights: list = field(default_factory=list)
    ended: RunEnded | None = None

    @property
    def brief(self):
        return [(found.step, found.cause, found.action) for found in self.state.incidents]

    def publish(self, event):
        self.events.append(event)
        self.state.apply(event)


def once(at, act, rank=0):
    """A meddler that acts on one rank the first time the step comes. `fired` says that it did."""

    def meddle(toy, guard, own_rank, health):
        if (guard.step, own_rank) == (at, rank) and not meddle.fired:
            meddle.fired = True
            return act(toy, guard, health)
        return None

    meddle.fired = False
    return meddle


def run_toy(
    path,
    *,
    ranks=1,
    steps=100,
    data=None,
    meddle=None,
    every=10,
    probation=5,
    keep=3,
    status=None,
    make_toy=None,
    **recovery,
):
    """`meddle(toy, guard, rank, health)` runs after each measurement, and may return another health."""
    checkpoint = {"every_steps": every, "probation_steps": probation, "keep": keep}
    settings, run = MonitorSettings(checkpoint=checkpoint, recovery=recovery), ToyRun()

    def train(world):
        rows = data or toy_data()
        toy = make_toy(world.rank, *rows) if make_toy else Toy(*rows)
        # Only rank 0 sees the run folder.
        folder = RunFolder(path if world.rank == 0 else path / "not mounted" / "here")
        guard = Guard(
            folder,
            settings,
            train_state=toy,
            size=RunSize(ROWS, steps),
            comm=world,
            publish=run.publish,
            status=status,
        )
        try:
            guard.start()
            while guard.step <= steps or not guard.finish():
                step_once(toy, guard, world, meddle)
        except RunEnded as ended:
            run.ended = ended
        finally:
            guard.close()
        return toy.weights

    path.mkdir(exist_ok=True)
    run.weights = on_ranks(ranks, train)
    return run


def step_once(toy, guard, world, meddle=None):
    keys = np.setdiff1d(keys_of(guard.step, world.rank, world.world_size), guard.quarantined(guard.step))
    keys = keys[:0] if guard.skips(guard.step) else keys
    health, gradient = toy.measure(keys)
    attempt = ToyAttempt(toy, keys, fingerprint_of(health.loss, [gradient]))
    health = (meddle and meddle(toy, guard, world.rank, health)) or health
    slots = np.zeros((world.world_size, guard.slot_width), np.float32)
    slots[world.rank] = guard.slot(health)
    world.all_reduce(slots)
    world.all_reduce(gradient)
    if guard.clears(slots, attempt):
        toy.weights -= guard.learning_rate * gradient / BATCH
        guard.applied()
        guard.end_step()
