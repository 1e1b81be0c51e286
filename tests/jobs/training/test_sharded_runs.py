"""Whole runs on real ranks, each with replicated and with sharded tables. They must find and learn the same."""

import numpy as np
import pytest
import yaml

from evenkeel.jobs.data.artifacts.features import StoredFeatures
from evenkeel.jobs.debug.replay import Replay
from evenkeel.jobs.examples.clicks import ClickLog, write_csv
from evenkeel.monitor.checkpoints.stored import StoredCheckpoint
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.recovery.incident_store import read_incident
from support.common import SMALL_JOB, SMALL_LOG, brief, custom_job, events_of, small_job
from support.engines import needs_horovod
from support.many_runs import train_on_ranks

pytestmark = pytest.mark.long

PLACEMENTS = ("replicated", "sharded")
ROLLBACK = "recovery.mode=rollback"
LOG_OF_PRICE = """import keras, tensorflow as tf
class Model(keras.Model):
    def __init__(self):
        super().__init__(name="net")
        self.head = keras.layers.Dense(1)
    def call(self, inputs, training=False):
        return self.head(tf.concat([tf.math.log(inputs["price"])[:, None], inputs["item"]], 1))
def build(features):
    return Model()
"""


def bad_rows(folder):
    """One bad row, a stretch of them, and one in the validation set. The last step has no row for rank 1."""
    columns = {name: values[:5121] for name, values in SMALL_LOG.columns().items()}
    held_out = {name: values[:1025].copy() for name, values in columns.items()}
    columns["price"][700] = columns["price"][3000:3400] = held_out["price"][1000] = -1
    features = {"item": {"kind": "id", "dim": 4}, "price": {"kind": "number", "normalize": "none"}}
    data = SMALL_JOB["data"] | {"order": "files", "validation": "held_out.csv"}
    job = custom_job(folder, LOG_OF_PRICE, features, columns, data=data)
    write_csv(held_out, folder / "held_out.csv")
    return job


def text_job(folder, model, **data):
    numbers = np.random.default_rng(0).integers(10**4, size=600).tolist()
    folder.mkdir()
    (folder / "text.csv").write_text(
        "a,b,odd\n" + "".join(f"x{n},{str(n)[::-1]}x,{n % 2}\n" for n in numbers)
    )
    job = {
        "data": {"train": "text.csv", "validation": 0.2, **data},
        "model": {"embedding_dim": 3, **model},
        "train": {"max_steps": 8, "batch_size": 16},
    }
    (folder / "job.yaml").write_text(yaml.safe_dump(job))
    return folder / "job.yaml"


def both_ways(base, ranks, cases, engine="mpi"):
    """Run each case, a job file with overrides and injections, with each placement."""
    runs = [
        (job, base / f"{name}-{tables}", [f"train.tables={tables}", *overrides], inject)
        for name, (job, overrides, inject) in cases.items()
        for tables in PLACEMENTS
    ]
    summaries = iter(train_on_ranks(ranks, runs, engine))
    return {"base": base} | {name: [next(summaries) for _ in PLACEMENTS] for name in cases}


@pytest.fixture(scope="module")
def on_two(tmp_path_factory):
    base = tmp_path_factory.mktemp("two")
    plain = small_job(base / "plain")
    softmax = ["model.loss=softmax", "model.negatives={batch: true, sampled: 8}", "train.max_steps=20"]
    characters = {"a": {"kind": "text", "tokens": "characters"}}
    cases = {
        "plain": (plain, [], []),
        "bad_rows": (bad_rows(base / "bad"), [], []),
        "wrong_rank": (plain, [], ["wrong-rank@25:1"]),
        "retrieval": (plain, softmax, ["nan-gradient@7:0"]),
        "classifier": (
            text_job(base / "c", {"kind": "classifier", "features": characters}, label="odd"),
            [],
            [],
        ),
        "seq2seq": (
            text_job(base / "s", {"kind": "seq2seq", "input": "a", "target": "b", "units": 4}),
            [],
            [],
        ),
        "language_model": (
            text_job(
                base / "l",
                {"kind": "language_model", "window": 6, "layers": [4]},
                train={"files": "text.csv", "format": "text"},
            ),
            [],
            [],
        ),
    }
    return both_ways(base, 2, cases)


@pytest.fixture(scope="module")
def on_three(tmp_path_factory):
    base = tmp_path_factory.mktemp("three")
    plain = small_job(base / "plain")
    later = ClickLog(rows=6000, users=150, items=70).columns()
    # Eleven of the parent's users are gone, and new ones take their rows.
    later["user"] = ["u0" if user.startswith("u1") else user for user in later["user"]]
    grown = small_job(base / "grown", later)
    (base / "plain" / "vectors.txt").write_text(
        "".join(f"i{n} {f'{n / 99} ' * 8}\n" for n in range(0, 40, 3))
    )
    cases = {
        "plain": (plain, [], []),
        "nan": (plain, [ROLLBACK], ["nan-prediction@28:2"]),
        "surge": (plain, [], ["lr-surge@33"]),
        "clipped": (plain, ["train.optimizer.clip_norm=0.01", "train.max_steps=10"], []),
        "rowwise": (
            plain,
            ["train.embedding_optimizer=rowwise_adagrad", "checkpoint.incremental=true"],
            ["lr-surge@33"],
        ),
        "pretrained": (plain, [f"model.item.item={{kind: id, pretrained: {base}/plain/vectors.txt}}"], []),
        "warm_start": (
            grown,
            [f"train.init_from={base}/plain-sharded", "model.user.user={kind: id, evict_after_runs: 1}"],
            [],
        ),
        "nan_embedding": (plain, [], ["nan-embedding@28:2"]),
        "embedding_drift": (plain, [], ["embedding-drift@28:1"]),
    }
    return both_ways(base, 3, cases)


def findings(summary):
    keys = ("step", "rank", "cause", "action", "restored_step", "rows", "learning_rate", "evidence")
    return [[incident[key] for key in keys] for incident in summary["incidents"]]


def assert_alike(replicated, sharded, causes):
    assert [cause for _, cause, _ in brief(sharded)] == causes
    assert findings(sharded) == findings(replicated)
    for key in ("state", "step", "weights_sha256", "metrics", "parent"):
        assert sharded[key] == replicated[key]
    assert len(sharded["weights_sha256"]) == 64


@pytest.mark.parametrize(
    ("name", "causes"),
    [
        ("plain", []),
        ("bad_rows", ["data"] * 4),
        ("wrong_rank", ["hardware"]),
        ("retrieval", ["transient"]),
        ("classifier", []),
        ("seq2seq", []),
        ("language_model", []),
    ],
)
def test_two_ranks_find_and_learn_the_same(on_two, name, causes):
    assert_alike(*on_two[name], causes)


@pytest.mark.parametrize(
    ("name", "causes"),
    [
        ("plain", []),
        ("nan", ["transient"]),
        ("surge", ["divergence"]),
        ("rowwise", ["divergence"]),
        ("pretrained", []),
        ("warm_start", []),
    ],
)
def test_three_ranks_find_and_learn_the_same(on_three, name, causes):
    assert_alike(*on_three[name], causes)
    is_as_plain = on_three[name][1]["weights_sha256"] == on_three["plain"][0]["weights_sha256"]
    assert is_as_plain == (name in ("plain", "nan")) or "divergence" in causes


def test_each_rank_holds_a_share_and_reports_its_traffic(on_three):
    whole, shares = (
        events_of(on_three["base"] / f"plain-{own}", "training")[0].table_bytes for own in PLACEMENTS
    )
    assert whole == [sum(shares)] * 3 and max(shares) < 0.4 * sum(shares)
    text = (on_three["base"] / "plain-sharded" / "metrics.prom").read_text()
    totals = [
        float(line.split()[-1]) for line in text.splitlines() if line.startswith("evenkeel_rank_exchanged")
    ]
    assert len(totals) == 3 and min(totals) > 60 * 1000


def test_the_warm_start_has_grown_its_vocabulary_and_reused_rows(on_three):
    features = StoredFeatures(on_three["base"] / "warm_start-sharded" / "features")
    assert len(features.fresh_rows("user")) == 11 and len(features.vocabulary("user")) > 60


def test_update_ratios_do_not_depend_on_the_placement(on_three):
    replicated, sharded = (events_of(on_three["base"] / f"plain-{own}", "steps")[0] for own in PLACEMENTS)
    assert sharded.update_ratios == replicated.update_ratios and sharded.update_ratios["table/user"] > 0


def test_clipping_gives_the_same_weights_up_to_rounding(on_three):
    def weights(name):
        stored = StoredCheckpoint(on_three["base"] / name / "checkpoints" / "step-00000010")
        return stored.table("item").read(np.arange(42))

    replicated, sharded = (weights(f"clipped-{own}") for own in PLACEMENTS)
    np.testing.assert_allclose(sharded, replicated, rtol=1e-3, atol=1e-7)
    # Adam's mean gradient shows that the clipping had an effect.
    assert 0 < np.linalg.norm(sharded[:, 8:16]) < 0.01


@pytest.mark.parametrize(("name", "rank"), [("nan_embedding", 2), ("embedding_drift", 1)])
def test_a_bad_value_in_a_shard_is_named_with_its_rank_and_id_and_rolled_back(on_three, name, rank):
    summary = on_three[name][1]
    (incident,) = summary["incidents"]
    assert (incident["cause"], incident["action"], incident["rank"]) == ("corruption", "rollback", rank)
    features = StoredFeatures(on_three["base"] / f"{name}-sharded" / "features")
    row = max(row for row in range(features.layout.features["user"].vocabulary_size) if row % 3 == rank)
    assert f"row {row} " in incident["message"] and repr(features.id_of("user", row)) in incident["message"]
    assert summary["weights_sha256"] == on_three["plain"][0]["weights_sha256"]


def test_an_incident_of_a_sharded_run_replays_in_one_process(on_two):
    folder = RunFolder(on_two["base"] / "bad_rows-sharded")
    replayed = Replay(folder, read_incident(folder.incident(1))).run()
    assert replayed.origin.startswith("the output of Log")


@needs_horovod
def test_horovod_shards_with_the_same_result(on_two, tmp_path):
    base = on_two["base"]
    runs = [
        (
            base / "plain" / "job.yaml",
            tmp_path / "nan",
            ["train.tables=sharded", ROLLBACK],
            ["nan-prediction@28:1"],
        ),
        (base / "bad" / "job.yaml", tmp_path / "bad", ["train.tables=sharded"], []),
    ]
    rolled_back, quarantined = train_on_ranks(2, runs, "horovod")
    assert brief(rolled_back) == [(28, "transient", "rollback")]
    assert rolled_back["weights_sha256"] == on_two["plain"][0]["weights_sha256"]
    assert_alike(on_two["bad_rows"][0], quarantined, ["data"] * 4)
