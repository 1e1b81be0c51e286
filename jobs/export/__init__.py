"""`evenkeel export`: a SavedModel that takes raw features and needs nothing but TensorFlow."""
