"""What a reader may do with a file, which need not be local."""

import io
from typing import Literal, Protocol


class Readable(Protocol):
    """A `DataFile` or a `Path`. As text, it is the name to use in messages."""

    @property
    def name(self) -> str: ...

    @property
    def suffix(self) -> str: ...

    @property
    def suffixes(self) -> list[str]: ...

    def open(self, mode: Literal["rb"]) -> io.BufferedReader: ...
