"""Finds the files of a source: named ones, those of a glob, and those of a folder, a partitioned or a Delta table."""

from evenkeel.jobs.data.files.data_file import DataFile, file_key
from evenkeel.jobs.data.files.listing import find_files

__all__ = ["DataFile", "file_key", "find_files"]
