"""A job as the manifest of an MPIJob."""

import math
import re
from typing import Any

import yaml

from evenkeel.launcher.cluster.kubernetes.pod_job import PodJob
from evenkeel.launcher.cluster.kubernetes.pods import home_of, launcher_pod, secret_name, user_of, worker_pod
from evenkeel.launcher.cluster.scheduler import Submission
from evenkeel.monitor.common.errors import InputError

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
    """Return the manifest as YAML. If the job has secrets, a comment names the Secret that must hold them."""
    pod_job, name = PodJob.of(submission), object_name(submission.job.name)
    manifest = build_manifest(submission, pod_job, name)
    text = yaml.dump(manifest, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
    if not pod_job.secrets:
        return text
    needed = f"the Secret {secret_name(name)} with {', '.join(pod_job.secrets)}"
    return f"# This needs {needed}, which `evenkeel submit` would create.\n{text}"


def build_manifest(submission: Submission, pod_job: PodJob, name: str) -> dict[str, Any]:
    spec = submission.job.cluster.kubernetes
    ranks = submission.ranks or spec.ranks_per_pod
    if spec.image is None:
        raise InputError("cluster.kubernetes.image is not set; see deploy/Dockerfile.")
    if spec.volume_claim is None:
        raise InputError("cluster.kubernetes.volume_claim is not set; it holds the data and the run.")
    launcher, worker = launcher_pod(submission, pod_job, name, ranks), worker_pod(spec)
    if user_of(launcher) != user_of(worker):
        raise InputError(
            "cluster.kubernetes: the launcher logs in to the workers, so all need the same runAsUser. "
            "Set it in pod_patch."
        )
    return {
        "apiVersion": "kubeflow.org/v2beta1",
        "kind": "MPIJob",
        "metadata": {"name": name} | ({"namespace": spec.namespace} if spec.namespace else {}),
        "spec": {
            "slotsPerWorker": spec.ranks_per_pod,
            "mpiImplementation": "OpenMPI",
            "launcherCreationPolicy": "WaitForWorkersReady",
            "sshAuthMountPath": f"{home_of(worker)}/.ssh",
            # A launcher that is evicted comes back, and resumes.
            "runPolicy": {"cleanPodPolicy": "Running", "backoffLimit": 3},
            "mpiReplicaSpecs": {
                # With OnFailure, Kubernetes would delete the pod, and so its log, at the backoff limit.
                "Launcher": {"replicas": 1, "restartPolicy": "Never", "template": launcher},
                "Worker": {
                    "replicas": math.ceil(ranks / spec.ranks_per_pod),
                    "restartPolicy": "OnFailure",
                    "template": worker,
                },
            },
        },
    }


def object_name(job_name: str, suffix: str = "") -> str:
    name = re.sub(r"[^a-z0-9]+", "-", job_name.lower()).strip("-")
    ending = f"-{suffix}" if suffix else ""
    if not name[:1].isalpha():
        name = f"job-{name}"
    return name[: _MAX_NAME_LENGTH - len(ending)].rstrip("-") + ending
