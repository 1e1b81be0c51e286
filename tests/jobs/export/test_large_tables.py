"""The export's look-up of ids, and the memory that the commands need for a large table."""

import json
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf

from evenkeel.jobs.data.farmhash import fingerprint64
from evenkeel.jobs.data.preprocessing.vocabulary import Vocabulary
from evenkeel.jobs.export.vocabulary import ExportedVocabulary
from support.common import EVENKEEL, evenkeel, small_job
from support.inference import export_inputs, read_rows


def test_an_export_finds_each_id_and_no_other_that_shares_its_hash(tmp_path):
    names = pa.array(np.arange(400_000)).cast(pa.string())
    halves = fingerprint64(names) >> np.uint64(32)
    order = np.argsort(halves)
    firsts = np.flatnonzero(np.diff(halves[order]) == 0)
    (a, c), (b, d) = (names.take(order[firsts[:2] + n]).to_pylist() for n in (0, 1))
    known = [b, None, "Z\xfcrich", a, "x" * 70, c, "a\0b"]
    for ids in (known, [None], []):
        vocabulary = ExportedVocabulary(Vocabulary.of(pa.array(ids, pa.string())), tmp_path)
        look_up = tf.function(
            vocabulary.look_up, input_signature=[tf.TensorSpec([None], tf.string)], autograph=False
        )
        for sought in ([*filter(None, known), d, "", "a"], [d], ["a"], []):
            found = look_up(tf.constant(sought, tf.string)).numpy().tolist()
            assert found == [2 + ids.index(name) if name in ids else 1 for name in sought]


def peak_private_bytes(*arguments):
    """Run a command, and return the most anonymous memory that it held. The kernel may drop mapped pages."""
    peak = 0
    with subprocess.Popen([EVENKEEL, *map(str, arguments)]) as process:
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text().partition("RssAnon:")[2].split()
            peak = max(peak, 1024 * int(status[0]) if status else 0)
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.02)
    assert process.returncode == 0
    return peak


@pytest.mark.long
def test_no_command_holds_a_table_that_is_past_the_limit_of_protobuf(tmp_path):
    rows, dim = 8_500_000, 64
    users = {"user": {"kind": "id", "hash_buckets": rows, "dim": dim}}
    model = {"kind": "dssm", "user": users, "item": {"item": "id"}, "layers": [8]}
    job, run, log = small_job(tmp_path, model=model), tmp_path / "run", tmp_path / "clicks.csv"
    evenkeel(
        "run", job, "--run-dir", run, "-n", 1, "--set", "train.optimizer=sgd", "--set", "train.max_steps=5"
    )
    for arguments in (
        ("predict", run, log, "-o", tmp_path / "scores.csv"),
        ("evaluate", run, log),
        ("recommend", run, "--user", "u1"),
        ("export", run, "-o", tmp_path / "export"),
    ):
        assert 0 < peak_private_bytes(*arguments) < 4 * rows * dim / 3, arguments[0]
    assert next(tmp_path.glob("export/variables/*.data-*")).stat().st_size > 4 * rows * dim > 2**31
    inputs = export_inputs(json.loads((tmp_path / "export/evenkeel.json").read_text()), read_rows(log))
    call = {"call": {"folder": str(tmp_path / "export"), "signature": "serving_default", "inputs": inputs}}
    program = [sys.executable, "-I", Path(__file__).with_name("load_exports.py")]
    done = subprocess.run(program, input=json.dumps(call), stdout=subprocess.PIPE, text=True, check=True)
    expected = [float(row["probability"]) for row in read_rows(tmp_path / "scores.csv")]
    np.testing.assert_allclose(json.loads(done.stdout)["call"]["probability"], expected, atol=1e-5)
    shutil.rmtree(tmp_path)
