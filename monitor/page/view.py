"""A snapshot of a run for the page: its text as HTML panels, escaped by Jinja2, and its charts as numbers."""

import shlex
from collections.abc import Sequence
from pathlib import Path

import jinja2

from evenkeel.monitor.common.formatting import counted, list_rows
from evenkeel.monitor.common.metric_names import display_name
from evenkeel.monitor.journal.events import Confusion, Evaluated
from evenkeel.monitor.journal.run_state import RunState
from evenkeel.monitor.page import formatting
from evenkeel.monitor.page.charts import MAX_INCIDENTS, Json, build_chart_data, probability_curves
from evenkeel.monitor.page.files import build_file_data
from evenkeel.monitor.page.gates import build_gate_rows
from evenkeel.monitor.page.history import History
from evenkeel.monitor.page.metrics import build_metric_rows, build_slice_rows
from evenkeel.monitor.page.ranks import build_rank_rows

ASSETS = Path(__file__).with_name("assets")

_PANELS = ("heading", "tiles", "findings", "gates", "incidents", "evaluation", "ranks", "checkpoints")
_MAX_CLASSES = 12
_FILTERS = (
    formatting.compact,
    counted,
    list_rows,
    formatting.duration,
    formatting.utc_time,
    formatting.number,
    formatting.metric_value,
    formatting.share,
    formatting.size,
    formatting.without_evidence,
    display_name,
)

TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(ASSETS),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
TEMPLATES.filters.update({formatter.__name__: formatter for formatter in _FILTERS})


def _confusion_matrices(evaluation: Evaluated) -> dict[str, Confusion]:
    """Return each set's confusion matrix. A script's comes from its curve, and a ranking model has none."""
    from_curves = {
        name: Confusion(
            classes=["0", "1"],
            weights=[[c.true_negatives, c.false_positives], [c.false_negatives, c.true_positives]],
        )
        for name, c in probability_curves(evaluation).items()
    }
    found = from_curves | evaluation.confusions
    return {name: own for name, own in found.items() if len(own.classes) <= _MAX_CLASSES}


def build_view(
    history: History, state: RunState, requested_ranks: Sequence[int] = (), *, with_files: bool = True
) -> Json:
    """Return the view. The charts by file can be large and rarely change, so a page that has them gets none."""
    window, status = state.standing_window, state.status
    losses = [loss for loss in window.loss_mean if loss is not None] if window else []
    context = {
        "state": state,
        "history": history,
        "losses": losses,
        "status": status,
        "rank_rows": build_rank_rows(state),
        "gate_rows": build_gate_rows(state),
        "metric_rows": build_metric_rows(state),
        "slice_rows": build_slice_rows(state),
        "metric_title": formatting.title(history.score_name),
        "confusions": _confusion_matrices(state.evaluation) if state.evaluation else {},
        "max_incidents": MAX_INCIDENTS,
    }
    return {
        "name": state.name or "Run",
        "folder": state.folder,
        "state": state.state,
        "status": status.name,
        "status_command": shlex.join(["evenkeel", "status", state.folder]),
        "is_rejected_untrained": state.is_rejected_untrained,
        "panels": {name: TEMPLATES.get_template(f"{name}.html").render(context) for name in _PANELS},
        "charts": build_chart_data(history, state, requested_ranks),
        **({"files": build_file_data(history.data_check)} if with_files else {}),
    }
