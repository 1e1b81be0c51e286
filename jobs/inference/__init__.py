"""Uses a trained run: predictions, scores, recommendations, text and exports. One process, and no MPI."""
