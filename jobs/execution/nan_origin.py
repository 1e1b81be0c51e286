"""Runs a failing batch op by op, to find where its NaN or infinity first appears."""

import linecache
import logging
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import keras
import numpy as np
import tensorflow as tf

# tf.debugging.enable_check_numerics uses this too, but it stops at the first infinity, even one that a mask removes.
from tensorflow.python.framework import op_callbacks

from evenkeel.jobs.execution.network import Network, PassResult
from evenkeel.jobs.models.batches import Batch
from evenkeel.monitor.common.arrays import Array

_log = logging.getLogger("evenkeel")


class _Tracer:
    """Follows each value that is not finite back through the ops that merely passed it on."""

    def __init__(self, source_file: str | None) -> None:
        self.origins: dict[int, str] = {}
        self._source_file = source_file
        self._places: dict[tuple[str, int], str] = {}
        # Tensors are known by id, so none may be freed.
        self._held: list[Any] = []

    def __call__(
        self, op: str, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None
    ) -> None:
        if graph is not None:
            return
        tensors = [*inputs, *outputs]
        self._held += tensors
        frames = list(_frames(sys._getframe(1)))
        backward = next((f.f_locals for f in frames if f.f_code.co_name == "_gradient_function"), None)
        if backward is None:
            place = self._place(frames)
            self._places |= {(op, id(tensor)): place for tensor in tensors}
        for output in outputs:
            if output.dtype.is_floating and not np.isfinite(output.numpy()).all():
                inherited = next((self.origins[id(t)] for t in inputs if id(t) in self.origins), None)
                origin = f"the output of {op}{place}" if backward is None else self._in_gradient(backward)
                self.origins[id(output)] = inherited or origin

    def _in_gradient(self, call: dict[str, Any]) -> str:
        op = call["op_name"]
        keys = [(op, id(tensor)) for tensor in (*(call["outputs"] or ()), *(call["inputs"] or ()))]
        return f"the gradient of {op}" + next((self._places[key] for key in keys if key in self._places), "")

    def _place(self, frames: list[FrameType]) -> str:
        owners = (
            frame.f_locals.get(frame.f_code.co_varnames[0])
            for frame in frames
            if frame.f_code.co_name == "call" and frame.f_code.co_argcount
        )
        layer = next((owner for owner in owners if isinstance(owner, keras.Layer)), None)
        place = f" in layer {layer.path or layer.name}" if layer is not None else " in the loss"
        for frame in frames:
            if (file := frame.f_code.co_filename) == self._source_file:
                return f"{place}, at {file}, line {frame.f_lineno}: {linecache.getline(file, frame.f_lineno).strip()}"
        return place


def first_nonfinite(network: Network, embedded: Array, batch: Batch, seed: int) -> str | None:
    """Describe the op that first gives a NaN or infinity. Return None if an eager run shows none, or fails."""
    tracer = _Tracer(network.bundle.source_file)
    arguments = [tf.constant(array) for array in network.arguments(embedded, batch, seed)]
    op_callbacks.add_op_callback(tracer)
    try:
        # The results of tasks are ignored, since they hold NaN for each missing label.
        results = PassResult(*network.forward_backward(*arguments))[:-1]
    except Exception as error:
        _log.warning("The failing batch could not be run op by op: %s", error)
        return next(iter(tracer.origins.values()), None)
    finally:
        op_callbacks.remove_op_callback(tracer)
    return next((tracer.origins[id(result)] for result in results if id(result) in tracer.origins), None)


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None and frame.f_code is not first_nonfinite.__code__:
        yield frame
        frame = frame.f_back
