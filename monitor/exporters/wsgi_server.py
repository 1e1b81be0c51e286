"""The small HTTP server under the metrics endpoint and `evenkeel watch`."""

import logging
import socket
from ipaddress import ip_address
from socketserver import TCPServer, ThreadingMixIn
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

_log = logging.getLogger("evenkeel")


class _QuietHandler(WSGIRequestHandler):
    # Browsers open spare connections and send nothing on them.
    timeout = 30

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing, since a page or a scraper sends a request about every second."""


class QuietServer(ThreadingMixIn, WSGIServer):
    """A threaded WSGI server that logs no requests. The constructor binds the port."""

    daemon_threads = True
    request_queue_size = 64
    timeout = 1

    def __init__(self, host: str, port: int) -> None:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        # Given the choice, as for `localhost`, take IPv4: a Prometheus in a container often has no IPv6.
        self.address_family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        super().__init__((str(address[0]), port), _QuietHandler)

    @property
    def address(self) -> str:
        """Return `host:port`, with the machine's host name if the server listens on every interface."""
        host = socket.gethostname() if ip_address(self.server_name).is_unspecified else self.server_name
        return f"[{host}]:{self.server_port}" if ":" in host else f"{host}:{self.server_port}"

    def server_bind(self) -> None:
        # The inherited method asks DNS for the host's full name, which can take seconds on a cluster.
        TCPServer.server_bind(self)
        self.server_name, self.server_port = self.socket.getsockname()[:2]
        self.setup_environ()

    def handle_error(self, request: Any, client_address: Any) -> None:
        _log.debug("A request failed.", exc_info=True)
