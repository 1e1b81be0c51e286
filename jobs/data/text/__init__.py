"""Text: how it is cut into tokens, in Arrow and in TensorFlow alike."""
