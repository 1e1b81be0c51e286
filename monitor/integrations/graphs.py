"""Reads from a traced graph which variables it changes, and whether it can run again without side effects."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf
from tensorflow.python.framework.auto_control_deps_utils import get_read_only_resource_input_indices_graph

from evenkeel.monitor.integrations.keras_api import tf_variable

_HOROVOD_COLLECTIVES = ("HorovodAll", "HorovodGrouped", "HorovodReduce", "HorovodBroadcast")


def split_variables(graph: Any, known: Iterable[Any]) -> tuple[list[tf.Variable], list[tf.Variable]]:
    """Return the variables that the graph may write, and those that it only reads.

    The graph itself lists most of them. `known` adds any that only a raw op uses, as some optimizers' slots.
    """
    by_handle = {id(own.handle): own for own in map(tf_variable, (*graph.variables, *known))}
    read_only = {id(graph.inputs[index]) for index in get_read_only_resource_input_indices_graph(graph)}
    written: list[tf.Variable] = []
    read: list[tf.Variable] = []
    for outside, inside in graph.captures:
        if id(outside) in by_handle:
            (read if id(inside) in read_only else written).append(by_handle[id(outside)])
    return written, read


def is_used_after(graph: Any, op_count: int, variables: Iterable[Any]) -> bool:
    """Return whether any op after the first `op_count` reads or writes one of the variables."""
    handles = {id(tf_variable(variable).handle) for variable in variables}
    inputs = {id(inside) for outside, inside in graph.captures if id(outside) in handles}
    return any(id(own) in inputs for op in graph.get_operations()[op_count:] for own in op.inputs)


def op_types(graph: Any) -> set[str]:
    definition = graph.as_graph_def()
    nested = (node for function in definition.library.function for node in function.node_def)
    return {node.op for node in (*definition.node, *nested)}


def find_collective(types: set[str]) -> str | None:
    return min((name for name in types if name.startswith(_HOROVOD_COLLECTIVES)), default=None)


def draws_random_numbers(types: set[str]) -> bool:
    """Return whether an op keeps a random state of its own, as Keras 2's dropout does. That cannot be put back."""
    return any(name.startswith(("Random", "TruncatedNormal", "Multinomial")) for name in types) or any(
        name.endswith("CandidateSampler") for name in types
    )
