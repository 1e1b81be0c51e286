"""Keras layers, forward and backward, on NumPy's BLAS. A test holds each of them to its Keras layer."""
