"""The columnar cache, into which each file is read once. Its entries depend on no vocabulary."""
