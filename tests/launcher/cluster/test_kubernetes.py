"""Submitting to a real API server, whose Job controller makes the launcher's pods."""

import base64
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from pathlib import Path

import pytest
import yaml

from evenkeel.launcher.cluster import kubernetes
from evenkeel.launcher.cluster.kubernetes import job_status
from evenkeel.launcher.cluster.kubernetes.kubectl import Kubectl
from evenkeel.launcher.console.progress import Terminal
from evenkeel.monitor.common.errors import InputError
from support.cluster import submission
from support.common import EVENKEEL, ROOT
from support.kubernetes import Namespace, api_server
from support.processes import finish, running, wait_until

pytestmark = pytest.mark.long

EXAMPLE = ROOT / "deploy/kubernetes/job.yaml"
EVICTED = {"conditions": [{"type": "DisruptionTarget", "status": "True"}]}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("kubernetes")) as config, pytest.MonkeyPatch.context() as patch:
        patch.setenv("KUBECONFIG", str(config))
        patch.setenv("KUBECACHEDIR", str(config.parent / "cache"))
        yield config


@pytest.fixture
def space(config):
    return Namespace(config)


def submit(space, *overrides, run=None):
    mine = submission(EXAMPLE, run and Path(run), f"cluster.kubernetes.namespace={space.name}", *overrides)
    kubernetes.submit(mine, Terminal(sys.stderr), wait=False)


def outcome(space, name="clicks"):
    return job_status.find_outcome(Kubectl(space.name), space.get(f"mpijob/{name}"))


def test_the_pods_are_admitted_under_a_quota_and_restricted_with_a_patch(space):
    space.kubectl("create", "serviceaccount", "trainer")
    shared = {"serviceAccountName": "trainer", "tolerations": [{"key": "batch", "operator": "Exists"}]}
    patches = [
        f"cluster.kubernetes.pod_patch.spec.{key}={json.dumps(value)}" for key, value in shared.items()
    ]
    submit(
        space,
        *patches,
        "cluster.kubernetes.worker_patch.spec.nodeSelector.pool=gpu",
        "cluster.kubernetes.gpus_per_pod=2",
    )
    space.start("clicks")
    wait_until(lambda: space.launcher_pods("clicks"))
    pods = [pod["spec"] for pod in space.get("pods")]
    assert [pod.get("nodeSelector") for pod in pods] == [None, *[{"pool": "gpu"}] * 4]
    for pod in pods:
        assert (pod["serviceAccountName"], pod["imagePullSecrets"]) == ("trainer", [{"name": "registry"}])
        assert shared["tolerations"][0] in pod["tolerations"]
    assert space.get("quota/team")["status"]["used"]["requests.cpu"] == "65"

    # Both checks are in force: the same pod is refused without what each asks for.
    for key, refusal in (("resources", "failed quota"), ("securityContext", "violates PodSecurity")):
        container = {name: value for name, value in pods[0]["containers"][0].items() if name != key}
        bare = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "bare"}}
        assert (
            refusal
            in space.create(bare | {"spec": pods[0] | {"containers": [container]}}, check=False).stderr
        )


def test_a_misspelt_key_of_a_patch_is_refused(space):
    with pytest.raises(InputError, match=r"unknown field.*nodeSelecter"):
        submit(space, "cluster.kubernetes.pod_patch.spec.nodeSelecter.pool=gpu")


def test_the_launchers_own_status_is_the_outcome_and_its_pod_stays(space):
    statuses = {f"job-{status}": status for status in (2, 75, 137, 4)}

    def run(name):
        submit(space, f"name={name}", "ranks=1", "cluster.kubernetes.cpu=1", "cluster.kubernetes.memory=1Gi")
        # Kubernetes would wait for 70 s in all between four pods.
        space.kubectl(
            "patch", f"mpijob/{name}", "--type=merge", "--patch", '{"spec":{"runPolicy":{"backoffLimit":0}}}'
        )
        space.start(name)
        pod = space.end_launcher(name, statuses[name])
        space.kubectl("wait", "--for=condition=Failed", f"job/{name}-launcher")
        # Once a worker has been evicted, the operator gives that reason whatever becomes of the launcher.
        space.set_condition(name, "Failed", "MPIJobEvicted" if name == "job-4" else "BackoffLimitExceeded")
        found = outcome(space, name)
        assert f"logs {pod}\nits last words" in found.message
        assert "deletionTimestamp" not in space.get(f"pod/{pod}")["metadata"]
        return found.exit_status

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(run, statuses)) == [2, 75, 4, 4]


def test_wait_outlasts_an_evicted_worker_and_an_evicted_launcher_and_exits_as_the_run_did(space):
    command = [EVENKEEL, "submit", EXAMPLE, "--to", "kubernetes", "--wait"]
    with running([*command, "--set", f"cluster.kubernetes.namespace={space.name}"]) as waiting:
        assert waiting.stdout.readline() == "clicks\n"
        space.start("clicks")
        space.set_condition("clicks", "Failed", "MPIJobEvicted")
        first = space.end_launcher("clicks", 75, **EVICTED)
        assert outcome(space) is None
        second = space.end_launcher("clicks", 5)
        assert f"logs {second}" in finish(waiting, 5) and first != second


def test_a_worker_that_is_evicted_before_the_launcher_exists_ends_the_job(space):
    submit(space)
    space.set_condition("clicks", "Failed", "MPIJobEvicted")
    assert outcome(space).exit_status == 4


def test_wait_says_why_the_launchers_pod_is_refused(space, monkeypatch, capsys):
    submit(space, "cluster.kubernetes.launcher_patch.spec.containers=[{resources: null}]")
    space.start("clicks")
    wait_until(lambda: space.get("events", "--field-selector=reason=FailedCreate"))

    def polls():
        yield
        space.kubectl("delete", "mpijob/clicks")
        yield from repeat(None)

    monkeypatch.setattr(job_status, "poll_with_backoff", polls)
    found = job_status.wait_for_outcome(Kubectl(space.name), space.get("mpijob/clicks"), Terminal(sys.stderr))
    assert "failed quota: team" in capsys.readouterr().err
    assert (found.exit_status, found.message[:11]) == (4, "was deleted")


def test_a_nightly_job_replaces_the_one_that_ended_and_runs_beside_one_that_has_not(space, capsys):
    submit(space, run="runs/monday")
    space.start("clicks")
    with pytest.raises(InputError, match="clicks has not ended, and uses the same run folder"):
        submit(space, "name=other", run="/data/runs/monday")
    submit(space, run="runs/tuesday")
    space.end_launcher("clicks", 3)
    assert outcome(space).exit_status == 3
    submit(space, run="runs/wednesday")
    monday, tuesday, wednesday = capsys.readouterr().out.split()
    assert monday == wednesday == "clicks" and tuesday.startswith("clicks-")
    assert "runs/wednesday" in str(space.get("mpijob/clicks")) and outcome(space) is None
    wait_until(lambda: not space.get("pods"))


def test_an_mpijob_that_is_not_evenkeels_is_never_replaced(space, capsys):
    foreign = yaml.safe_load((EXAMPLE.parent / "mpijob.yaml").read_text())
    del foreign["spec"]["mpiReplicaSpecs"]["Launcher"]["template"]["metadata"]
    space.create(foreign)
    space.set_condition("clicks", "Succeeded", "MPIJobSucceeded")
    assert outcome(space).exit_status == 0
    submit(space)
    assert capsys.readouterr().out.startswith("clicks-") and len(space.get("mpijobs")) == 2


def test_a_secret_from_the_command_line_goes_into_a_secret_that_ends_with_the_job(space):
    for url in ("http://127.0.0.1:9/hush", "http://127.0.0.1:9/hush-again"):
        submit(space, f"alerts.slack={url}")
        space.set_condition("clicks", "Succeeded", "MPIJobSucceeded")
    mpijob = space.get("mpijob/clicks")
    assert "hush" not in json.dumps(mpijob)
    variables = mpijob["spec"]["mpiReplicaSpecs"]["Launcher"]["template"]["spec"]["containers"][0]["env"]
    (source,) = filter(None, (variable.get("valueFrom", {}).get("secretKeyRef") for variable in variables))
    assert base64.b64decode(space.get(f"secret/{source['name']}")["data"][source["key"]]).decode() == url
    space.kubectl("delete", "mpijob/clicks")
    wait_until(lambda: not space.get("secrets"))
