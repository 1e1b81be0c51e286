"""Fits what is learned before training: splits, labels, weights, vocabularies and transforms."""
