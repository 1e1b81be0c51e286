"""Embedding tables, which live outside the Keras model and get sparse updates."""
