"""Computes the metrics of a validation set over all ranks."""
