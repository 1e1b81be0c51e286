"""The data that a script passes to `fit`. Arrays get a column of indices, which Keras shuffles along with the rows."""

import importlib
import inspect
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf
import xxhash

from evenkeel.monitor.distributed.communicator import Communicator
from evenkeel.monitor.integrations.batches import ArrayIndices, Batch
from evenkeel.monitor.integrations.keras_api import is_keras_3, keras_of
from evenkeel.monitor.integrations.stage_log import ArraysDigest

_DATA_OPTIONS = ("batch_size", "steps_per_epoch", "class_weight")
_DIGESTED_ROWS = 256


class FitInputs:
    """`options` holds all arguments of the call by name, as they are to be passed on."""

    def __init__(
        self, model: Any, arguments: tuple[Any, ...], options: dict[str, Any], comm: Communicator
    ) -> None:
        self._model, self._keras, self._comm = model, keras_of(model), comm
        names = list(inspect.signature(self._keras.Model.fit).parameters)[1:]
        self.options = options = dict(zip(names, arguments, strict=False)) | options
        x, validation = options.get("x"), options.get("validation_data")
        self.has_arrays = _count_rows(x) is not None
        self.digest = self._digest((x, options.get("y"))) if self.has_arrays else None
        self.is_shuffled = self.has_arrays and options.get("shuffle", True) is True
        self.can_be_read_again = not isinstance(x, Iterator)
        self.starts_each_epoch_anew = (
            isinstance(x, tf.data.Dataset) and options.get("steps_per_epoch") is None
        )
        if self.has_arrays:
            options["x"] = _with_indices(x)
        self._validation_arrays = "x" if self.has_arrays and validation is None else None
        if isinstance(validation, tuple | list) and validation and _count_rows(validation[0]) is not None:
            options["validation_data"] = (_with_indices(validation[0]), *validation[1:])
            self._validation_arrays = "validation_data"

    def training_batch(self, data: Any) -> Batch:
        return self._batch(data, "x" if self.has_arrays else None)

    def validation_batch(self, data: Any) -> Batch:
        return self._batch(data, self._validation_arrays)

    def signature(self, iterator: Any) -> Any:
        """Return the types and shapes of what the model is given from this iterator."""
        return self._split(iterator.element_spec)[0] if self.has_arrays else iterator.element_spec

    def read_again(self, position: int) -> Iterator[Batch]:
        """Yield training batches for ever, from a position in a new pass over the data. It may be shuffled anew."""
        options = self.options
        data = options.get("x"), options.get("y"), options.get("sample_weight")
        package = f"{self._keras.__name__}.src"
        module = "trainers.data_adapters" if is_keras_3(self._model) else "engine.data_adapter"
        adapters = importlib.import_module(f"{package}.{module}")
        if options.get("validation_split") and options.get("validation_data") is None:
            slicing = adapters.array_slicing if is_keras_3(self._model) else adapters
            data, _ = slicing.train_validation_split(data, validation_split=options["validation_split"])
        settings = {name: options.get(name) for name in _DATA_OPTIONS} | {"shuffle": self.is_shuffled}
        if is_keras_3(self._model):
            dataset = adapters.get_data_adapter(*data, **settings).get_tf_dataset()
        else:
            dataset = adapters.DataHandler(*data, **settings, model=self._model)._dataset
        return map(self.training_batch, dataset.repeat().skip(position))

    def _batch(self, data: Any, argument: str | None) -> Batch:
        if argument is None:
            # Keras 3 passes a generator's None as an empty optional.
            data = tf.nest.map_structure(
                lambda own: None if isinstance(own, tf.experimental.Optional) else own, data
            )
            return Batch.of((data,))
        data, indices = self._split(data)
        return Batch(
            (data,),
            None,
            len(indices),
            ArrayIndices(indices, argument, self._comm.rank, self._comm.world_size),
        )

    def _split(self, data: Any) -> tuple[Any, Any]:
        (x, indices), *rest = data
        return (x, *rest) if rest else self._keras.utils.pack_x_y_sample_weight(x), indices

    def _digest(self, arrays: Any) -> ArraysDigest:
        leaves, digest = [leaf for leaf in tf.nest.flatten(arrays) if leaf is not None], xxhash.xxh3_64()
        for leaf in leaves:
            if isinstance(leaf, np.ndarray | tf.Tensor) or hasattr(leaf, "iloc"):
                sample = np.asarray(leaf[:: max(1, len(leaf) // _DIGESTED_ROWS)])
                digest.update(str(sample.tolist()).encode() if sample.dtype.hasobject else sample.tobytes())
        return ArraysDigest(
            ranks=self._comm.world_size, rows=_count_rows(arrays[0]) or 0, values=digest.hexdigest()
        )


def _count_rows(x: Any) -> int | None:
    """Return the number of rows if `x` is a nest of arrays, tensors or data frames."""
    leaves = [leaf for leaf in tf.nest.flatten(x) if leaf is not None]
    shapes: list[Any] = [
        getattr(leaf, "shape", ()) if not hasattr(leaf, "on_epoch_end") else () for leaf in leaves
    ]
    return int(shapes[0][0]) if shapes and all(map(len, shapes)) else None


def _with_indices(x: Any) -> tuple[Any, Any]:
    return x, np.arange(_count_rows(x) or 0, dtype=np.int64)
