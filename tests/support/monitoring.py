"""A journal that tests publish to, an HTTP receiver, and the real Prometheus programs, on loopback."""

import json
import re
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import urlencode
from urllib.request import Request, urlopen

import yaml
from prometheus_client.parser import text_string_to_metric_families

from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.common.settings import MonitorSettings
from evenkeel.monitor.exporters.observers import observed
from evenkeel.monitor.journal import events
from evenkeel.monitor.journal.writer import Journal
from support.processes import free_port, program, wait_until_ready

DEPLOY = Path(__file__).parents[2] / "deploy"
AWKWARD_NAME = 'a/b "c" \\n <!channel> & é\n{x}+'


def window(first: int, last: int, ranks: int = 2, **fields: Any) -> events.Steps:
    """Rank r has the loss 0.5 + r. A step takes 0.1 s: 0.01 for data, 0.06 to compute, 0.03 waiting."""
    steps, losses = last - first + 1, [0.5 + rank for rank in range(ranks)]
    defaults = {
        "seconds": 0.1 * steps,
        "examples": 100 * steps,
        "learning_rate": 0.002,
        **dict.fromkeys(("loss_min", "loss_mean", "loss_max"), losses),
        **dict.fromkeys(("gradient_norm_mean", "gradient_norm_max"), [3.0] * ranks),
        "data_seconds": [0.01 * steps] * ranks,
        "compute_seconds": [0.06 * steps] * ranks,
        "wait_seconds": [0.03 * steps] * ranks,
        "memory_bytes": [2**30] * ranks,
        "exchanged_bytes": [1000 * steps * (1 + rank) for rank in range(ranks)],
        "thresholds": {"loss_spike": 4.0, "gradient_spike": 300.0},
    }
    return events.Steps(first=first, last=last, **defaults | fields)


def rollback(step: int, restored_step: int, **fields: Any) -> events.Incident:
    defaults = {"cause": "divergence", "action": "rollback", "tensor": "loss", "message": "The loss jumped."}
    return events.Incident(step=step, restored_step=restored_step, **defaults | fields)


def ended(state: Any = "finished", **fields: Any) -> events.Ended:
    return events.Ended(state=state, exit_status=0 if state == "finished" else 3, **fields)


def finding(kind: Any = "scale", **fields: Any) -> events.DataFinding:
    message = "price: median 20.1 in the parent, 2,010 from 12.csv on: 100 times"
    defaults = {"column": "price", "file": "12.csv", "files": ["12.csv", "13.csv"], "message": message}
    return events.DataFinding(kind=kind, **defaults | fields)


def data_checked(*findings: events.DataFinding, **fields: Any) -> events.DataChecked:
    defaults = {
        "reference": "runs/day-2",
        "features": {
            "price": events.FeatureStats(missing_ratio=0.25, drift=0.6),
            "item": events.FeatureStats(missing_ratio=0, unknown_ratio=0.125, drift=0.03),
        },
        "files": [
            events.FileStats(
                file=f"{hour}.csv", rows=500, label_rate=0.2, drift={"price": drift, "item": 0.03}
            )
            for hour, drift in ((11, 0.02), (12, 0.9), (13, 0.8))
        ],
    }
    return events.DataChecked(findings=list(findings), **defaults | fields)


def rejected_on_data() -> events.Ended:
    gate = events.Gate(name="accept.data", passed=False, value=1, limit=0, message="1 data finding")
    return events.Ended(
        state="rejected", exit_status=5, step=0, message="accept.data: 1 data finding", gates=[gate]
    )


class Samples:
    def __init__(self, text: str) -> None:
        self.text = text
        self.all = [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def values(self, name: str, **labels: str) -> list[float]:
        named = [sample for sample in self.all if sample.name == f"evenkeel_{name}"]
        return [sample.value for sample in named if labels.items() <= sample.labels.items()]


def get(url: str, headers: dict[str, str] | None = None) -> str:
    with urlopen(Request(url, headers=headers or {}), timeout=30) as response:
        return response.read().decode()


@dataclass
class Run:
    journal: Journal
    url: str | None

    def publish(self, *new_events: events.Event) -> None:
        for event in new_events:
            self.journal.publish(event)

    def scrape(self) -> Samples:
        return Samples(get(f"{self.url}/metrics"))


@contextmanager
def running(path: Path, name: str = "clicks", step: int | None = 0, **sections: Any) -> Iterator[Run]:
    """A two-rank run at `step`, observed as its launcher would. The same path again resumes.

    With no `step`, its ranks have not started.
    """
    folder = RunFolder(path)
    with folder.held():
        journal = Journal(folder)
        journal.publish(events.Launched(name=name, ranks=2, engine="mpi"))
        sections["metrics"] = {"last_scrape_seconds": 0, "tensorboard": False} | sections.get("metrics", {})
        try:
            with observed(journal, MonitorSettings.model_validate(sections)) as url:
                hosts = ["node0", "node1"]
                if step is not None:
                    journal.publish(
                        events.Training(
                            step=step,
                            last_step=1000,
                            hosts=hosts,
                            learning_rate=0.002,
                            table_bytes=[2**20] * len(hosts),
                        )
                    )
                yield Run(journal, url)
        finally:
            journal.close()


@dataclass
class Post:
    path: str
    headers: dict[str, str]
    body: Any


class Inbox(ThreadingHTTPServer):
    """Answers with `statuses` in turn, then with 200. While `is_open` is clear, it hangs."""

    def __init__(self, *statuses: int) -> None:
        super().__init__(("127.0.0.1", 0), _InboxHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.statuses = list(statuses)
        self.posts: list[Post] = []
        self.is_open = threading.Event()
        self.is_open.set()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    @property
    def bodies(self) -> list[Any]:
        return [post.body for post in self.posts]

    def __exit__(self, *failure: object) -> None:
        self.is_open.set()
        self.shutdown()
        self.server_close()


class _InboxHandler(BaseHTTPRequestHandler):
    server: Inbox

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        is_json = self.headers["Content-Type"] == "application/json"
        self.server.posts.append(Post(self.path, dict(self.headers), json.loads(body) if is_json else body))
        self.server.is_open.wait()
        with suppress(OSError):
            self.send_response(self.server.statuses.pop(0) if self.server.statuses else 200)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

    do_PUT = do_GET = do_POST

    def log_message(self, *args: Any) -> None:
        pass


def _prometheus_program(name: str) -> str:
    """Debian puts `prometheus-` before the names of Alertmanager and the Pushgateway."""
    return program(name, f"prometheus-{name}")


def tool(name: str, *arguments: object, text: str | None = None) -> str:
    command = [_prometheus_program(name), *map(str, arguments)]
    done = subprocess.run(command, input=text, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@contextmanager
def service(name: str, home: Path, *flags: str) -> Iterator[str]:
    """Yields the program's URL once it is ready."""
    address, log = f"127.0.0.1:{free_port()}", home / f"{name}.log"
    with log.open("w") as output:
        command = [_prometheus_program(name), f"--web.listen-address={address}", *flags]
        process = subprocess.Popen(command, cwd=home, stdout=output, stderr=output)

    def is_ready() -> bool:
        with suppress(OSError):
            get(f"http://{address}/-/ready")
            return True
        return False

    try:
        wait_until_ready(is_ready, log, process)
        yield f"http://{address}"
    finally:
        process.kill()
        process.wait()


@contextmanager
def alertmanager(home: Path, inbox: Inbox, resolve_timeout: str = "5m") -> Iterator[str]:
    """The shipped configuration, with short waits, and `inbox` behind both receivers."""
    config = yaml.safe_load((DEPLOY / "alertmanager/alertmanager.yml").read_text())
    config["global"]["resolve_timeout"] = resolve_timeout
    config["route"] |= {"group_wait": "300ms", "group_interval": "300ms"}
    for receiver in config["receivers"]:
        receiver["webhook_configs"] = [{"url": f"{inbox.url}/{receiver['name']}", "send_resolved": True}]
    (home / "alertmanager.yml").write_text(yaml.safe_dump(config))
    flags = ("--config.file=alertmanager.yml", "--storage.path=alertmanager", "--cluster.listen-address=")
    with service("alertmanager", home, *flags) as url:
        yield url


def notified(inbox: Inbox, status: str, **labels: str) -> list[dict[str, Any]]:
    """The alerts with these labels that Alertmanager has passed on, each with its receiver's name."""
    alerts = [alert | {"receiver": body["receiver"]} for body in inbox.bodies for alert in body["alerts"]]
    return [one for one in alerts if one["status"] == status and labels.items() <= one["labels"].items()]


@contextmanager
def prometheus(home: Path, alertmanager_url: str) -> Iterator[str]:
    """The shipped configuration, which finds runs in `home/runs`. A minute of its rules takes a second."""
    folder = home / "deploy/prometheus"
    folder.mkdir(parents=True)
    (home / "runs/.targets").mkdir(parents=True, exist_ok=True)
    rules = (DEPLOY / "prometheus/rules.yml").read_text()
    (folder / "rules.yml").write_text(re.sub(r"\b(\d+)m\b", r"\1s", rules).replace(" * 60", ""))
    config = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "500ms", "evaluation_interval": "250ms"}
    config["alerting"]["alertmanagers"][0]["static_configs"][0]["targets"] = [
        alertmanager_url[len("http://") :]
    ]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    flags = (f"--config.file={folder}/prometheus.yml", "--storage.tsdb.path=tsdb")
    with service("prometheus", home, *flags, "--rules.alert.resend-delay=500ms") as url:
        yield url


def query(prometheus_url: str, expression: str, **parameters: object) -> list[dict[str, Any]]:
    """An instant query; with `start`, `end` and `step`, a range query."""
    kind = "query_range" if parameters else "query"
    answer = get(f"{prometheus_url}/api/v1/{kind}?{urlencode({'query': expression, **parameters})}")
    return json.loads(answer)["data"]["result"]
