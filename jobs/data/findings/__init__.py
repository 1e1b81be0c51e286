"""Finds data that is finite and wrong, by comparing column profiles. docs/reference/data-checks.md lists the checks.

`report.py` is the entry for a run, and `new_input.py` for `predict` and `evaluate`.
"""
