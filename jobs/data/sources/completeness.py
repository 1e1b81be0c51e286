"""Checks a source's `marker` and `min_files`, so that a missing hour of data is an error."""

from pathlib import Path

from evenkeel.jobs.data.files import expand_glob
from evenkeel.jobs.spec.data import Files
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.formatting import counted, list_rows


def refuse_incomplete(source: Files, paths: list[Path]) -> None:
    """Raise `InputError` if a marker is missing, or if `paths`, the source's matches, are too few."""
    patterns = ", ".join(source.files)
    if source.marker:
        # A folder with no file yet is found by the pattern alone. `**` also passes through folders of folders.
        globs = [Path(text) for text in source.files if not Path(text).exists() and "**" not in text]
        folders = {path.parent for path in paths}
        folders |= {found for pattern in globs for found in expand_glob(pattern.parent) if found.is_dir()}
        if unmarked := sorted(str(folder) for folder in folders if not (folder / source.marker).exists()):
            heading = f"{patterns} is not complete. There is no {source.marker} in:"
            raise InputError(
                "\n".join([heading, *list_rows(unmarked), "Run it again once the data is written."])
            )
    if source.min_files:
        empty = [path for path in paths if not path.stat().st_size]
        if len(paths) - len(empty) < source.min_files:
            found = counted(len(paths) - len(empty), "file")
            lines = [f"{patterns} gives {found}, and min_files asks for {source.min_files:,}."]
            raise InputError("\n".join(lines + list_rows([f"{path} is empty" for path in empty])))
