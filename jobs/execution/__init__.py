"""Runs a model's forward and backward pass on flat arrays of weights."""
