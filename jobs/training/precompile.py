"""Compiles the kernels into Numba's cache at install time, so that no job waits for it."""

import numpy as np

from evenkeel.jobs.data.features import Feature, Layout, Rows
from evenkeel.jobs.embeddings.tables import Embeddings
from evenkeel.jobs.metrics import ranking_kernels
from evenkeel.jobs.models.numpy_layers import kernels as layer_kernels
from evenkeel.jobs.models.numpy_layers import loss_kernels
from evenkeel.jobs.optim.kernels import sum_of_squares
from evenkeel.jobs.optim.optimizer import RULES, Optimizer
from evenkeel.jobs.spec.train import UpdateRuleSpec
from evenkeel.jobs.training.output_kernels import expected_log_loss, output_stats


def precompile() -> None:
    layout = Layout([Feature(name="id", kind="id", table="id", vocabulary_size=4, dim=2)])
    rows = Rows.blank(layout, 2)
    output_stats(rows.labels, rows.labels, rows.weights)
    expected_log_loss(rows.labels, rows.weights, True)
    _precompile_numpy_pass()
    _precompile_ranking()
    sum_of_squares(np.zeros(2, np.float32))
    for kind in RULES:
        for sharded in ((), ("id",)):
            embeddings = Embeddings(layout, Optimizer(UpdateRuleSpec(kind=kind)), sharded=sharded)
            embeddings.reset(seed=0, pretrained={})
            gradients = embeddings.gradients(rows.ids, embeddings.look_up(rows.ids))
            embeddings.update(*embeddings.split(embeddings.send_to_owners(gradients)))


def _precompile_ranking() -> None:
    scores, positions = np.zeros((2, 2), np.float32), np.zeros((2, 2), np.int64)
    ranking_kernels.count_at_least(scores, positions[0], scores[0], positions[1])
    ranking_kernels.keep_best(scores, 0, scores, positions)


def _precompile_numpy_pass() -> None:
    matrix, vector = np.zeros((2, 2), np.float32), np.zeros(2, np.float32)
    positions, bits = np.zeros(2, np.int64), np.zeros(2, np.uint32)
    layer_kernels.add_bias(matrix, vector, True)
    layer_kernels.bias_backward(matrix, matrix, vector, True)
    layer_kernels.layer_norm(matrix, vector, vector, 1.0, True, vector, matrix)
    layer_kernels.layer_norm_backward(matrix, matrix, vector, matrix, True, vector, vector, vector)
    layer_kernels.drop(matrix, bits, bits, 0.5)
    layer_kernels.unit_norm(matrix, 1.0, vector)
    layer_kernels.unit_norm_backward(matrix, matrix, vector)
    layer_kernels.cross(matrix, matrix, matrix, matrix)
    layer_kernels.cross_backward(matrix, matrix, matrix, matrix)
    layer_kernels.softmax(matrix)
    layer_kernels.add_share(matrix, matrix, 0, True, matrix)
    loss_kernels.add_rows(matrix, positions, matrix, vector)
    loss_kernels.fill_log_weights(positions, positions, positions, positions, vector, matrix)
    loss_kernels.shift_exponents(matrix, vector)


if __name__ == "__main__":
    precompile()
