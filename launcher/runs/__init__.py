"""The life cycle of a run folder: planning, opening, warm starts, rewinding and acceptance gates."""
