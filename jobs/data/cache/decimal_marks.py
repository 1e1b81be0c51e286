"""Refuses a number such as 1.234 in a column that has decimal commas in another chunk or file.

Each chunk is parsed alone, so one without a comma would take a thousands separator for a decimal point.
"""

from collections.abc import Collection

from evenkeel.jobs.data.cache.parts import CachedFile
from evenkeel.monitor.common.errors import InputError


def check_decimal_marks(files: Collection[CachedFile], in_training: Collection[str]) -> None:
    """Raise `InputError` if such a number may be misread. `in_training` has the training columns with commas.

    A file whose own cells show a decimal point may differ from the other files.
    """
    with_commas = {name: file for file in files for name in find_comma_columns([file])}
    for file in files:
        for name, found in file.mark_examples.items():
            if "ambiguous" not in found or ("point" in found and "comma" not in found):
                continue
            if other := file if "comma" in found else with_commas.get(name):
                line, cell = other.mark_examples[name]["comma"]
                reason = f"line {line} of {other.path} has {cell!r}"
            elif name in in_training:
                reason = "the training files have decimal commas"
            else:
                continue
            line, cell = found["ambiguous"]
            raise InputError(
                f"{file.path}, line {line}, column {name}: {cell!r} can be read in two ways, since {reason}. "
                "Set the source's `decimal` to ',' or '.'."
            )


def find_comma_columns(files: Collection[CachedFile]) -> list[str]:
    """Return the columns in which a file shows a decimal comma, and no decimal point."""
    examples = (pair for file in files for pair in file.mark_examples.items())
    return sorted({name for name, found in examples if "comma" in found and "point" not in found})
