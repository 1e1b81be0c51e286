"""The `model` section of the job file: one class for each kind."""

from typing import Annotated

from pydantic import Field

from evenkeel.jobs.spec.models.classifier import ClassifierSpec
from evenkeel.jobs.spec.models.custom import CustomSpec
from evenkeel.jobs.spec.models.dssm import DssmSpec
from evenkeel.jobs.spec.models.ranker import RankerSpec
from evenkeel.jobs.spec.models.sequences import LanguageModelSpec, Seq2SeqSpec

__all__ = [
    "ClassifierSpec",
    "CustomSpec",
    "DssmSpec",
    "LanguageModelSpec",
    "ModelSpec",
    "RankerSpec",
    "Seq2SeqSpec",
]

ModelSpec = Annotated[
    DssmSpec | RankerSpec | ClassifierSpec | LanguageModelSpec | Seq2SeqSpec | CustomSpec,
    Field(discriminator="kind"),
]
