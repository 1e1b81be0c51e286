"""One request to a URL that may hold a secret, which no error quotes.

It uses the standard library, because urllib3 and the clients built on it write URLs to their own logs.
"""

import base64
import ssl
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError, URLError
from urllib.parse import unquote_to_bytes, urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener

_TIMEOUT_SECONDS = 10.0
_TRY_AGAIN_STATUSES = (408, 429)


class NotDelivered(Exception):
    def __init__(self, reason: str, *, is_final: bool = False, retry_after: float = 0.0) -> None:
        super().__init__(reason)
        self.is_final = is_final
        self.retry_after = retry_after


class _NoRedirects(HTTPRedirectHandler):
    def redirect_request(self, *args: Any, **kwargs: Any) -> None:
        """Following one would turn a POST into a GET, and hand the password to another host."""


def send(url: str, body: bytes, content_type: str, *, method: str = "POST", path: str = "") -> None:
    """A user and password in the URL are sent as basic authentication. Raises `NotDelivered`."""
    parts = urlsplit(url)
    login, _, host = parts.netloc.rpartition("@")
    headers = {"Content-Type": content_type, "User-Agent": "evenkeel"}
    if login:
        pair = unquote_to_bytes(login if ":" in login else f"{login}:")
        headers["Authorization"] = f"Basic {base64.b64encode(pair).decode()}"
    if path:
        parts = parts._replace(path=parts.path.rstrip("/").removesuffix(path) + path)
    try:
        request = Request(parts._replace(netloc=host).geturl(), body, headers, method=method)
        build_opener(_NoRedirects).open(request, timeout=_TIMEOUT_SECONDS).close()
    except HTTPError as refusal:
        refusal.close()
        asked = refusal.headers.get("Retry-After", "")
        raise NotDelivered(
            f"it answered with status {refusal.code}",
            is_final=refusal.code < 500 and refusal.code not in _TRY_AGAIN_STATUSES,
            retry_after=float(asked) if asked.isdecimal() else 0.0,
        ) from None
    except (OSError, HTTPException, ValueError) as error:
        raise NotDelivered(_reason(error.reason if isinstance(error, URLError) else error)) from None


def _reason(error: object) -> str:
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({error.reason})"
    if isinstance(error, TimeoutError):
        return "it did not answer in time"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return f"the request failed ({type(error).__name__})"
