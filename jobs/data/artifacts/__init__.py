"""The fitted features that a run stores, for inference and for warm starts."""
