"""Opens new rows from a path or from columns, as the commands do."""

from pathlib import Path

from evenkeel.jobs.data.artifacts import new_rows as loading
from evenkeel.jobs.data.artifacts.inputs import file_inputs, memory_input
from evenkeel.jobs.data.artifacts.read_options import ReadOptions


def new_rows(stored, job, given, overrides=None, labels=False, **options):
    if isinstance(given, Path):
        wanted = loading.model_columns(stored, job)
        inputs = file_inputs(given, ReadOptions(job, wanted, overrides or {}, labels))
    else:
        inputs = [memory_input({k: v if isinstance(v, list) else [v] for k, v in given.items()})]
    return loading.new_rows(stored, job, inputs, labels=labels, **options)
