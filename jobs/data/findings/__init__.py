"""Finds data that is finite and wrong, by comparing column profiles. docs/data-checks.md describes each check.

`report.py` is the entry for a run, and `new_input.py` for `predict` and `evaluate`.
"""
