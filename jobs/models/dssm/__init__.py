"""The two-tower model."""

from collections.abc import Sequence
from functools import partial

from evenkeel.jobs.data.features import Layout
from evenkeel.jobs.metrics.binary import Auc, Decisions, LogLoss
from evenkeel.jobs.metrics.metric import EvaluationContext, Metric
from evenkeel.jobs.metrics.per_user import PerUser
from evenkeel.jobs.metrics.retrieval import Retrieval
from evenkeel.jobs.models.batches import Batcher
from evenkeel.jobs.models.bundle import ModelBundle
from evenkeel.jobs.models.dssm.losses import Matching
from evenkeel.jobs.models.dssm.negatives import NegativesBatcher
from evenkeel.jobs.models.dssm.numpy_pass import DssmPass
from evenkeel.jobs.models.dssm.towers import Dssm
from evenkeel.jobs.spec.models import DssmSpec


def build(spec: DssmSpec, layout: Layout, classes: Sequence[str], positive_share: float) -> ModelBundle:
    model = Dssm(spec, layout, 0.5 if spec.negative_sampling else positive_share)
    model.build(None)
    has_sequences = any(len(feature.shape) == 2 for feature in layout.features.values())
    has_extras = (
        spec.negative_sampling or spec.top_k_cutoffs or spec.dropout or spec.layer_norm or spec.temperature
    )
    return ModelBundle(
        model=model,
        objective=Matching(model, spec),
        metrics=partial(_tallies, spec),
        batcher=partial(NegativesBatcher, spec) if spec.negative_sampling else Batcher,
        output="other" if spec.negative_sampling else "logit",
        is_log_loss=not spec.negative_sampling,
        numpy_pass=DssmPass if spec.layers and not (has_extras or has_sequences) else None,
    )


def _tallies(spec: DssmSpec, scoring: EvaluationContext) -> list[Metric]:
    ranked = (
        [Retrieval(scoring, list(spec.item), spec.top_k_cutoffs)]
        if spec.top_k_cutoffs or spec.negative_sampling
        else []
    )
    per_user = PerUser(scoring, spec.user_key_features)
    if not spec.negative_sampling:
        return [Auc(), LogLoss(), Decisions(), per_user, *ranked]
    # Against drawn negatives a logit is no probability, so only its order is scored.
    return [*ranked, Auc(is_optional=True), per_user]
