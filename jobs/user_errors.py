"""An exception in the user's model file, told by their line and without our frames."""

import linecache
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from evenkeel.monitor.common.errors import InputError

_MOST_MESSAGE_LINES = 12


@contextmanager
def blamed_on(file: str | None) -> Iterator[None]:
    """With no file, the model is ours and so is any error."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        if file is None:
            raise
        raise InputError(_told(error, file)) from None


def raise_unless_about_nan(error: Exception, file: str | None) -> None:
    """A model's own `check_numerics` must not end a run that the guard can save."""
    if not any(sign in str(error) for sign in ("had NaN", "had Inf")):
        with blamed_on(file):
            raise error


def _told(error: Exception, file: str) -> str:
    line = _line_of(error, file)
    text = error.msg if isinstance(error, SyntaxError) else str(error)
    lines = [part for part in re.sub(r"\x1b\[\d*m", "", text).splitlines() if part.strip()]
    told = f"{type(error).__name__}: " + "\n".join(lines[:_MOST_MESSAGE_LINES])
    if line is None:
        return f"{file}: {told}"
    return f"{file}, line {line}:\n    {linecache.getline(file, line).strip()}\n{told}"


def _line_of(error: BaseException | None, file: str) -> int | None:
    if error is None:
        return None
    if isinstance(error, SyntaxError) and str(error.filename) == file:
        return error.lineno
    lines = [
        line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == file
    ]
    # TensorFlow puts the place where a graph op was made into the message.
    lines += map(int, re.findall(rf'File "{re.escape(file)}", line (\d+)', str(error)))
    return lines[-1] if lines else _line_of(error.__cause__ or error.__context__, file)
