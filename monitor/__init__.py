"""The guard of a training loop. The names listed here are public; every submodule is private."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from evenkeel.monitor.common.errors import InputError, RunEnded
    from evenkeel.monitor.guard import Guard, Seconds
    from evenkeel.monitor.health.step_stats import Health
    from evenkeel.monitor.integrations.model_guard import ModelGuard, Step

__all__ = ["Guard", "Health", "InputError", "ModelGuard", "RunEnded", "Seconds", "Step"]

_HOMES = {
    "Guard": "guard",
    "Health": "health.step_stats",
    "InputError": "common.errors",
    "ModelGuard": "integrations.model_guard",
    "RunEnded": "common.errors",
    "Step": "integrations.model_guard",
    "Seconds": "guard",
}


def __getattr__(name: str) -> object:
    # Loaded on first use, so that `evenkeel status` does not pay for NumPy.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
