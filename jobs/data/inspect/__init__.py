"""Inspects data: drafts a job for `evenkeel init`, and profiles one for `evenkeel check`."""
