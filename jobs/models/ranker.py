"""The ranking model: cross layers over the joined features, then experts, and a head for each task."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from evenkeel.jobs.data.features import Layout, Task
from evenkeel.jobs.metrics.binary import Auc, BinaryAccuracy, LogLoss
from evenkeel.jobs.models.binary import BinaryObjective, binary_outputs
from evenkeel.jobs.models.bundle import ModelBundle, Tensors
from evenkeel.jobs.models.layers import CrossNetwork, Encoders, MixtureOfExperts, Mlp, apply_layers
from evenkeel.jobs.models.sequential_pass import SequentialPass
from evenkeel.jobs.models.tasks import TaskLosses, bundle_with_tasks, from_head
from evenkeel.jobs.spec.models import RankerSpec


class Ranker(keras.Model):  # type: ignore[misc]
    def __init__(self, spec: RankerSpec, layout: Layout, tasks: Sequence[Task]) -> None:
        super().__init__(name="ranker")
        self._tasks = tasks
        self.encoders = Encoders(list(layout.features.values()))
        self.cross = CrossNetwork(spec.cross_layers, "cross")
        experts = [
            Mlp(spec.layers, spec.dropout, spec.layer_norm, f"expert_{n + 1}") for n in range(spec.experts)
        ]
        # The first head's name is the same with and without tasks, so that a warm start can add them.
        names = ["head", *(f"task_{task.name}_head" for task in tasks[1:])]
        heads = [
            Mlp(spec.task_layers, spec.dropout, spec.layer_norm, name, task.initial_bias)
            for name, task in zip(names, tasks, strict=True)
        ]
        self.mixture = MixtureOfExperts(
            experts, heads, [sum(self.encoders.widths), *spec.layers][-1], "mixture"
        )

    @property
    def sequence(self) -> list[Any]:
        """The layers that turn the joined features into a column for each task. The NumPy pass runs the same list."""
        return [self.cross, self.mixture]

    def build(self, shapes: Any) -> None:
        self.encoders.build(None)
        for layer in self.sequence:
            layer.build((None, sum(self.encoders.widths)))

    def call(self, inputs: Tensors, training: bool = False) -> list[Any]:
        heads = apply_layers(self.sequence, tf.concat(self.encoders(inputs), axis=1), training)
        return [from_head(task, heads[:, number]) for number, task in enumerate(self._tasks)]


def build(spec: RankerSpec, layout: Layout, classes: Sequence[str], positive_share: float) -> ModelBundle:
    tasks = list(layout.tasks.values()) or [Task(name="", loss="logistic", mean=positive_share)]
    model = Ranker(spec, layout, tasks)
    model.build(None)
    if layout.tasks:
        bundle = bundle_with_tasks(model, model, TaskLosses(tasks))
    else:
        bundle = ModelBundle(
            model=model,
            objective=BinaryObjective(lambda inputs, training: model(inputs, training=training)[0]),
            metrics=lambda context: [Auc(), LogLoss(), BinaryAccuracy()],
            outputs=binary_outputs(classes),
            output="logit",
            is_log_loss=True,
        )
    if sequences := [name for name, feature in layout.features.items() if len(feature.shape) == 2]:
        return replace(bundle, why_no_numpy_pass=f"the NumPy pass has no LSTM for {', '.join(sequences)}")
    return replace(bundle, numpy_pass=partial(SequentialPass, tasks))
