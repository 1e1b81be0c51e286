"""The files that Spark's Structured Streaming has committed. A failed batch leaves others beside them."""

import json
from urllib.parse import unquote

from evenkeel.jobs.data.storage.locations import Location, list_folder
from evenkeel.monitor.common.errors import InputError

STREAM_LOG = "_spark_metadata"


def committed_names(root: Location) -> set[str]:
    """Return the files' names, which are unique. Their folders in the log are wrong once a table has moved."""
    logs = (entry.name for entry in list_folder(root / STREAM_LOG))
    batches = {int(number): name for name in logs if (number := name.removesuffix(".compact")).isdecimal()}
    # A compacted batch lists all that came before it.
    first = max((number for number, name in batches.items() if name.endswith(".compact")), default=0)
    names = set()
    for log in (root / STREAM_LOG / name for number, name in batches.items() if number >= first):
        with log.open("rb") as file:
            try:
                entries = [json.loads(line) for line in file.read().splitlines()[1:] if line]
                names |= {unquote(entry["path"].rpartition("/")[2]) for entry in entries}
            except (ValueError, KeyError, TypeError, AttributeError):
                raise InputError(f"{log} is not a log of Spark's Structured Streaming.") from None
    return names
