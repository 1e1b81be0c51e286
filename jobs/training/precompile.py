"""Compiles the kernels into Numba's cache at install time, so that no job waits for it."""

import numpy as np

from evenkeel.jobs import kernels
from evenkeel.jobs.data.features import Feature, Layout, Rows
from evenkeel.jobs.embeddings.tables import Embeddings
from evenkeel.jobs.optim.optimizer import RULES, Optimizer
from evenkeel.jobs.spec.train import UpdateRuleSpec


def precompile() -> None:
    layout = Layout([Feature(name="id", kind="id", table="id", vocabulary_size=4, dim=2)])
    rows = Rows.blank(layout, 2)
    kernels.output_stats(rows.labels, rows.labels, rows.weights)
    kernels.expected_log_loss(rows.labels, rows.weights, True)
    layer = np.zeros((2, 2), np.float32)
    kernels.add_bias(layer, layer[0], True)
    kernels.bias_backward(layer, layer, layer[0], True)
    kernels.sum_by_group(layer, layer[0], np.zeros(2, np.int64), 1)
    kernels.sum_of_squares(np.zeros(2, np.float32))
    for kind in RULES:
        for sharded in ((), ("id",)):
            embeddings = Embeddings(layout, Optimizer(UpdateRuleSpec(kind=kind)), sharded=sharded)
            embeddings.reset(seed=0, pretrained={})
            gradients = embeddings.gradients(rows.ids, embeddings.look_up(rows.ids))
            embeddings.update(*embeddings.split(embeddings.send_to_owners(gradients)))


if __name__ == "__main__":
    precompile()
