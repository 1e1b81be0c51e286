"""Metrics over the rows of all ranks. They are computed in NumPy, on predictions that are known to be finite."""
