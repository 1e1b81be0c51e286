"""Scores over the rows of all ranks. NumPy alone, on predictions that are known to be finite."""
