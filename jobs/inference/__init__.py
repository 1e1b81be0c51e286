"""Uses a trained run for predictions, metrics, recommendations and text, in one process and without MPI."""
