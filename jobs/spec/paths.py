"""The paths and URLs of a job file and of the command line."""

import os
import re
from pathlib import Path
from typing import Annotated
from urllib.parse import unquote

from pydantic import AfterValidator, Field, ValidationInfo

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://([^/]*)(.*)", re.DOTALL)
# Hadoop's names for S3 are what people copy from their Spark jobs.
_SCHEMES = {"s3": "s3", "s3a": "s3", "s3n": "s3", "gs": "gs", "gcs": "gs", "hdfs": "hdfs"}


def is_url(text: str) -> bool:
    return bool(_URL.match(text))


def expand_home(path: str) -> Path:
    """Expand a leading `~`. Unlike `Path.expanduser`, this accepts a name such as `~$book.xlsx`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def normalize_url(text: str) -> str:
    """Return a URL in its one spelling, a `file://` URL as a path, and a path as it is.

    Raise `ValueError` for a URL that cannot be used. The message never quotes it, since it may hold a secret.
    """
    if not (url := _URL.match(text)):
        return text
    scheme, authority, path = url[1].lower(), url[2], url[3]
    if scheme == "file" and authority in ("", "localhost"):
        return unquote(path)
    if scheme not in _SCHEMES:
        raise ValueError(f"{scheme}:// is not supported; use a path, or s3://, gs:// or hdfs://")
    has_credentials = "@" in authority or (":" in authority and scheme != "hdfs")
    if has_credentials or re.search(r"\?[\w-]+=", text):
        raise ValueError(
            "a URL cannot hold credentials, a port or options, since it is stored with the run; "
            "set them in the environment, as in AWS_ACCESS_KEY_ID and AWS_ENDPOINT_URL"
        )
    if not re.fullmatch(r"([\w.-]+(:\d{1,5})?)?" if scheme == "hdfs" else r"[\w.-]+", authority):
        raise ValueError(f"{scheme}:// must be followed by the name of a bucket or, for HDFS, a host")
    parts = [part for part in path.split("/") if part]
    if {".", ".."} & set(parts):
        raise ValueError("a URL cannot hold `.` or `..`")
    return "/".join([f"{_SCHEMES[scheme]}://{authority}", *parts])


def _resolve_data_path(path: str, info: ValidationInfo) -> str:
    folder: Path = (info.context or {}).get("folder", Path.cwd())
    path = normalize_url(path)
    return path if is_url(path) else str(folder / expand_home(path))


def _resolve_local_path(path: str, info: ValidationInfo) -> str:
    if is_url(resolved := _resolve_data_path(path, info)):
        raise ValueError("this must be a local path; only data, outputs and exports can be URLs")
    return resolved


_Text = Annotated[str, Field(min_length=1, pattern="^[^\x00]*$")]
JobPath = Annotated[_Text, AfterValidator(_resolve_local_path)]
DataPath = Annotated[_Text, AfterValidator(_resolve_data_path)]
