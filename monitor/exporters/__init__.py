"""Exports a run's journal to Prometheus and TensorBoard, and serves its page over HTTP."""
