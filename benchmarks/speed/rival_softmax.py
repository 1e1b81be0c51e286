"""The rivals that train with the in-batch softmax, the logQ correction, and accidental hits masked."""

from typing import Any

import numpy as np
import tensorflow as tf

from benchmarks.speed.rivals import Model, Step, exchange_and_apply
from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.models.dssm.candidates import count_candidates
from evenkeel.jobs.models.dssm.negatives import NegativeSampler
from evenkeel.jobs.spec.models import DssmSpec

_MASKED = -1e30
# XLA compiles once for each shape, so the distinct items are padded to a multiple of this.
_PADDING = 64


def item_statistics(spec: DssmSpec, data: Dataset) -> tuple[Any, Any]:
    """Return each item's share of the rows and the log of its chance to be in a step, by its row in its table."""
    candidates = count_candidates(data, list(spec.item))
    rows = data.train.read(np.asarray(candidates.keys)).cells(data.layout, "item")[:, 0]
    shares, log_q = np.zeros((2, data.layout.features["item"].vocabulary_size or 0), np.float32)
    shares[rows] = candidates.counts / candidates.counts.sum()
    log_q[rows] = NegativeSampler(spec, data).log_q(np.asarray(candidates.ids))
    return tf.constant(shares), tf.constant(log_q)


def gathered(model: Model, log_q: Any, *, distinct: bool) -> Step:
    """Horovod gathers the ranks' item vectors, and XLA compiles the loss with its gradients.

    With `distinct`, a rank runs the item tower once for each of its items, and scores each of the step's once.
    Otherwise all shapes are fixed, and repeated items are masked.
    """
    import horovod.tensorflow as hvd

    towers, finish = model.towers, exchange_and_apply(model)

    @tf.function(jit_compile=True, autograph=False)
    def softmax(
        users: Any, own: Any, shared: Any, own_ids: Any, ids: Any, log_weights: Any, shares: Any
    ) -> Any:
        with tf.GradientTape() as tape:
            tape.watch([users, own, shared])
            logits = tf.reduce_sum(users * own, axis=1)
            negatives = tf.matmul(users, shared, transpose_b=True)
            negatives += tf.where(own_ids[:, None] == ids, _MASKED, log_weights)
            highest = tf.stop_gradient(tf.maximum(logits, tf.reduce_max(negatives, axis=1)))
            total = tf.exp(logits - highest) + tf.reduce_sum(tf.exp(negatives - highest[:, None]), axis=1)
            loss = tf.reduce_sum(shares * (tf.math.log(total) + highest - logits))
        return loss, *tape.gradient(loss, [users, own, shared])

    def step(ids: Any, numbers: Any, labels: Any, shares: Any) -> Any:
        own_ids = model.item_ids(ids)
        firsts, which = model.distinct_items(ids) if distinct else (None, None)
        with tf.GradientTape() as tape:
            inputs = model.inputs(model.look_up(ids), numbers)
            users = towers.user_vectors(inputs, training=True)
            of_items = towers.item.select_inputs(inputs)
            if distinct:
                of_items = {name: tf.gather(values, firsts) for name, values in of_items.items()}
            vectors = towers.item_vectors(of_items, training=True)
            own = tf.gather(vectors, which) if distinct else vectors
        sent_ids = tf.gather(own_ids, firsts) if distinct else own_ids
        # One collective: the ids travel as a column of the vectors.
        received = hvd.allgather(tf.concat([vectors, tf.bitcast(sent_ids, tf.float32)[:, None]], axis=1))
        all_vectors, all_ids = received[:, :-1], tf.bitcast(received[:, -1], tf.int32)
        step_ids, positions = tf.unique(all_ids)
        count = tf.size(step_ids)
        picks = tf.math.unsorted_segment_min(tf.range(tf.size(all_ids)), positions, count)
        if distinct:
            picks = tf.pad(picks, [[0, -count % _PADDING]])
            shared, shared_ids = tf.gather(all_vectors, picks), tf.gather(all_ids, picks)
            is_valid = tf.range(tf.size(picks)) < count
        else:
            shared, shared_ids = all_vectors, all_ids
            is_valid = tf.gather(picks, positions) == tf.range(tf.size(all_ids))
        log_weights = tf.where(is_valid, -tf.gather(log_q, shared_ids), _MASKED)
        loss, user_grads, own_grads, shared_grads = softmax(
            users, own, shared, own_ids, shared_ids, log_weights, shares
        )
        summed = hvd.allreduce(shared_grads, op=hvd.Sum)
        if distinct:
            # Several ranks hold a popular item, and each takes an equal part of its gradient.
            holders = tf.math.unsorted_segment_sum(tf.ones_like(all_ids, tf.float32), positions, count)
            mine = tf.unique(tf.concat([step_ids, sent_ids], 0))[1][count:]
            vector_grads = tf.gather(summed, mine) / tf.gather(holders, mine)[:, None]
        else:
            vector_grads = tf.split(summed, hvd.size())[hvd.rank()]
        finish(
            tape.gradient(
                [users, own, vectors], model.variables, [user_grads, own_grads, vector_grads], "zero"
            )
        )
        return loss

    return tf.function(step, autograph=False)


def recommenders(model: Model, spec: DssmSpec, item_shares: Any) -> Step:
    """`tfrs.Model` and `tfrs.tasks.Retrieval`, with the Keras 2 optimizer that updates only the touched rows."""
    import tensorflow_recommenders as tfrs
    import tf_keras

    def tower() -> Any:
        hidden = [tf_keras.layers.Dense(width, "relu") for width in spec.layers[:-1]]
        last = tf_keras.layers.Dense(spec.layers[-1]), tf_keras.layers.UnitNormalization()
        return tf_keras.Sequential([tf_keras.layers.Concatenate(), *hidden, *last])

    class Retrieval(tfrs.Model):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.tables, self.user, self.item = list(model.tables.values()), tower(), tower()
            self.task = tfrs.tasks.Retrieval(
                temperature=1 / (spec.fixed_scale or 1), remove_accidental_hits=True
            )

        def compute_loss(self, batch: Any, training: bool = False) -> Any:
            ids, numbers, _, shares = batch
            inputs, items = model.inputs(model.look_up(ids), numbers), model.item_ids(ids)
            return self.task(
                self.user([inputs[name] for name in spec.user]),
                self.item([inputs[name] for name in spec.item]),
                sample_weight=shares,
                candidate_sampling_probability=tf.gather(item_shares, items),
                candidate_ids=items,
                compute_metrics=False,
            )

    retrieval, rule = Retrieval(), model.spec
    retrieval.compile(tf_keras.optimizers.legacy.Adagrad(rule.base_learning_rate, rule.initial_accumulator))
    return tf.function(lambda *batch: retrieval.train_step(batch)["loss"])
