import importlib

import pytest


@pytest.fixture
def keras(request):
    """The module of the version of Keras that `both_versions` names, and else Keras 3."""
    return importlib.import_module(getattr(request, "param", "keras"))
