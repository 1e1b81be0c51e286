"""The programs that Evenkeel is measured against. All train its Keras towers, on tables of their own."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.data.features import FIRST_ID_ROW
from evenkeel.jobs.models import build_model
from evenkeel.jobs.spec.job import Job
from evenkeel.jobs.spec.train import OptimizerSpec

Step = Callable[[Any, Any, Any, Any], Any]
"""Takes ids, numbers, labels and each row's share of the whole step. Returns this rank's share of the loss."""


class Model:
    def __init__(self, job: Job, data: Dataset) -> None:
        keras.utils.set_random_seed(job.seed)
        self.spec, self._layout = job.train.optimizer, data.layout
        self.towers = build_model(job.model, data.layout, data.classes, data.positive_share).model
        self.dense = [variable.value for variable in self.towers.trainable_variables]
        self._looked_up = [feature for feature in data.layout.features.values() if feature.table]
        shapes = {f.table: (f.vocabulary_size, f.dim) for f in self._looked_up}
        self.embeddings = {name: _embedding(*shapes[name], [job.seed, n]) for n, name in enumerate(shapes)}
        self.tables = {name: layer.embeddings.value for name, layer in self.embeddings.items()}
        self.variables = [*self.dense, *self.tables.values()]

    def look_up(self, ids: Any, rows_of: Callable[[Any, Any], Any] | None = None) -> dict[str, Any]:
        """Padding is row 0, which is zero. Only a list that may hold some needs a mask, to keep it so."""
        rows_of = rows_of or (lambda table, own: tf.gather(self.tables[table], own))
        found = {}
        for feature in self._looked_up:
            own = ids[:, self._layout.columns[feature.name]]
            if feature.kind == "id":
                found[feature.name] = rows_of(feature.table, own[:, 0])
            else:
                present = tf.cast(own > 0, tf.float32)
                shares = present / tf.maximum(tf.reduce_sum(present, axis=1, keepdims=True), 1)
                found[feature.name] = tf.reduce_sum(rows_of(feature.table, own) * shares[..., None], axis=1)
        return found

    def item_ids(self, ids: Any) -> Any:
        return ids[:, self._layout.columns["item"].start]

    def distinct_items(self, ids: Any) -> tuple[Any, Any]:
        """The first row of each, and which each row has."""
        items, which = tf.unique(self.item_ids(ids))
        firsts = tf.math.unsorted_segment_min(tf.range(tf.size(which)), which, tf.size(items))
        return firsts, which

    def inputs(self, looked_up: dict[str, Any], numbers: Any) -> dict[str, Any]:
        return looked_up | {
            name: tf.reshape(numbers[:, self._layout.columns[name]], (-1, *feature.shape))
            for name, feature in self._layout.features.items()
            if not feature.table
        }

    def logits(self, looked_up: dict[str, Any], numbers: Any, *distinct: Any, training: bool = False) -> Any:
        towers, inputs = self.towers, self.inputs(looked_up, numbers)
        if not distinct:
            return towers(inputs, training=training)
        firsts, which = distinct
        user, user_bias = towers.user(towers.user.select_inputs(inputs), training=training)
        of_items = {
            name: tf.gather(values, firsts) for name, values in towers.item.select_inputs(inputs).items()
        }
        once = towers.item(of_items, training=training)
        item, item_bias = (tf.gather(values, which) for values in once)
        return towers.scale * tf.reduce_sum(user * item, axis=1) + user_bias + item_bias + towers.offset

    def loss(self, looked_up: dict[str, Any], numbers: Any, labels: Any, shares: Any, *distinct: Any) -> Any:
        if self._layout.tasks:
            return self._loss_of_tasks(looked_up, numbers, shares)
        logits = self.logits(looked_up, numbers, *distinct, training=True)
        return tf.reduce_sum(shares * tf.nn.sigmoid_cross_entropy_with_logits(labels, logits))

    def _loss_of_tasks(self, looked_up: dict[str, Any], numbers: Any, shares: Any) -> Any:
        """Only the losses: unlike Evenkeel's objective, this computes nothing for a guard."""
        outputs, total = self.towers(self.inputs(looked_up, numbers), training=True), 0.0
        all_labels = tf.unstack(numbers[:, self._layout.task_labels], axis=1)
        for task, output, labels in zip(self._layout.tasks.values(), outputs, all_labels, strict=True):
            is_missing = tf.math.is_nan(labels)
            labels = tf.where(is_missing, 0.0, labels)
            if task.is_binary:
                losses = tf.nn.sigmoid_cross_entropy_with_logits(labels, output)
            else:
                losses = tf.square((output - labels) / (task.loss_unit or 1))
            total += task.weight * tf.reduce_sum(tf.where(is_missing, 0.0, shares) * losses)
        return total


def stock(model: Model) -> Step:
    """Keras' Embedding and optimizer, as in Horovod's examples."""
    import horovod.tensorflow as hvd

    spec = model.spec
    optimizer = keras.optimizers.Adagrad(spec.base_learning_rate, spec.initial_accumulator, spec.epsilon**2)
    variables = [*model.towers.trainable_variables, *(e.embeddings for e in model.embeddings.values())]
    optimizer.build(variables)

    def step(ids: Any, *rest: Any) -> Any:
        with tf.GradientTape() as tape:
            loss = model.loss(model.look_up(ids, lambda table, own: model.embeddings[table](own)), *rest)
        optimizer.apply(
            hvd.DistributedGradientTape(tape, op=hvd.Sum).gradient(loss, model.variables), variables
        )
        return loss

    return _function(step)


def tuned(model: Model) -> Step:
    """`tf.gather` on the variables, TensorFlow's fused sparse update, one `tf.function`."""
    import horovod.tensorflow as hvd

    apply = _optimizer(model.spec, model.variables)

    def step(ids: Any, *rest: Any) -> Any:
        with tf.GradientTape() as tape:
            loss = model.loss(model.look_up(ids), *rest)
        apply(hvd.DistributedGradientTape(tape, op=hvd.Sum).gradient(loss, model.variables))
        return loss

    return _function(step)


def expert(model: Model, *, xla: bool, distinct: bool = False) -> Step:
    """`tuned`, with repeated rows merged before they travel, grouped collectives, and optionally XLA towers.

    With `distinct`, each item of the batch passes its tower once, as in Evenkeel. Its shapes vary, so XLA is
    no gain there.
    """
    finish = exchange_and_apply(model)

    def towers(looked_up: dict[str, Any], *rest: Any) -> Any:
        with tf.GradientTape() as tape:
            tape.watch(looked_up)
            loss = model.loss(looked_up, *rest)
        return loss, *tape.gradient(loss, (model.dense, looked_up))

    run_towers = tf.function(towers, jit_compile=True, autograph=False) if xla else towers

    def step(ids: Any, *rest: Any) -> Any:
        with tf.GradientTape() as tape:
            looked_up = model.look_up(ids)
        loss, dense_grads, of_looked_up = run_towers(
            looked_up, *rest, *(model.distinct_items(ids) if distinct else ())
        )
        finish([*dense_grads, *tape.gradient(looked_up, list(model.tables.values()), of_looked_up)])
        return loss

    return _function(step)


def exchange_and_apply(model: Model) -> Callable[[Sequence[Any]], None]:
    """Takes the gradients of `model.variables`. Repeated rows are merged before they travel, in grouped collectives."""
    import horovod.tensorflow as hvd

    apply = _optimizer(model.spec, model.variables)

    def finish(gradients: Sequence[Any]) -> None:
        rows, sums = zip(*map(_merged, gradients[len(model.dense) :]), strict=True)
        gathered = map(tf.IndexedSlices, hvd.grouped_allgather(sums), hvd.grouped_allgather(rows))
        apply([*hvd.grouped_allreduce(gradients[: len(model.dense)], op=hvd.Sum), *gathered])

    return finish


def mirrored(model: Model, strategy: Any) -> Step:
    """`tuned`, on the collectives of MultiWorkerMirroredStrategy."""
    apply = _optimizer(model.spec, model.variables)

    def step(ids: Any, *rest: Any) -> Any:
        with tf.GradientTape() as tape:
            loss = model.loss(model.look_up(ids), *rest)
        apply(tf.distribute.get_replica_context().all_reduce("sum", tape.gradient(loss, model.variables)))
        return loss

    return _function(lambda *batch: strategy.run(step, batch))


def _function(step: Callable[..., Any]) -> Step:
    return tf.function(step, autograph=False)


def _embedding(rows: int, dim: int, seed: list[int]) -> Any:
    """Drawn as Evenkeel draws its tables."""
    first = (np.random.default_rng(seed).random((rows, dim), np.float32) - 0.5) * (0.05 * math.sqrt(12))
    first[:FIRST_ID_ROW] = 0
    layer = keras.layers.Embedding(rows, dim, embeddings_initializer="zeros")
    layer.build()
    layer.embeddings.assign(first)
    return layer


def _merged(gradient: Any) -> tuple[Any, Any]:
    rows, positions = tf.unique(gradient.indices)
    return rows, tf.math.unsorted_segment_sum(gradient.values, positions, tf.size(rows))


def _optimizer(spec: OptimizerSpec, variables: Sequence[Any]) -> Callable[[Sequence[Any]], None]:
    """Adagrad or Adam, on the touched rows alone."""
    is_adam = spec.kind == "adam"
    squares = [tf.Variable(tf.fill(v.shape, 0.0 if is_adam else spec.initial_accumulator)) for v in variables]
    means = [tf.Variable(tf.zeros(v.shape if is_adam else ())) for v in variables]
    steps = tf.Variable(0.0)

    def adagrad(gradients: Sequence[Any]) -> None:
        for variable, square, gradient in zip(variables, squares, gradients, strict=True):
            state = {
                "var": variable.handle,
                "accum": square.handle,
                "lr": spec.base_learning_rate,
                "epsilon": spec.epsilon,
            }
            if isinstance(gradient, tf.IndexedSlices):
                rows, sums = _merged(gradient)
                tf.raw_ops.ResourceSparseApplyAdagradV2(**state, grad=sums, indices=rows)
            else:
                tf.raw_ops.ResourceApplyAdagradV2(**state, grad=gradient)

    def adam(gradients: Sequence[Any]) -> None:
        step = steps.assign_add(1.0)
        power_1, power_2 = spec.beta_1**step, spec.beta_2**step
        for variable, mean, square, gradient in zip(variables, means, squares, gradients, strict=True):
            if isinstance(gradient, tf.IndexedSlices):
                rows, sums = _merged(gradient)
                new_mean = spec.beta_1 * tf.gather(mean, rows) + (1 - spec.beta_1) * sums
                new_square = spec.beta_2 * tf.gather(square, rows) + (1 - spec.beta_2) * sums * sums
                mean.scatter_update(tf.IndexedSlices(new_mean, rows))
                square.scatter_update(tf.IndexedSlices(new_square, rows))
                rate = spec.base_learning_rate * tf.sqrt(1 - power_2) / (1 - power_1)
                change = rate * new_mean / (tf.sqrt(new_square) + spec.epsilon)
                variable.scatter_sub(tf.IndexedSlices(change, rows))
            else:
                state = {"var": variable.handle, "m": mean.handle, "v": square.handle, "grad": gradient}
                decay = {
                    "beta1": spec.beta_1,
                    "beta2": spec.beta_2,
                    "beta1_power": power_1,
                    "beta2_power": power_2,
                }
                tf.raw_ops.ResourceApplyAdam(
                    **state, **decay, lr=spec.base_learning_rate, epsilon=spec.epsilon
                )

    return adam if is_adam else adagrad
