"""Two hosts made of namespaces, which share nothing but an S3 server."""

import os

import pytest

from support.cluster import INTERFACE, hosts_named
from support.common import EVENKEEL, evenkeel, summary_of
from support.data import classifier, job_file
from support.lake import SECRET_KEY, click_log, s3_server, write_partitioned
from support.processes import finish, running, while_alive

pytestmark = pytest.mark.long


def test_two_hosts_train_from_s3_through_an_outage(tmp_path):
    own = tmp_path / "first-host-only"
    own.mkdir()
    table = write_partitioned(own / "clicks", click_log(rows=200))
    job = job_file(own, train="s3://logs/clicks", model=classifier({"item": "id", "dt": "id"}, layers=[]))
    options = ["-n", 2, "--set", "train.max_steps=20", "--set", "train.batch_size=64"]
    with (
        hosts_named(tmp_path / "net", "alpha", "beta") as hosts,
        s3_server(tmp_path / "s3", under=hosts.on("alpha"), address="10.77.0.1") as server,
    ):
        hosts.hide("beta", own)
        server.upload(table, "clicks")
        environment = os.environ | server.environment | {"EVENKEEL_CACHE": str(own / "cache")}
        cluster = f"cluster={{hosts: 'alpha,beta', ssh: '{hosts.agent}', interface: {INTERFACE}}}"
        command = [
            *hosts.on("alpha"),
            EVENKEEL,
            "run",
            job,
            "--run-dir",
            own / "run",
            *options,
            "--set",
            cluster,
        ]
        with running(command, env=environment) as launcher:
            # The launcher has read the data by now, and the second host, with a cache of its own, has not.
            while_alive(launcher, (own / "run/identity.json").exists)
            server.stop()
            log = own / "run/logs/rank-1.log"
            while_alive(launcher, lambda: log.exists() and "Trying again" in log.read_text())
            server.start()
            output = finish(launcher)
    evenkeel("run", job, "--run-dir", tmp_path / "local", *options, "--set", f"data.train={table}")
    summary = summary_of(own / "run")
    assert summary["weights_sha256"] == summary_of(tmp_path / "local")["weights_sha256"]
    assert summary["restarts"] == 0 and SECRET_KEY not in output
    assert not any(SECRET_KEY.encode() in path.read_bytes() for path in own.rglob("*") if path.is_file())
