"""The guard as a few lines in the user's own training script."""
