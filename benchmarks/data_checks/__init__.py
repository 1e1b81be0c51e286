"""How often the data checks are right, and what they cost."""
