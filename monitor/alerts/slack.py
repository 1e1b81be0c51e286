"""Alerts as messages for Slack's incoming webhooks."""

from html import escape

from evenkeel.monitor.alerts.alert import Alert, Receiver
from evenkeel.monitor.common.settings import AlertSettings

# Slack splits messages that are much longer.
_MAX_CHARACTERS = 3000


def render(alert: Alert, settings: AlertSettings) -> dict[str, object]:
    if alert.resolved_at is None:
        text = f"[{alert.severity}] {alert.summary}\n{alert.message}\nRun folder: {alert.origin.folder}"
    elif alert.name == "EvenkeelDataFinding":
        text = f"[resolved] The findings are gone or waived. Before: {alert.summary}"
    else:
        text = f"[resolved] {alert.origin.run} is healthy again. Before: {alert.summary}"
    if len(text) > _MAX_CHARACTERS:
        # The end is kept because a traceback has its error there.
        text = f"{text[: _MAX_CHARACTERS // 2]}\n…\n{text[-_MAX_CHARACTERS // 2 :]}"
    # Names come from the user's data: `<!channel>` must ping nobody, and `user_id_*` is not italics.
    return {"text": escape(text, quote=False), "mrkdwn": False, "unfurl_links": False}


RECEIVER = Receiver(render=render)
