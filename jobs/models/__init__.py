"""Model kinds. A new one is a module with `build`, its section in `spec/models/`, and its name in `ModelSpec`."""

from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING

from evenkeel.jobs.data.features import Layout
from evenkeel.jobs.spec.models import ModelSpec

if TYPE_CHECKING:
    from evenkeel.jobs.models.bundle import ModelBundle


def build_model(
    spec: ModelSpec, layout: Layout, classes: Sequence[str], positive_share: float = 0.5
) -> "ModelBundle":
    """Build the model of the spec's kind. `positive_share` affects only the initial weights."""
    module = import_module(f"{__name__}.{spec.kind}")
    bundle: ModelBundle = module.build(spec, layout, classes, positive_share)
    return bundle
