"""The run's one HTTP server: /metrics, and the live page on every other path."""

import errno
import logging
import socket
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from evenkeel.monitor.exporters.prometheus import CONTENT_TYPE, Exporter
from evenkeel.monitor.exporters.scrapes import ScrapeTracker
from evenkeel.monitor.exporters.wsgi_server import QuietServer

_log = logging.getLogger("evenkeel")


class Endpoint:
    """The constructor starts the server, and raises `OSError` if it can bind no port of `host`."""

    def __init__(self, host: str, port: int, exporter: Exporter, page: WSGIApplication | None) -> None:
        self.scrapes = ScrapeTracker()
        self._exporter = exporter
        self._page = page
        self._server = _bind(host, port)
        self.address = self._server.address
        self._server.set_app(self._route)
        self._is_closing = False
        self._thread = threading.Thread(target=self._serve, name="evenkeel-endpoint", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._is_closing = True
        # On Linux this wakes the waiting thread at once; elsewhere its time-out does.
        with suppress(OSError):
            self._server.socket.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._server.server_close()

    def _serve(self) -> None:
        while not self._is_closing:
            self._server.handle_request()

    def _route(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        if environ["PATH_INFO"] == "/metrics":
            return self._serve_metrics(environ, start_response)
        if self._page:
            return self._page(environ, start_response)
        start_response("404 Not Found", [("Content-Type", "text/plain")])
        return [b"The metrics are at /metrics.\n"]

    def _serve_metrics(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterator[bytes]:
        method = environ["REQUEST_METHOD"]
        if method not in ("GET", "HEAD"):
            start_response("405 Method Not Allowed", [("Allow", "GET, HEAD")])
            return
        text, has_ended = self._exporter.exposition()
        start_response("200 OK", [("Content-Type", CONTENT_TYPE), ("Content-Length", str(len(text)))])
        if method == "HEAD":
            return
        is_prometheus = "HTTP_X_PROMETHEUS_SCRAPE_TIMEOUT_SECONDS" in environ
        self.scrapes.record(is_prometheus=is_prometheus)
        yield text
        if has_ended:
            self.scrapes.record_final_scrape(is_prometheus=is_prometheus)


def _bind(host: str, port: int) -> QuietServer:
    try:
        return QuietServer(host, port)
    except OSError as error:
        if not port or error.errno not in (errno.EADDRINUSE, errno.EACCES):
            raise
        server = QuietServer(host, 0)
        _log.warning("Port %d: %s. Metrics are on port %d instead.", port, error.strerror, server.server_port)
        return server
