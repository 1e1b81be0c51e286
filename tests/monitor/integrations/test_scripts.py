"""Users' scripts on two real ranks."""

import importlib.util
import re
import subprocess
import sys

import pytest

from support.common import MPIRUN, ROOT, brief, evenkeel, summary_of

EXAMPLES = ROOT / "docs" / "examples"

TINY_SCRIPT = """
import contextlib, keras, numpy as np, tensorflow as tf
from evenkeel.monitor import ModelGuard
{connect}
model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
optimizer = keras.optimizers.SGD()
def forward_backward(x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((outputs := model(x)) ** 2)
    return loss, outputs, tape.gradient(loss, model.trainable_variables)
with {guard} as guard:
    for number in range({steps}):
        x = np.random.default_rng([rank, number]).normal(size=(16, 2)).astype("float32")
        x[5] *= np.nan if (number, rank) == (6, 1) else 1
        if step := guard.step(forward_backward, x) if guard else True:
            gradients = step.gradients if guard else model.weights
            optimizer.apply([mean(gradient) for gradient in gradients], model.trainable_variables)
"""
MPI4PY = "from mpi4py.MPI import COMM_WORLD as w; rank = w.rank; mean = lambda g: w.allreduce(g.numpy()) / 2"
HOROVOD = "import horovod.tensorflow as hvd; hvd.init(); rank = hvd.rank(); mean = hvd.allreduce"


def on_two_ranks(script, cwd):
    return subprocess.run(
        [*MPIRUN, "-n", "2", sys.executable, script], cwd=cwd, capture_output=True, text=True, timeout=200
    )


def tiny(folder, connect=MPI4PY, guard="ModelGuard(model, optimizer)", steps="10"):
    (folder / "tiny.py").write_text(TINY_SCRIPT.format(connect=connect, guard=guard, steps=steps))
    return on_two_ranks("tiny.py", folder)


def results(done):
    assert done.returncode == 0, done.stderr
    found = re.findall(r"sum of weights (\S+), AUC (\S+)", done.stdout)
    assert len(found) == 2
    return zip(*found, strict=True)


@pytest.mark.parametrize("kind", ["loop", "fit"])
def test_the_twin_ends_in_nan_and_the_guarded_example_rolls_back_and_finishes(tmp_path, kind):
    twin, guarded = EXAMPLES / f"{kind}_unguarded.py", EXAMPLES / f"{kind}_guarded.py"
    assert len(guarded.read_text().splitlines()) <= len(twin.read_text().splitlines()) + 10
    assert next(results(on_two_ranks(twin, tmp_path))) == ("nan", "nan")

    sums, aucs = results(on_two_ranks(guarded, tmp_path))
    assert sums[0] == sums[1] != "nan"
    assert min(map(float, aucs)) > 0.75
    summary = summary_of(tmp_path / "runs" / f"{kind}_guarded")
    assert (summary["state"], brief(summary)) == ("finished", [(126, "data", "rollback")])
    (incident,) = summary["incidents"]
    assert (incident["rank"], incident["restored_step"], incident["rows"][0]["line"]) == (1, 100, 0)


@pytest.mark.skipif(not importlib.util.find_spec("horovod"), reason="needs `evenkeel install-horovod`")
def test_on_the_users_horovod_and_ranks_with_unequal_batches_are_told_so(tmp_path):
    done = tiny(tmp_path, HOROVOD, steps="10 + rank")
    assert done.returncode != 0
    assert "rank 0 left the guard after step 10, and rank 1 goes on" in done.stderr
    (incident,) = summary_of(tmp_path / "runs" / "tiny")["incidents"]
    assert (incident["step"], incident["rank"], incident["rows"][0]["line"]) == (7, 1, 5)


@pytest.mark.long
def test_a_guard_on_one_rank_alone_says_so_and_does_not_hang(tmp_path):
    guard = "contextlib.nullcontext() if rank else ModelGuard(model, optimizer, recovery={'hang_seconds': 1})"
    done = tiny(tmp_path, guard=guard)
    assert done.returncode == 4
    assert "Make the guard on every rank" in done.stderr


def test_evenkeel_run_supervises_a_script_through_a_crash_and_lets_it_go_on_afterwards(tmp_path):
    source = TINY_SCRIPT.format(connect=MPI4PY, guard="ModelGuard(model, optimizer)", steps=12)
    source += """
        if (number, rank) == (9, 0) and not os.path.exists("crashed"):
            os.mkdir("crashed")
            os.kill(os.getpid(), 9)
print("after training", flush=True)
"""
    (tmp_path / "tiny.py").write_text("import os" + source)
    evenkeel("run", "-n", 2, "--set", "checkpoint.every_steps=4", "--", "python", "tiny.py", cwd=tmp_path)
    run = tmp_path / "runs" / "tiny"
    assert [found[1:] for found in brief(summary_of(run))][:2] == [
        ("data", "quarantine"),
        ("crash", "restart"),
    ]
    assert "after training" in (run / "logs" / "rank-1.log").read_text()
    assert "tiny: finished" in evenkeel("status", run).stdout
    assert "index 5 of the batch of rank 1" in evenkeel("incidents", run).stdout
    evenkeel("report", run, "-o", tmp_path / "report.html")
    assert "index 5 of the batch of rank 1" in (tmp_path / "report.html").read_text()
