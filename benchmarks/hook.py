"""What ModelGuard costs a script, and how `guard.fit` compares with Horovod's `fit` on a large embedding.

    python -m benchmarks.hook [cost] [embedding] [--scale 0.1]

`cost` trains three equal models in the same processes: one guarded, one bare, and a bare control. They take turns
of a few steps in random order, so that the machine's drift falls on all alike. The figure is a ratio of total
times, which counts the guard's occasional work too. The control shows what the method makes of no difference.

`embedding` gives each program its own launches, since Horovod's background thread would slow the others.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from evenkeel.monitor.distributed.engines import horovod_problem
from evenkeel.monitor.journal.heartbeats import launched_rank
from evenkeel.monitor.journal.pipe import parse_replies, send_reply

ROWS, INPUTS, WIDTHS = 1024, 128, (256, 128, 64)
ROUNDS, WARM_UP_ROUNDS, STEPS_A_TURN = 300, 8, 4
ARMS = ("guarded", "bare", "control")

TABLE_ROWS, DIMENSION, IDS_A_ROW = 1_000_000, 32, 8
EMBEDDING_STEPS, WARM_UP_STEPS, LAUNCHES = 400, 30, 2
# Horovod waits up to a cycle for each collective, and a short cycle takes CPU time from the step.
CYCLE_MILLISECONDS = ("0.2", "1")


class Turns:
    """Lets one arm's thread run at a time, and times each turn. All ranks follow the same order."""

    def __init__(self, rounds: int) -> None:
        random = np.random.default_rng(0)
        self._order = iter([arm for _ in range(rounds) for arm in random.permutation(ARMS)])
        self._permits = {arm: threading.Semaphore(0) for arm in ARMS}
        self._steps, self._started_at = 0, 0.0
        self.seconds: dict[str, list[float]] = {arm: [] for arm in ARMS}

    def run(self, train: Callable[[str, Callable[[], None]], None]) -> None:
        """Call `train(arm, after_step)` for each arm. The guarded one gets the main thread, as in a script."""

        def take_part(arm: str) -> None:
            self._wait(arm)
            train(arm, partial(self._after_step, arm))

        for arm in ARMS[1:]:
            threading.Thread(target=take_part, args=(arm,), daemon=True).start()
        self._permits[next(self._order)].release()
        take_part("guarded")

    def _after_step(self, arm: str) -> None:
        self._steps += 1
        if self._steps % STEPS_A_TURN == 0:
            self.seconds[arm].append(time.perf_counter() - self._started_at)
            # After the last turn the guard closes, untimed.
            self._permits[next(self._order, "guarded")].release()
            self._wait(arm)

    def _wait(self, arm: str) -> None:
        self._permits[arm].acquire()
        self._started_at = time.perf_counter()


def measure_cost(kind: str, scale: float, run_dir: str) -> dict[str, list[float]]:
    import keras
    import tensorflow as tf
    from mpi4py.MPI import COMM_WORLD as world

    from evenkeel.monitor import ModelGuard

    random = np.random.default_rng(world.rank)
    # Without an exchange and in one graph, a step needs twice the rows to take as long.
    rows = 2 * ROWS if kind == "fit" else ROWS
    inputs = random.normal(size=(64, rows, INPUTS)).astype("float32")
    labels = (inputs[..., :1] > random.logistic(size=(64, rows, 1))).astype("float32")
    rounds = WARM_UP_ROUNDS + round(scale * ROUNDS)
    steps = rounds * STEPS_A_TURN
    batches = tf.data.Dataset.from_tensor_slices((inputs, labels)).cache().repeat().take(steps)

    def build_model():
        layers = [keras.layers.Dense(width, "relu") for width in WIDTHS]
        model = keras.Sequential([keras.Input((INPUTS,)), *layers, keras.layers.Dense(1, "sigmoid")])
        model.compile(keras.optimizers.Adam(1e-4), "binary_crossentropy", metrics=["AUC"], jit_compile=False)
        return model

    def fit(arm, after_step):
        model = build_model()

        class AfterStep(keras.callbacks.Callback):
            def on_train_batch_end(self, batch, logs=None):
                after_step()

        if arm != "guarded":
            model.fit(batches, callbacks=[AfterStep()], verbose=0, shuffle=False)
            return
        with ModelGuard(model, run_dir=run_dir) as guard:
            guard.fit(batches, callbacks=[AfterStep()], verbose=0, shuffle=False)

    def loop(arm, after_step):
        model, auc = build_model(), keras.metrics.AUC()

        @tf.function
        def forward_backward(x, y):
            with tf.GradientTape() as tape:
                predictions = model(x, training=True)
                loss = tf.reduce_mean(keras.losses.binary_crossentropy(y, predictions))
            return loss, predictions, tape.gradient(loss, model.trainable_variables)

        @tf.function
        def apply(gradients, y, predictions):
            model.optimizer.apply(gradients, model.trainable_variables)
            auc.update_state(y, predictions)

        def train(run):
            for x, y in batches:
                _, predictions, gradients, *_ = run(x, y)
                apply([world.allreduce(own.numpy()) / world.size for own in gradients], y, predictions)
                after_step()

        if arm != "guarded":
            train(forward_backward)
            return
        with ModelGuard(model, run_dir=run_dir) as guard:
            train(partial(guard.step, forward_backward))

    turns = Turns(rounds)
    turns.run({"loop": loop, "fit": fit}[kind])
    return {arm: seconds[WARM_UP_ROUNDS:] for arm, seconds in turns.seconds.items()}


def measure_embedding(program: str, scale: float, run_dir: str) -> float:
    """Return the seconds of a step. The program is `horovod`, `guard`, or `guard+horovod`."""
    import tensorflow as tf

    from evenkeel.monitor import ModelGuard

    keras, steps = tf.keras, WARM_UP_STEPS + round(scale * EMBEDDING_STEPS)
    keras.utils.set_random_seed(0)
    random = np.random.default_rng(launched_rank())
    ids = (TABLE_ROWS * random.random((steps, ROWS, IDS_A_ROW)) ** 3).astype("int32")
    labels = (ids[..., :1] / TABLE_ROWS > random.random((steps, ROWS, 1))).astype("float32")
    layers = [keras.layers.Embedding(TABLE_ROWS, DIMENSION, input_length=IDS_A_ROW), keras.layers.Flatten()]
    model = keras.Sequential([*layers, keras.layers.Dense(64, "relu"), keras.layers.Dense(1, "sigmoid")])
    # This is the Adagrad with a fused sparse update.
    optimizer, callbacks, times = keras.optimizers.legacy.Adagrad(0.05), [], []
    if "horovod" in program:
        import horovod.tensorflow.keras as hvd

        hvd.init()
        # Sparse gradients stay sparse, and the dense ones travel as one group.
        optimizer = hvd.DistributedOptimizer(optimizer, groups=1)
        callbacks.append(hvd.callbacks.BroadcastGlobalVariablesCallback(0))
    callbacks.append(
        keras.callbacks.LambdaCallback(on_batch_end=lambda batch, logs: times.append(time.perf_counter()))
    )
    model.compile(optimizer, "binary_crossentropy")
    batches = tf.data.Dataset.from_tensor_slices((ids, labels))
    if "guard" in program:
        with ModelGuard(model, run_dir=run_dir) as guard:
            guard.fit(batches, callbacks=callbacks, verbose=0)
    else:
        model.fit(batches, callbacks=callbacks, verbose=0)
    assert len(times) == steps == model.optimizer.iterations, "the guard repeated or skipped steps"
    return (times[-1] - times[WARM_UP_STEPS - 1]) / (steps - WARM_UP_STEPS)


def launch(ranks: int, part: str, variant: str, scale: float, **variables: str):
    """Run one measurement on ranks of one core each, and return rank 0's result."""
    mpirun = [Path(sysconfig.get_path("scripts")) / "mpirun", "--allow-run-as-root", "--oversubscribe"]
    mpirun += ["--bind-to", "none", "--mca", "mpi_yield_when_idle", "1", "-n", str(ranks)]
    variables |= dict.fromkeys(("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS", "OMP_NUM_THREADS"), "1")
    with tempfile.TemporaryDirectory() as folder:
        order = json.dumps([part, variant, scale, f"{folder}/run"])
        command = [*mpirun, sys.executable, "-m", "benchmarks.hook", "--rank", order]
        done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return parse_replies(done.stdout)[0]


def format_excess(seconds: list[float], bare: list[float]) -> str:
    """Format how much longer `seconds` are in all, with a 95% interval from resampling the rounds."""
    pairs = np.array([seconds, bare])
    resampled = pairs[:, np.random.default_rng(0).integers(len(bare), size=(2000, len(bare)))].sum(axis=2)
    low, high = np.quantile(resampled[0] / resampled[1] - 1, [0.025, 0.975])
    return f"{sum(seconds) / sum(bare) - 1:+.1%} ({low:+.1%} to {high:+.1%})"


def report_cost(scale: float) -> None:
    print(
        "| Script | Bare step | Cost of the guard (95% interval) | Control |\n|---|---|---|---|", flush=True
    )
    # Keras 3 has no unguarded fit on two ranks.
    for kind, ranks, title in (("loop", 2, "A loop, two ranks"), ("fit", 1, "`fit`, one rank")):
        guarded, bare, control = map(launch(ranks, "cost", kind, scale).get, ARMS)
        step = 1000 * statistics.fmean(bare) / STEPS_A_TURN
        costs = f"{format_excess(guarded, bare)} | {format_excess(control, bare)}"
        print(f"| {title} | {step:.1f} ms | {costs} |", flush=True)


def report_embedding(scale: float) -> None:
    if problem := horovod_problem():
        sys.exit(f"{problem}. `evenkeel install-horovod` builds it.")

    def time_step(program: str, cycle: str) -> float:
        variables = {"TF_USE_LEGACY_KERAS": "1", "HOROVOD_CYCLE_TIME": cycle, "HOROVOD_CACHE_CAPACITY": "0"}
        return 1000 * launch(2, "embedding", program, scale, **variables)

    cycle = min(CYCLE_MILLISECONDS, key=partial(time_step, "horovod"))
    titles = {
        "horovod": f"Horovod's `fit`, with a cycle of {cycle} ms",
        "guard": "`guard.fit`",
        "guard+horovod": "`guard.fit`, with Horovod left in the script",
    }
    rounds = [{program: time_step(program, cycle) for program in titles} for _ in range(LAUNCHES)]
    print("| Program | Step, in each launch | Against Horovod |\n|---|---|---|")
    for program, title in titles.items():
        ratio = sum(one[program] for one in rounds) / sum(one["horovod"] for one in rounds)
        print(f"| {title} | {', '.join(f'{one[program]:.1f}' for one in rounds)} ms | {ratio:.2f} |")


def main() -> None:
    parts = {"cost": report_cost, "embedding": report_embedding}
    parser = argparse.ArgumentParser("python -m benchmarks.hook", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help="cost or embedding; else both")
    parser.add_argument("--scale", type=float, default=1, help="of the number of steps; 0.1 for a trial (1)")
    parser.add_argument("--rank", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.rank:
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, [cores[launched_rank() % len(cores)]])
        part, *settings = arguments.rank
        result = {"cost": measure_cost, "embedding": measure_embedding}[part](*settings)
        if launched_rank() == 0:
            send_reply(result)
        return
    for part in arguments.parts or parts:
        parts[part](arguments.scale)
        print()


if __name__ == "__main__":
    main()
