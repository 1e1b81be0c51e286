"""The MPIJob's manifest, and what its pods do when their commands are run."""

import os
import re
import signal
import stat
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from evenkeel.jobs.job_file import load_job
from evenkeel.jobs.spec.cluster import KubernetesSpec
from evenkeel.launcher.cli import app
from evenkeel.launcher.cluster import kubernetes
from evenkeel.launcher.cluster.kubernetes.pod_job import PodJob
from evenkeel.launcher.cluster.kubernetes.pods import worker_pod
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.journal.events import Launched
from evenkeel.monitor.journal.writer import Journal
from support.cluster import hosts_named, stand_in_for, submission
from support.common import EVENKEEL, ROOT, events_of, small_job, summary_of
from support.processes import finish, program, running, wait_until

PODS = {"image": "evenkeel:1", "volume_claim": "data"}
EXAMPLE = ROOT / "deploy/kubernetes/job.yaml"
URL = "http://127.0.0.1:9/hush"


def templates(mine):
    """Return the launcher's and the workers'."""
    replicas = yaml.safe_load(kubernetes.render(mine))["spec"]["mpiReplicaSpecs"]
    return [replica["template"] for replica in replicas.values()]


def patched(**settings):
    overrides = (f"cluster.kubernetes.{key}={value}" for key, value in settings.items())
    return templates(submission(EXAMPLE, None, *overrides))


def container_of(pod):
    return pod["spec"]["containers"][0]


def command_of(pod):
    """Return the arguments as the kubelet passes them on."""
    return [word.replace("$$", "$") for word in container_of(pod)["args"]]


def test_the_example_manifest_is_current():
    example = submission(EXAMPLE)
    assert kubernetes.render(example) == (EXAMPLE.parent / "mpijob.yaml").read_text(), "run update.sh"
    launcher, _ = templates(example)
    metadata, container = launcher["metadata"], container_of(launcher)
    assert f"metrics.port={metadata['annotations']['prometheus.io/port']}" in container["args"]
    monitor = yaml.safe_load((EXAMPLE.parent / "podmonitor.yaml").read_text())["spec"]
    assert monitor["selector"]["matchLabels"] == metadata["labels"]
    assert monitor["podMetricsEndpoints"][0]["port"] == container["ports"][0]["name"]


@given(st.text(min_size=1, max_size=200), st.sampled_from(["", "0a1b2c"]))
def test_any_name_gives_workers_a_host_name(name, suffix):
    assert re.fullmatch(
        r"[a-z][a-z0-9-]{0,61}[a-z0-9]", f"{kubernetes.object_name(name, suffix)}-worker-9999"
    )


def test_the_launcher_never_requests_more_than_its_limit():
    resources = container_of(patched(cpu="500m", memory="2100M")[0])["resources"]
    assert resources["requests"] == resources["limits"] == {"cpu": "500m", "memory": "2100M"}


def test_a_patch_adds_to_lists_changes_the_pods_own_container_and_removes_with_null():
    containers = (
        "[{name: proxy, image: p}, {env: [{name: A, value: b}]}, {name: worker, readinessProbe: null}]"
    )
    launcher, worker = patched(
        pod_patch=f"{{spec: {{containers: {containers}, securityContext: {{runAsUser: 4711}}}}}}"
    )
    for pod, role in ((launcher, "launcher"), (worker, "worker")):
        assert [container["name"] for container in pod["spec"]["containers"]] == [role, "proxy"]
        assert {"name": "A", "value": "b"} in container_of(pod)["env"]
        assert pod["spec"]["securityContext"]["runAsNonRoot"]
        assert "evenkeel:*:4711:" in pod["metadata"]["annotations"]["evenkeel/passwd"]
    assert container_of(launcher)["env"][0]["name"] == "EVENKEEL_CACHE"
    assert "readinessProbe" not in container_of(worker)


@pytest.mark.parametrize(
    ("patch", "message"),
    [
        ("{tolerations: []}", "'metadata' or 'spec'|metadata or spec"),
        ("{spec: {containers: {image: x}}}", r"worker_patch\.spec\.containers must be a list"),
        ("{spec: {volumes: [{emptyDir: {}}]}}", "with the key name"),
        ("{spec: {containers: null}}", "cannot remove"),
        ("{spec: {securityContext: {runAsUser: 7}}}", "the same runAsUser"),
    ],
)
def test_a_patch_that_cannot_work_is_refused(patch, message):
    with pytest.raises(InputError, match=message):
        patched(worker_patch=patch)


KEYS = st.sampled_from(
    ["containers", "securityContext", "runAsUser", "env", "name", "volumes", "volumeMounts"]
)
VALUES = st.recursive(
    st.none() | st.integers(0, 1) | st.just("worker"),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=5,
)


@given(st.dictionaries(KEYS, VALUES, max_size=2), st.dictionaries(KEYS, VALUES, max_size=2))
def test_any_patch_is_applied_or_refused_with_its_place(first, second):
    patches = {
        "pod_patch": {"spec": {"containers": [first]}},
        "worker_patch": {"spec": {"containers": [second]} | first},
    }
    try:
        assert container_of(worker_pod(KubernetesSpec(**PODS, **patches)))["name"] == "worker"
    except InputError as error:
        assert "cluster.kubernetes" in str(error)


@pytest.mark.parametrize(
    ("sections", "overrides"),
    [
        ({}, [f"alerts.webhook={URL}"]),
        ({}, [f"alerts={{slack: '{URL}', storm_seconds: 3}}", "alerts.storm_seconds=4"]),
        ({}, [" metrics.pushgateway =http://me:hush@127.0.0.1:9"]),
        ({"alerts": {"alertmanager": URL}}, []),
        ({"alerts": {"webhook": "${HOOK}"}}, ["cluster.kubernetes.secret=hooks"]),
    ],
)
def test_the_pod_gets_the_same_job_and_no_secret(tmp_path, monkeypatch, sections, overrides):
    monkeypatch.setenv("HOOK", URL)
    sections |= {"train": {"optimizer": {"learning_rate": 1e-05}}, "cluster": {"kubernetes": PODS}}
    mine = submission(small_job(tmp_path, **sections), None, *overrides, "seed=3")
    assert "hush" not in kubernetes.render(mine)
    pod_job = PodJob.of(mine)
    for name, value in pod_job.secrets.items():
        monkeypatch.setenv(name, value)
    (tmp_path / ".mounted.yaml").write_text(templates(mine)[0]["metadata"]["annotations"]["evenkeel/job"])
    assert load_job(tmp_path / ".mounted.yaml", pod_job.flags[1::2]) == mine.job


@pytest.mark.parametrize("override", ["alerts.webhook=${HOOK}", "name=${HOOK}"])
def test_a_variable_that_the_pod_would_lack_is_refused(monkeypatch, override):
    monkeypatch.setenv("HOOK", URL)
    with pytest.raises(InputError, match="HOOK, which the pod would lack"):
        kubernetes.render(submission(EXAMPLE, None, override))


@pytest.fixture
def start_launcher(tmp_path, monkeypatch):
    """Run the launcher's command on a stand-in for `evenkeel`, which adds a line to `runs` each time it trains."""
    command = command_of(patched(mount_path=tmp_path)[0])

    def start(job_uid, train, status="exit 2"):
        script = f'if [ "$1" = status ]; then {status}; else {train}; fi'
        stand_in_for("evenkeel", script, tmp_path, monkeypatch)
        return running(command, env=os.environ | {"JOB_UID": job_uid})

    return start


@pytest.mark.parametrize(("status", "runs"), [(2, 2), (3, 2), (5, 2), (75, 2), (4, 3), (137, 3)])
def test_a_later_pod_repeats_a_final_status_and_a_new_job_runs_again(start_launcher, tmp_path, status, runs):
    for job_uid in ("first", "first", "second"):
        with start_launcher(job_uid, f"echo >> runs; exit {status}") as pod:
            finish(pod, status)
    assert (tmp_path / "runs").read_text() == "\n" * runs


def test_an_evicted_launcher_saves_and_the_next_waits_for_that_and_resumes(start_launcher, tmp_path, capsys):
    train = "trap 'sleep 0.1; exit 75' TERM; touch up; for _ in {1..600}; do sleep 0.1; done"
    with start_launcher("job", train) as pod:
        wait_until((tmp_path / "up").exists)
        pod.send_signal(signal.SIGTERM)
        finish(pod, 75)
    folder = RunFolder(tmp_path / "run")
    with folder.held(), closing(Journal(folder)) as journal:
        journal.publish(Launched(name="job", ranks=1, engine="mpi"))
        app(["status", "--json", str(folder.path)], standalone_mode=False)
    (tmp_path / "while-saving").write_text(capsys.readouterr().out)
    status = "[ -e asked ] && touch saved || { touch asked; cat while-saving; }"
    with start_launcher("job", "[ -e saved ]", status) as pod:
        finish(pod, 0)


def start_pod(hosts, host, pod, spec):
    """Do on a host made of namespaces what the operator, the kubelet and a container runtime do for a pod."""
    layers, container = hosts.folder / f"layers-{host}", container_of(pod)
    hosts.hide(host, layers)
    for folder in ("etc", "home"):
        options = f"lowerdir=/{folder},upperdir={layers}/{folder},workdir={layers}/{folder}-work"
        hosts.run(
            host,
            f"mkdir {layers}/{folder} {layers}/{folder}-work; mount -t overlay -o {options} none /{folder}",
        )
    keys = spec["sshAuthMountPath"]
    script = [
        f"cat {hosts.folder}/hosts > /etc/hosts",
        f"mkdir -p /etc/mpi {keys}",
        f"chmod 777 {Path(keys).parent}",
    ]
    script += ["echo worker.pods.test slots=1 > /etc/mpi/hostfile"]
    for source, name in (("key", "id_rsa"), ("key.pub", "authorized_keys")):
        script.append(f"install -m 644 {hosts.folder}/{source} {keys}/{name}")
    for mount in (mount for mount in container["volumeMounts"] if "subPath" in mount):
        file = hosts.folder / f"{host}-{mount['name']}"
        file.write_text(pod["metadata"]["annotations"][f"evenkeel/{mount['subPath']}"])
        script.append(f"install -m 644 {file} {mount['mountPath']}")
    # An image's Python is open to every user. This one may be in root's home, of which the host gets only that part.
    needed = {ROOT, Path(sys.prefix), Path(sys.base_prefix)}
    closed = {
        parent for path in needed for parent in path.parents if not parent.stat().st_mode & stat.S_IXOTH
    }
    script += [
        f"mkdir -p {layers}/kept{path}; mount --bind {path} {layers}/kept{path}" for path in sorted(needed)
    ]
    script += [f"mkdir -p {folder}; mount -t tmpfs -o mode=755 none {folder}" for folder in sorted(closed)]
    script += [f"mkdir -p {path}; mount --bind {layers}/kept{path} {path}" for path in sorted(needed)]
    # As in the image, the compiled kernels are in a folder that any user can write to.
    for number, kernels in enumerate({index.parent for index in ROOT.glob("jobs/**/*.nbi")}):
        copy = layers / f"kernels-{number}"
        script.append(f"cp -a {kernels} {copy}; chmod 777 {copy}; mount --bind {copy} {kernels}")
    hosts.run(host, "; ".join(script))
    context = pod["spec"]["securityContext"]
    as_user = [program("setpriv"), f"--reuid={context['runAsUser']}", f"--regid={context['runAsGroup']}"]
    as_user += ["--clear-groups", "--no-new-privs", "--bounding-set=-all"]
    variables = [f"{variable['name']}={variable.get('value', 'any')}" for variable in container["env"]]
    variables.append(f"PATH={Path(EVENKEEL).parent}:/usr/bin:/bin")
    return running(
        [*hosts.on(host), *as_user, "env", "-i", "-C", container["workingDir"], *variables, *command_of(pod)]
    )


@pytest.mark.long
def test_the_pods_train_over_ssh_as_a_user_whom_the_image_does_not_know(tmp_path):
    with hosts_named(tmp_path / "net", "launcher", "worker") as hosts, ExitStack() as stack:
        volume = small_job(tmp_path / "volume", train={"max_steps": 10, "batch_size": 128}).parent
        volume.chmod(0o777)
        for host in hosts.names:
            hosts.run(host, f"mount --bind {volume} /mnt")
        subprocess.run(
            [program("ssh-keygen"), "-q", "-t", "ecdsa", "-N", "", "-f", hosts.folder / "key"], check=True
        )
        settings = PODS | {"mount_path": "/mnt"}
        settings["pod_patch"] = {"spec": {"securityContext": {"runAsUser": 4711}}}
        mine = submission(volume / "job.yaml", None, f"cluster.kubernetes={settings}")
        spec, (launcher, worker) = yaml.safe_load(kubernetes.render(mine))["spec"], templates(mine)
        sshd = stack.enter_context(start_pod(hosts, "worker", worker, spec))
        assert f"port {container_of(worker)['readinessProbe']['tcpSocket']['port']}" in sshd.stdout.readline()
        finish(stack.enter_context(start_pod(hosts, "launcher", launcher, spec)))
    run = volume / "runs/job"
    assert (summary_of(run)["state"], events_of(run, "training")[0].hosts) == ("finished", ["worker"])
    assert {path.stat().st_uid for path in run.rglob("*")} == {4711}


@pytest.mark.parametrize("value", ["http://127.0.0.1:9/hush", "null"])
def test_the_pod_needs_no_variable_whose_key_a_flag_overrides(tmp_path, value):
    job = small_job(tmp_path, alerts={"slack": "${UNSET_URL}"})
    pod_job = PodJob.of(submission(job, None, f"alerts.slack={value}"))
    assert list(pod_job.secrets.values()) == ([] if value == "null" else [value])
