"""Tokenization, with the same results in Arrow and in TensorFlow."""
