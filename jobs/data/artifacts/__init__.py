"""The features that a run keeps: to read new rows with, and for a later run to start from."""
