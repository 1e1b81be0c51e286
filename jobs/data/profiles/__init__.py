"""Summaries of columns that take a fixed amount of memory, and can be merged over any number of files."""
