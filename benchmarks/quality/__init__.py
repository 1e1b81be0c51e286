"""How good the examples' models are, beside simple baselines on the same rows."""
