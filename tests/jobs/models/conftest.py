import pytest


@pytest.fixture
def without_gpu(monkeypatch):
    """With a GPU, training would use the Keras model, and a test of the NumPy pass would compare that with itself."""
    monkeypatch.setattr("tensorflow.config.list_physical_devices", lambda kind: [])
