"""`evenkeel watch` and `evenkeel report`: the page of any run folder, served or as one file."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from evenkeel.launcher.commands import options
from evenkeel.monitor.common.errors import InputError, writing_to
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.common.storage import write_text_atomically


def watch(
    run: options.Run,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="The address to listen on. The page has no login.")
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="N", help="The port to listen on. 0 takes a free one.")
    ] = 0,
) -> None:
    """Serve a run's live page for a browser.

    It prints the page's address, and serves it until you press Ctrl-C. The run may be live or ended, and is not
    affected.

    \b
    Examples:
      evenkeel watch runs/clicks --port 8080
    """
    from evenkeel.monitor.exporters.page_server import PageServer
    from evenkeel.monitor.page.document import render_live_page

    folder = RunFolder.existing(run)
    # It is built now, so that a broken installation is reported here and not in the browser.
    render_live_page()
    with PageServer(folder, host, port) as server, suppress(KeyboardInterrupt):
        print(f"Watching {run} at {server.url} (Ctrl-C ends this, not the run)", flush=True)
        server.serve_forever()


def report(
    run: options.Run,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help="The HTML file to write.", show_default="RUN-report.html"
        ),
    ] = None,
) -> None:
    """Write a run's page as one HTML file.

    The file needs no server and no network.

    \b
    Examples:
      evenkeel report runs/clicks -o report.html
    """
    from evenkeel.launcher.runs.report_path import check_report_path
    from evenkeel.monitor.page.document import render_report

    folder = RunFolder.existing(run)
    output = output or Path(f"{run.resolve().name}-report.html")
    with writing_to(output):
        check_report_path(output, folder)
    try:
        document = render_report(folder)
    except OSError as error:
        raise InputError(f"{error.filename or run} cannot be read: {error.strerror}.") from None
    with writing_to(output):
        if output.exists() and not output.is_file():
            # A pipe or a device must not be replaced by a file.
            output.write_text(document, encoding="utf-8")
        else:
            write_text_atomically(output.resolve(), document)
    print(f"Wrote {output}")
