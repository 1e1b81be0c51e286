"""A run's model, built again and filled with a checkpoint's weights."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import keras
import numpy as np

from evenkeel.jobs.data.artifacts.features import StoredFeatures
from evenkeel.jobs.data.features import Rows
from evenkeel.jobs.embeddings.tables import Embeddings
from evenkeel.jobs.evaluation.predictor import Predictor
from evenkeel.jobs.execution.weights import Weights, views
from evenkeel.jobs.metrics.metric import Predictions
from evenkeel.jobs.models import build_model
from evenkeel.jobs.optim.optimizer import Optimizer
from evenkeel.jobs.spec.job import Job
from evenkeel.jobs.spec.train import OptimizerSpec
from evenkeel.monitor.common.arrays import Array, Arrays
from evenkeel.monitor.common.errors import InputError

_TABLE = "weights/table/"


class Model:
    """Unlike in training, the Keras variables hold the trained values too."""

    def __init__(self, job: Job, features: StoredFeatures, stored: Arrays) -> None:
        # Keras numbers its layers, and checkpoints name weights by layer.
        keras.backend.clear_session(free_memory=False)
        keras.utils.set_random_seed(job.seed)
        self._layout = features.layout
        self.bundle = build_model(job.model, features.layout, features.classes)
        self.tables = {name.removeprefix(_TABLE): stored[name] for name in stored if name.startswith(_TABLE)}
        self._weights = weights = Weights(self.bundle.model)
        self._fill(weights.arrays(), {name: stored[name] for name in stored if not name.startswith(_TABLE)})
        for flat, variables in ((weights.dense, weights.trainable), (weights.state, weights.fixed)):
            view = views(flat, variables)
            for variable in variables:
                variable.assign(view(variable).astype(variable.dtype))

    @cached_property
    def predictor(self) -> Predictor:
        return Predictor(self.bundle, self._weights, self._layout, self._embeddings.look_up)

    def predictions(self, rows: Rows) -> Iterator[Predictions]:
        """For consecutive stretches of the rows. A row that gives NaN spoils no other."""
        rows = replace(rows, labels=np.zeros_like(rows.labels))
        for start in range(0, len(rows), self.predictor.rows):
            yield from self._apart(rows[start : start + self.predictor.rows])

    def vectors(self, tower: str, rows: Rows) -> Array:
        """Of a DSSM's `user` or `item` tower."""
        return self._towers(rows)[tower]

    def _apart(self, rows: Rows) -> Iterator[Predictions]:
        found = self.predictor(rows)
        # A user's model may mix its rows, or check its numbers and refuse the whole batch.
        if len(rows) == 1 or not self.bundle.source_file or np.isfinite(found["output"]).any():
            yield found
        else:
            yield from self._apart(rows[: len(rows) // 2])
            yield from self._apart(rows[len(rows) // 2 :])

    @cached_property
    def _towers(self) -> Predictor:
        """The pass by hand gives no vectors."""
        bundle = replace(self.bundle, numpy_pass=None)
        return Predictor(bundle, self._weights, self._layout, self._embeddings.look_up)

    @cached_property
    def _embeddings(self) -> Embeddings:
        embeddings = Embeddings(self._layout, Optimizer(OptimizerSpec(kind="sgd")), 1, 1)
        own = {name: array for name, array in embeddings.arrays().items() if name.startswith(_TABLE)}
        self._fill(own, {_TABLE + name: table for name, table in self.tables.items()})
        return embeddings

    def _fill(self, own: Arrays, stored: Arrays) -> None:
        for name in own | stored:
            there, here = (arrays[name].shape if name in arrays else "absent" for arrays in (stored, own))
            if there != here:
                file = self.bundle.source_file
                advice = f" Restore {file} as it was in training, or pass that as --model-file." * bool(file)
                raise InputError(
                    f"The checkpoint holds another model: {name} is {there} there and {here} here.{advice}"
                )
            own[name][...] = stored[name]
