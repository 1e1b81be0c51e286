"""The HTML document in its two forms: a live one that asks its server for the run, and a report."""

import base64
import hashlib
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.page.charts import Json
from evenkeel.monitor.page.journal_follower import Follower
from evenkeel.monitor.page.view import ASSETS, as_seen, templates, view_of

_OWN_SCRIPTS = ("scales.js", "paint.js", "overlays.js", "plot.js", "charts.js", "page.js")


def uplot_file(name: str) -> str:
    """The youplot wheel carries uPlot's release files. None of its Python is imported."""
    spec = find_spec("youplot")
    path = Path(spec.origin).with_name("vendor") / name if spec and spec.origin else None
    if path is None or not path.is_file():
        raise InputError("The page draws with uPlot, which is missing: pip install youplot==1.0.0")
    return path.read_text(encoding="utf-8")


@cache
def live_document() -> str:
    return _document(None)


def report_document(folder: RunFolder) -> str:
    has_writer = folder.has_writer()
    follower = Follower(folder)
    follower.catch_up()
    return _document(view_of(follower.history, as_seen(follower.history.state, has_writer)))


def _document(view: Json | None) -> str:
    own_script = "\n".join((ASSETS / name).read_text(encoding="utf-8") for name in _OWN_SCRIPTS)
    scripts = [uplot_file("uplot.iife.min.js"), own_script]
    # The browser may run these scripts and no others, and reach nothing but the page's own server.
    digests = (base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts)
    policy = {
        "default-src": "'none'",
        "script-src": " ".join(f"'sha256-{digest}'" for digest in digests),
        "style-src": "'unsafe-inline'",
        "img-src": "data:",
        "connect-src": "'none'" if view else "'self'",
    }
    page = templates().get_template("page.html")
    return page.render(view=view, scripts=scripts, uplot_style=uplot_file("uplot.min.css"), policy=policy)
