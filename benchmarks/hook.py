"""What ModelGuard costs a GradientTape loop on two ranks.

    python -m benchmarks.hook

The loop is that of docs/examples/loop_guarded.py. Guarded and bare stretches take turns in the same processes.
"""

import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

from evenkeel.monitor.distributed.mpi import launched_ranks

# Rows a rank, and the widths of the layers.
LOOPS = [(128, [64]), (1024, [256, 128, 64]), (1024, [1024, 512, 256])]
ROUNDS, SECONDS_A_STRETCH = 30, 0.15


def measure(rows: int, widths: list[int], run_dir: str) -> None:
    import keras
    import numpy as np
    import tensorflow as tf
    from mpi4py.MPI import COMM_WORLD as world

    from evenkeel.monitor import ModelGuard

    random = np.random.default_rng(world.rank)
    inputs = random.normal(size=(64, rows, 128)).astype("float32")
    batches = [
        (tf.constant(x), tf.cast(x[:, :1] > random.logistic(size=(rows, 1)), "float32")) for x in inputs
    ]
    layers = [keras.layers.Dense(width, "relu") for width in widths]
    model = keras.Sequential([keras.Input((128,)), *layers, keras.layers.Dense(1, "sigmoid")])
    optimizer, auc = keras.optimizers.Adam(1e-4), keras.metrics.AUC()

    @tf.function
    def forward_backward(x, y):
        with tf.GradientTape() as tape:
            predictions = model(x, training=True)
            loss = tf.reduce_mean(keras.losses.binary_crossentropy(y, predictions))
        return loss, predictions, tape.gradient(loss, model.trainable_variables)

    @tf.function
    def apply(gradients, y, predictions):
        optimizer.apply(gradients, model.trainable_variables)
        auc.update_state(y, predictions)

    def seconds_a_step(run, steps: int) -> float:
        world.Barrier()
        started = time.perf_counter()
        for step in range(steps):
            x, y = batches[step % len(batches)]
            _, predictions, gradients, *_ = run(x, y)
            apply([world.allreduce(gradient.numpy()) / world.size for gradient in gradients], y, predictions)
        return (time.perf_counter() - started) / steps

    with ModelGuard(model, optimizer, run_dir=run_dir) as guard:
        runs = forward_backward, lambda x, y: guard.step(forward_backward, x, y)
        for run in runs:
            seconds_a_step(run, 5)
        steps = world.bcast(max(3, round(SECONDS_A_STRETCH / seconds_a_step(forward_backward, 5))))
        pairs = [[seconds_a_step(run, steps) for run in runs] for _ in range(ROUNDS)]
    low, cost, high = statistics.quantiles([guarded / bare - 1 for bare, guarded in pairs], n=4)
    bare = 1000 * statistics.median(bare for bare, _ in pairs)
    if world.rank == 0:
        layout = "-".join(map(str, widths))
        print(
            f"| {rows:,} rows, {layout} | {bare:.1f} ms | {cost:+.1%} ({low:+.1%} to {high:+.1%}) |",
            flush=True,
        )


def main() -> None:
    if launched_ranks() > 1:
        for number, (rows, widths) in enumerate(LOOPS):
            measure(rows, widths, f"{sys.argv[1]}/{number}")
        return
    print("| Loop | Bare step | Cost of the guard: median (quartiles) |\n|---|---|---|", flush=True)
    threads = {
        "TF_NUM_INTRAOP_THREADS": str(max(1, len(os.sched_getaffinity(0)) // 2)),
        "TF_NUM_INTEROP_THREADS": "1",
    }
    mpirun = [
        Path(sysconfig.get_path("scripts")) / "mpirun",
        "--allow-run-as-root",
        "--oversubscribe",
        "-n",
        "2",
    ]
    with tempfile.TemporaryDirectory() as folder:
        command = [*mpirun, sys.executable, "-m", "benchmarks.hook", folder]
        done = subprocess.run(command, env=os.environ | threads, stderr=subprocess.PIPE, text=True)
    sys.exit(done.stderr if done.returncode else 0)


if __name__ == "__main__":
    main()
