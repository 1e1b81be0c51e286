"""Whether a source has all the files that its job demands, so that a missing hour is an error."""

from pathlib import Path

from evenkeel.jobs.data.files import expand_glob
from evenkeel.jobs.spec.data import Files
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.formatting import counted, list_rows


def refuse_incomplete(source: Files, paths: list[Path]) -> None:
    """`paths` are the source's matches."""
    patterns = ", ".join(source.files)
    if source.marker:
        # A folder with no file yet is found by the pattern alone. `**` also passes through folders of folders.
        above = [Path(own).parent for own in source.files if not Path(own).exists() and "**" not in own]
        folders = {path.parent for path in paths} | {
            f for own in above for f in expand_glob(own) if f.is_dir()
        }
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
