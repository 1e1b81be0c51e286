"""Each file, read once into a columnar cache that depends on no vocabulary."""
