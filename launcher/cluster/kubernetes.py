"""A job as an MPIJob of Kubeflow's MPI operator, `kubeflow.org/v2beta1`."""

import json
import math
import re
from typing import Any

import yaml

from evenkeel.jobs.spec import yaml_parser
from evenkeel.jobs.spec.cluster import KubernetesSpec
from evenkeel.launcher.cluster.scheduler import Submission, poll_with_backoff, run_client, submit_text
from evenkeel.launcher.console.progress import Terminal
from evenkeel.monitor.common.errors import EXIT_STATUS, InputError

# The operator lists the workers in this file of the launcher's pod.
_HOSTFILE = "/etc/mpi/hostfile"
_JOB_ANNOTATION = "evenkeel/job"
_METRICS_PORT = 9464
_SAVE_SECONDS = 120
# A worker's host name is the job's with `-worker-N`, in at most 63 characters.
_MAX_NAME_LENGTH = 48


class _Dumper(yaml.SafeDumper):
    """Writes the job file as a block, and repeats values rather than refer to them."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", data, style="|" if "\n" in data else None)

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_representer(str, _Dumper.represent_str)


def render(submission: Submission) -> str:
    spec, name = submission.job.cluster.kubernetes, object_name(submission.job.name)
    ranks = submission.ranks or spec.ranks_per_pod
    if spec.image is None:
        raise InputError("cluster.kubernetes.image is not set; see deploy/Dockerfile.")
    if spec.volume_claim is None:
        raise InputError("cluster.kubernetes.volume_claim is not set; it holds the data and the run.")
    manifest = {
        "apiVersion": "kubeflow.org/v2beta1",
        "kind": "MPIJob",
        "metadata": {"name": name} | ({"namespace": spec.namespace} if spec.namespace else {}),
        "spec": {
            "slotsPerWorker": spec.ranks_per_pod,
            "mpiImplementation": "OpenMPI",
            "launcherCreationPolicy": "WaitForWorkersReady",
            # A launcher that is evicted comes back, and resumes.
            "runPolicy": {"cleanPodPolicy": "Running", "backoffLimit": 3},
            "mpiReplicaSpecs": {
                "Launcher": _replica_spec(1, _launcher_pod(submission, ranks)),
                "Worker": _replica_spec(math.ceil(ranks / spec.ranks_per_pod), _worker_pod(spec)),
            },
        },
    }
    return yaml.dump(manifest, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def submit(submission: Submission, terminal: Terminal, *, wait: bool) -> int:
    spec, name = submission.job.cluster.kubernetes, object_name(submission.job.name)
    where = ["--namespace", spec.namespace] if spec.namespace else []
    submit_text(["kubectl", "create", "--filename", "-"], render(submission))
    logs = " ".join(["kubectl", *where, "logs", "--follow", f"job/{name}-launcher"])
    print(name, flush=True)
    terminal.say(f"Submitted as MPIJob {name}. To follow it: {logs}")
    if not wait:
        return 0
    true_conditions = 'jsonpath={.status.conditions[?(@.status=="True")].type}'
    for _ in poll_with_backoff():
        done = run_client(["kubectl", *where, "get", "mpijob", name, "--output", true_conditions])
        if "Succeeded" in done.stdout.split():
            return 0
        if "Failed" in done.stdout.split() or "NotFound" in done.stderr:
            break
    terminal.say(f"MPIJob {name} has failed, or was deleted.")
    return EXIT_STATUS["failed"]


def object_name(job_name: str) -> str:
    name = re.sub(r"[^a-z0-9]+", "-", job_name.lower()).strip("-")
    return (name if name[:1].isalpha() else f"job-{name}")[:_MAX_NAME_LENGTH].rstrip("-")


def _replica_spec(replicas: int, pod: dict[str, Any]) -> dict[str, Any]:
    return {"replicas": replicas, "restartPolicy": "OnFailure", "template": pod}


def _launcher_pod(submission: Submission, ranks: int) -> dict[str, Any]:
    job, spec = submission.job, submission.job.cluster.kubernetes
    port = job.metrics.port or _METRICS_PORT
    # At the top of the volume, so that the job's relative paths lead into it.
    job_file = f"{spec.mount_path.rstrip('/')}/.{object_name(job.name)}.yaml"
    command = ["evenkeel", "run", job_file, "--run-dir", str(submission.folder.path), "-n", str(ranks)]
    command += [*submission.flags, "--hostfile", _HOSTFILE]
    command += ["--set", "metrics.host=0.0.0.0", "--set", f"metrics.port={port}"]
    container = {
        # Kubernetes expands $(NAME) in arguments.
        "args": [word.replace("$", "$$") for word in command],
        "env": [{"name": "EVENKEEL_CACHE", "value": f"{spec.mount_path.rstrip('/')}/.evenkeel-cache"}],
        **({"envFrom": [{"secretRef": {"name": spec.secret}}]} if spec.secret else {}),
        "ports": [{"name": "metrics", "containerPort": port}],
    }
    pod = _pod(spec, "launcher", container)
    source = {"path": "job.yaml", "fieldRef": {"fieldPath": f"metadata.annotations['{_JOB_ANNOTATION}']"}}
    pod["spec"]["volumes"].append({"name": "job", "downwardAPI": {"items": [source]}})
    pod["spec"]["containers"][0]["volumeMounts"].append(
        {"name": "job", "mountPath": job_file, "subPath": "job.yaml"}
    )
    pod["metadata"]["annotations"] = {
        "prometheus.io/scrape": "true",
        "prometheus.io/port": str(port),
        "prometheus.io/path": "/metrics",
        _JOB_ANNOTATION: _job_text(submission),
    }
    return pod


def _worker_pod(spec: KubernetesSpec) -> dict[str, Any]:
    limits = {"cpu": spec.cpu, "memory": spec.memory, "nvidia.com/gpu": spec.gpus_per_pod}
    container = {
        "args": ["/usr/sbin/sshd", "-De"],
        "readinessProbe": {"tcpSocket": {"port": 22}},
        # When the job is deleted, the ranks must live until the launcher has had them save.
        "lifecycle": {
            "preStop": {"exec": {"command": ["sh", "-c", "while pgrep -x prted; do sleep 1; done"]}}
        },
        "resources": {"limits": {name: amount for name, amount in limits.items() if amount}},
    }
    return _pod(spec, "worker", container)


def _pod(spec: KubernetesSpec, role: str, container: dict[str, Any]) -> dict[str, Any]:
    common = {"name": role, "image": spec.image, "workingDir": spec.mount_path}
    return {
        "metadata": {"labels": {"app.kubernetes.io/name": "evenkeel", "app.kubernetes.io/component": role}},
        "spec": {
            "terminationGracePeriodSeconds": _SAVE_SECONDS,
            "containers": [
                common | container | {"volumeMounts": [{"name": "data", "mountPath": spec.mount_path}]}
            ],
            "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": spec.volume_claim}}],
        },
    }


def _job_text(submission: Submission) -> str:
    """Return the job as JSON, which every YAML reader takes alike. Variables stay unexpanded, to keep secrets out."""
    content = {"name": submission.job_file.stem} | yaml_parser.read(submission.job_file).value
    text = json.dumps(content, indent=1, ensure_ascii=False) + "\n"
    if (variable := re.search(r"\$\{(\w+)\}", text)) and not submission.job.cluster.kubernetes.secret:
        raise InputError(
            f"{submission.job_file} uses the variable {variable[1]}, which the pod would lack. "
            "Put it in a Secret, and name that in cluster.kubernetes.secret."
        )
    return text
