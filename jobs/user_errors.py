"""Reports an exception in the user's model file with the user's line, and without Evenkeel's frames."""

import linecache
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from evenkeel.monitor.common.errors import InputError

_MAX_MESSAGE_LINES = 12


@contextmanager
def reporting_user_errors(file: str | None) -> Iterator[None]:
    """Turn an exception into an `InputError` that points into `file`. A built-in model has no file."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        if file is None:
            raise
        raise InputError(_format_error(error, file)) from None


def _format_error(error: Exception, file: str) -> str:
    line = _find_line(error, file)
    text = error.msg if isinstance(error, SyntaxError) else str(error)
    # Keras adds colours, and TensorFlow puts a whole stack before the cause.
    text = re.sub(r'(?m)\x1b\[\d*m|^ *File ".*", line \d+, in .*$', "", text)
    lines = [part for part in text.splitlines() if part.strip()]
    message = f"{type(error).__name__}: " + "\n".join(lines[:_MAX_MESSAGE_LINES])
    if line is None:
        return f"{file}: {message}"
    return f"{file}, line {line}:\n    {linecache.getline(file, line).strip()}\n{message}"


def _find_line(error: BaseException | None, file: str) -> int | None:
    if error is None:
        return None
    if isinstance(error, SyntaxError) and str(error.filename) == file:
        return error.lineno
    lines = [
        line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == file
    ]
    # TensorFlow gives the place where a graph op was made only in the message.
    lines += map(int, re.findall(rf'File "{re.escape(file)}", line (\d+)', str(error)))
    return lines[-1] if lines else _find_line(error.__cause__ or error.__context__, file)
