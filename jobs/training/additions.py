"""Checks that the features and tasks which a warm start adds leave the parent's predictions as they were."""

import re

import numpy as np

from evenkeel.jobs.data.features import UNKNOWN_ROW, Rows
from evenkeel.jobs.training.trainer import Trainer
from evenkeel.jobs.training.warm_start import WarmStart
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.errors import InputError

_TOLERANCE = 1e-4


def check_additions(trainer: Trainer, warm_start: WarmStart) -> None:
    """Raise `InputError` if the predictions change. The trainer then needs a reset or restore. Collective."""
    if not (warm_start.new_features or warm_start.new_tasks):
        return
    trainer.reset()
    if file := trainer.network.bundle.source_file:
        _check_layer_names(trainer, warm_start, file)
    data, rows = trainer.data, trainer.data.sample_training_rows()
    before = _inherited_outputs(trainer, warm_start, rows)
    for name in warm_start.new_features:
        changed, feature = rows[np.arange(len(rows))], data.layout.features[name]
        cells = changed.cells(data.layout, name)[:, : feature.width]
        cells[:] = UNKNOWN_ROW if feature.has_ids else cells + 1
        after = _inherited_outputs(trainer, warm_start, changed)
        has_changed = bool((np.abs(after - before) > _TOLERANCE * (1 + np.abs(before))).any())
        if any(trainer.comm.all_gather_object(has_changed)):
            advice = (
                f"In {file}, join it after the other inputs of a dense layer, or end its own layers in one that "
                "starts at zero."
                if file
                else "A tower without layers sums its features, so it needs a table of its own, not pretrained."
            )
            raise InputError(
                f"train.init_from: the new feature {name} would change the parent's predictions before any training. "
                f"{advice}"
            )


def _inherited_outputs(trainer: Trainer, warm_start: WarmStart, rows: Rows) -> Array:
    predictions, tasks = trainer.predict(rows), trainer.data.layout.tasks.values()
    inherited = [number for number, task in enumerate(tasks) if task.name not in warm_start.new_tasks]
    if not inherited:
        return predictions["output"]
    return np.asarray((predictions["tasks"] / [task.output_unit for task in tasks])[:, inherited])


def _check_layer_names(trainer: Trainer, warm_start: WarmStart, file: str) -> None:
    """Keras numbers unnamed layers as they are made, so a new one can take the weights of an old one."""
    numbered = {
        layer.name
        for layer in trainer.network.bundle.model._flatten_layers()
        if re.sub(r"_\d+$", "", layer.name).replace("_", "") == type(layer).__name__.lower()
    }
    for name in warm_start.new_weights:
        if name.split("/")[-2] in numbered:
            raise InputError(
                f"train.init_from: {file} has a new layer without a name, so it is not clear which layers inherit "
                "the parent's weights. Give each new layer a `name`."
            )
