"""Checks the metric names of a job for `evenkeel check`. It builds the model, since only the model knows them."""

import numpy as np

from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.data.retrieval.candidates import TrainingCandidates
from evenkeel.jobs.inference.trained_run import import_tensorflow_quietly
from evenkeel.jobs.models import build_model
from evenkeel.jobs.spec.job import Job
from evenkeel.monitor.distributed.communicator import SingleProcess


def check_gate_names(job: Job, data: Dataset) -> None:
    """Raise `InputError` if a gate or `train.best_by` names a metric that the model does not report."""
    if not (data.validation and job.names_metrics):
        return
    import_tensorflow_quietly()
    from evenkeel.jobs.evaluation.evaluator import evaluate
    from evenkeel.jobs.evaluation.metric_names import check_metric_names
    from evenkeel.jobs.evaluation.predictor import Predictor
    from evenkeel.jobs.execution.weights import Weights

    layout = data.layout
    bundle = build_model(job.model, layout, data.classes, data.positive_share)
    predictor = Predictor(
        bundle,
        Weights(bundle.model),
        layout,
        lambda ids: np.zeros((len(ids), layout.embedded_width), np.float32),
    )
    candidates = TrainingCandidates(job.model, data)
    check_metric_names(
        job, data, lambda rows: evaluate(predictor, rows, SingleProcess(), candidates, job.data.slices)
    )
