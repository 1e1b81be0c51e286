"""The user's own Keras model, from a file with `build(features)`."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import keras
import tensorflow as tf

from evenkeel.jobs.data.features import Feature, Layout
from evenkeel.jobs.metrics.binary import Auc, BinaryAccuracy, LogLoss
from evenkeel.jobs.metrics.keras_metrics import KerasMetrics
from evenkeel.jobs.metrics.metric import EvaluationContext, MeanLoss, Metric
from evenkeel.jobs.models.binary import BinaryObjective, binary_outputs, logit_loss, probability_loss
from evenkeel.jobs.models.bundle import ModelBundle, Tensors
from evenkeel.jobs.spec.models import CustomSpec
from evenkeel.jobs.user_errors import reporting_user_errors
from evenkeel.monitor.common.errors import InputError

_MODULE = "evenkeel_user_model"


@dataclass(frozen=True, kw_only=True)
class Input:
    """Describes a feature to the user's `build`. Fields can also be read as `feature["width"]`."""

    name: str
    kind: str
    width: int
    """How many ids or numbers a row has."""
    vocabulary_size: int | None
    """Row 0 is padding and row 1 the unknown id. None for numbers."""
    dim: int | None
    shape: tuple[int, ...]
    """The shape of one row of the tensor that the model gets."""
    dtype: str

    def __getitem__(self, field: str) -> Any:
        return vars(self)[field]


def build(spec: CustomSpec, layout: Layout, classes: Sequence[str], positive_share: float) -> ModelBundle:
    with reporting_user_errors(spec.file):
        module = _load_module(Path(spec.file))
        if not callable(getattr(module, "build", None)):
            raise InputError(f"{spec.file} has no function build(features).")
        inputs = {name: _describe_input(feature) for name, feature in layout.features.items()}
        model = module.build(inputs)
        if not isinstance(model, keras.Layer):
            raise InputError(
                f"{spec.file}: build returned {type(model).__name__}; it must return a keras.Model."
            )
        # A subclassed model makes its weights at the first call.
        model({name: tf.ones((2, *value.shape), value.dtype) for name, value in inputs.items()})
        user_loss = getattr(module, "loss", None)
        user_metrics = _named_metrics(getattr(module, "metrics", None))
    is_logit = spec.output == "logit"

    def metrics(context: EvaluationContext) -> list[Metric]:
        mean_loss = [] if user_loss is None else [MeanLoss("loss")]
        keras_metrics = KerasMetrics(user_metrics, is_logit, spec.file)
        return [Auc(is_logit), LogLoss(is_logit), *mean_loss, keras_metrics, BinaryAccuracy(is_logit)]

    default_loss = logit_loss if is_logit else probability_loss
    return ModelBundle(
        model=model,
        objective=BinaryObjective(
            partial(_forward, model, list(inputs), spec.file),
            default_loss if user_loss is None else partial(_losses, user_loss, spec.file),
        ),
        metrics=metrics,
        outputs=binary_outputs(classes, are_logits=is_logit),
        output=spec.output,
        is_log_loss=user_loss is None,
        source_file=spec.file,
    )


def _forward(model: Any, names: list[str], file: str, inputs: Tensors, training: bool) -> Any:
    outputs = model({name: inputs[name] for name in names}, training=training)
    rows = inputs[names[0]].shape[0]
    if not tf.is_tensor(outputs) or not any(outputs.shape.is_compatible_with(s) for s in ([rows], [rows, 1])):
        found = f"shape {tuple(outputs.shape)}" if tf.is_tensor(outputs) else f"a {type(outputs).__name__}"
        raise InputError(f"{file}: the model must return one number a row. For {rows} rows it gave {found}.")
    return tf.reshape(tf.cast(outputs, tf.float32), [-1 if rows is None else rows])


def _losses(loss: Any, file: str, labels: Any, outputs: Any) -> Any:
    by_row = loss.call if isinstance(loss, keras.losses.Loss) else loss
    losses = tf.cast(by_row(labels[:, None], outputs[:, None]), tf.float32)
    if losses.shape.num_elements() not in (None, labels.shape[0]):
        raise InputError(
            f"{file}: loss must return one number a row, not their mean. "
            f"For {labels.shape[0]} rows it gave shape {tuple(losses.shape)}."
        )
    return tf.reshape(losses, tf.shape(labels))


def _load_module(path: Path) -> ModuleType:
    # The folder goes last, so that the file can import its neighbours but they cannot shadow a library.
    sys.path.append(str(path.parent))
    module = sys.modules[_MODULE] = ModuleType(_MODULE)
    module.__file__ = str(path)
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def _describe_input(feature: Feature) -> Input:
    return Input(
        name=feature.name,
        kind=feature.kind,
        width=feature.width,
        vocabulary_size=feature.vocabulary_size,
        dim=feature.dim,
        shape=feature.shape,
        dtype="int32" if feature.has_ids and feature.dim is None else "float32",
    )


def _named_metrics(metrics: Any) -> dict[str, Any]:
    # `from keras import metrics` defines the name too.
    if metrics is None or isinstance(metrics, ModuleType):
        return {}
    metrics = metrics() if callable(metrics) else metrics
    if not isinstance(metrics, Mapping):
        metrics = {getattr(metric, "name", None) or metric.__name__: metric for metric in metrics}
    return {
        str(name): metric if isinstance(metric, keras.Metric) else keras.metrics.MeanMetricWrapper(metric)
        for name, metric in metrics.items()
    }
