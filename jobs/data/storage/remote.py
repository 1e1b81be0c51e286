"""Files on S3, Google Cloud Storage and HDFS. Every request is retried, and a failure is an `InputError`."""

import io
import os
import secrets
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import pyarrow.fs

from evenkeel.jobs.data.storage.retries import with_retries

T = TypeVar("T")

_READ_BYTES, _COPY_BYTES = 1 << 20, 1 << 24
# S3 moves an object by copying it in one request, which it refuses above this size.
_MAX_MOVED_BYTES = 5 << 30


@dataclass(frozen=True)
class RemotePath:
    """The URL of an object or a folder, with the methods of `pathlib.Path` that name a file."""

    root: str
    """The scheme with the bucket or the host, as in `s3://logs`."""
    parts: tuple[str, ...] = ()

    @classmethod
    def parse(cls, url: str) -> "RemotePath":
        """`url` must come from `normalize_url`."""
        scheme, _, authority, *parts = url.split("/")
        return cls(f"{scheme}//{authority}", tuple(parts))

    def __str__(self) -> str:
        return "/".join([self.root, *self.parts])

    def __truediv__(self, name: str) -> "RemotePath":
        return RemotePath(self.root, (*self.parts, *name.split("/")))

    @property
    def name(self) -> str:
        return self.parts[-1] if self.parts else ""

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> "RemotePath":
        return RemotePath(self.root, self.parts[:-1])

    @property
    def parents(self) -> list["RemotePath"]:
        return [RemotePath(self.root, self.parts[:n]) for n in reversed(range(len(self.parts)))]

    def resolve(self) -> "RemotePath":
        return self

    @property
    def endpoint(self) -> str | None:
        """The address of an S3 server that is not Amazon's."""
        named = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        return named if named and self.root.startswith("s3:") else None

    def info(self) -> "pyarrow.fs.FileInfo":
        return self._request("read", lambda store, path: store.get_file_info(path))

    def list_folder(self) -> list["pyarrow.fs.FileInfo"]:
        """List the folder's own files and folders. PyArrow asks for as many pages as there are."""
        selector = partial(pyarrow.fs.FileSelector, allow_not_found=True)
        return self._request("listed", lambda store, path: list(store.get_file_info(selector(path))))

    def open(self, mode: str = "rb") -> io.BufferedReader:
        """Open the object for reading. Only the ranges that are read are fetched."""
        file = self._request("read", lambda store, path: store.open_input_file(path))
        return io.BufferedReader(_RangeReader(self, file), _READ_BYTES)

    def download(self, target: Path) -> None:
        with self.open() as source, target.open("wb") as copy:
            while block := source.read(_COPY_BYTES):
                copy.write(block)

    def delete(self) -> None:
        def request(store: Any, path: str) -> None:
            with suppress(FileNotFoundError):
                store.delete_file(path)

        self._request("deleted", request)

    def _upload(self, source: Path) -> None:
        def request(store: Any, path: str) -> None:
            if self.root.startswith("hdfs:"):
                store.create_dir(self.parent._path)
            with source.open("rb") as file, store.open_output_stream(path, compression=None) as stream:
                stream.upload(file, _COPY_BYTES)

        self._request("written", request)

    def _replace_with(self, source: "RemotePath") -> None:
        def request(store: Any, path: str) -> None:
            # An earlier attempt may have moved the file, and then lost the store's answer.
            if store.get_file_info(source._path).is_file or not store.get_file_info(path).is_file:
                store.move(source._path, path)

        self._request("written", request)

    @property
    def _path(self) -> str:
        scheme, _, bucket = self.root.partition("://")
        return "/" + "/".join(self.parts) if scheme == "hdfs" else "/".join([bucket, *self.parts])

    def _request(self, action: str, request: Callable[[Any, str], T]) -> T:
        return with_retries(self, action, lambda: request(_connect(self.root, self.endpoint), self._path))


def upload(files: Mapping[RemotePath, Path], outdated: Iterable[RemotePath] = ()) -> None:
    """Upload local files under hidden names, delete the outdated ones, and then give the files their names, in order.

    An upload that is interrupted thus leaves neither a cut-off file nor a gap where the earlier one was.
    """
    hidden = {
        target: target.parent / f".{target.name}.{secrets.token_hex(4)}.partial"
        for target, source in files.items()
        if source.stat().st_size <= _MAX_MOVED_BYTES
    }
    for target, staged in hidden.items():
        staged._upload(files[target])
    for path in outdated:
        path.delete()
    for target, source in files.items():
        if target in hidden:
            target._replace_with(hidden[target])
        else:
            target._upload(source)


@cache
def _connect(root: str, endpoint: str | None) -> "pyarrow.fs.FileSystem":
    """Each client finds its credentials by itself, so they never pass through Evenkeel."""
    if not root.startswith("s3:"):
        return pyarrow.fs.FileSystem.from_uri(f"{root}/")[0]
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    if not endpoint:
        region = pyarrow.fs.resolve_s3_region(root.removeprefix("s3://"))
    return pyarrow.fs.S3FileSystem(
        endpoint_override=endpoint, region=region or "us-east-1", connect_timeout=10, request_timeout=60
    )


class _RangeReader(io.RawIOBase):
    """Makes each read a request of its own, so that a download goes on from where it failed."""

    def __init__(self, path: RemotePath, file: Any) -> None:
        self._path, self._file, self._position = path, file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._file.size())[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        if (size := min(len(buffer), self._file.size() - self._position)) <= 0:
            return 0
        block = with_retries(self._path, "read", lambda: self._file.read_at(size, self._position))
        buffer[: len(block)] = block
        self._position += len(block)
        return len(block)

    def close(self) -> None:
        self._file.close()
        super().close()
