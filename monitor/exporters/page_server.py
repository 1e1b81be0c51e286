"""The server of `evenkeel watch`, which serves the page of a run folder that it does not write."""

from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.exporters.wsgi_server import QuietServer
from evenkeel.monitor.page.app import PageApp
from evenkeel.monitor.page.journal_follower import JournalFollower


class PageServer(QuietServer):
    """The constructor binds the port, and `serve_forever` answers requests."""

    def __init__(self, folder: RunFolder, host: str, port: int) -> None:
        try:
            super().__init__(host, port)
        except (OSError, UnicodeError) as error:
            reason = getattr(error, "strerror", "not a host name")
            raise InputError(
                f"Cannot listen on {host!r}, port {port}: {reason}. Pass another --host or --port."
            ) from None
        self.set_app(PageApp(JournalFollower(folder)))
        self.url = f"http://{self.address}/"
