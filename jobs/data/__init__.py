"""Turns the user's files into fixed-shape batches.

The layers, from the bottom up: `readers` parse files, `cache` stores their columns, `preprocessing` fits
vocabularies and transforms, `artifacts` keeps those with a run, and `dataset` puts it all together.
"""
