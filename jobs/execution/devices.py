"""Finds out whether TensorFlow uses the GPUs that a job was given, and sets it up for them."""

import logging
import os
import re
import socket
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import tensorflow as tf

from evenkeel.jobs.gpus import GpuMemoryError
from evenkeel.jobs.spec.cluster import ClusterSpec
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.distributed.communicator import Communicator

_log = logging.getLogger("evenkeel")

_LISTED_HOSTS = 4
_CUDA_ADVICE = (
    "Install Evenkeel with its extra `cuda`, or build the image with --build-arg EXTRAS=cuda, "
    "and see that nvidia-smi works there."
)
# CUDA's libraries report a failed allocation under other types of error than TensorFlow's own allocator does.
_FAILED_ALLOCATION = re.compile(
    r"RESOURCE_EXHAUSTED|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation|_STATUS_ALLOC_FAILED|(?i:out of memory)"
)
_HOST_ALLOCATOR = re.compile(r"by allocator (cpu|mklcpu|gpu_host)", re.IGNORECASE)


class _RankDevice(NamedTuple):
    host: str
    visible: Sequence[str]
    """The GPUs that the rank could choose from."""
    assigned: str | None
    uses_gpu: bool


def set_up_devices(
    comm: Communicator, cluster: ClusterSpec, visible: Sequence[str], assigned: str | None
) -> list[str]:
    """Make a GPU's ops deterministic, and return notices about GPUs that go unused. Collective.

    If only some ranks have a GPU, all raise `InputError`.
    """
    uses_gpu = _has_gpu()
    if uses_gpu:
        _log.info("TensorFlow uses GPU %s", assigned or 0)
    elif assigned:
        _log.warning("TensorFlow cannot use the GPU that this rank was given, and runs on the CPU")
    # A diagnosis repeats a step and compares the numbers, and a resumed run must repeat its steps too.
    if uses_gpu and os.environ.get("TF_DETERMINISTIC_OPS", "").lower() not in ("0", "false"):
        tf.config.experimental.enable_op_determinism()
    ranks = comm.all_gather_object(_RankDevice(socket.gethostname(), visible, assigned, uses_gpu))
    on_cpu = [rank.host for rank in ranks if not rank.uses_gpu]
    if len(on_cpu) == len(ranks):
        return _describe_missing_gpus(ranks, cluster)
    if on_cpu:
        # They would run other code than the rest, and a comparison of ranks could blame them for wrong numbers.
        raise InputError(
            f"TensorFlow finds no GPU for ranks on {_list_hosts(on_cpu)}, while other ranks have one. "
            f"Fix those hosts, or remove them from the job. {_CUDA_ADVICE}"
        )
    return _describe_idle_gpus(ranks)


def as_memory_error(error: tf.errors.OpError) -> MemoryError | None:
    """Return the error that says which memory ran out, or None if TensorFlow's error is of another kind."""
    # TensorFlow puts the stack of the op, with the user's own words in it, before the cause.
    lines = [line.strip() for line in error.message.splitlines() if not line.lstrip().startswith("File ")]
    causes = [line for line in lines if "OOM" in line or _FAILED_ALLOCATION.search(line)]
    is_from_cuda = isinstance(error, tf.errors.InternalError | tf.errors.UnknownError) and causes
    if not (isinstance(error, tf.errors.ResourceExhaustedError) or is_from_cuda):
        return None
    cause = causes[0] if causes else " ".join(filter(None, lines))
    return GpuMemoryError(cause) if _has_gpu() and not _HOST_ALLOCATOR.search(cause) else MemoryError(cause)


def _has_gpu() -> bool:
    return bool(tf.config.list_physical_devices("GPU"))


def _describe_missing_gpus(ranks: list[_RankDevice], cluster: ClusterSpec) -> list[str]:
    if hosts := [rank.host for rank in ranks if rank.assigned]:
        problem = f"TensorFlow cannot use the GPUs of {_list_hosts(hosts)}, so the run trains on CPUs."
        return [f"{problem} {_CUDA_ADVICE}"]
    # The same job file may be tried out away from its scheduler. The MPI operator names its pods this way.
    if cluster.slurm.gpus_per_node and "SLURM_JOB_ID" in os.environ:
        key = "cluster.slurm.gpus_per_node"
    elif cluster.kubernetes.gpus_per_pod and re.search(r"-worker-\d+$", ranks[0].host):
        key = "cluster.kubernetes.gpus_per_pod"
    else:
        return []
    problem = f"{key} asks for GPUs, but no rank sees one, so the run trains on CPUs."
    return [
        f"{problem} See that nvidia-smi lists them there, and that CUDA_VISIBLE_DEVICES does not hide them."
    ]


def _describe_idle_gpus(ranks: list[_RankDevice]) -> list[str]:
    taken = {(rank.host, rank.assigned) for rank in ranks}
    hosts = [rank.host for rank in ranks for gpu in rank.visible if (rank.host, gpu) not in taken]
    if not hosts:
        return []
    return [
        f"GPUs stay idle on {_list_hosts(hosts)}, since a rank uses only one. Run as many ranks on a host as it "
        "has GPUs: raise -n, and on Kubernetes cluster.kubernetes.ranks_per_pod."
    ]


def _list_hosts(hosts: Iterable[str]) -> str:
    names = list(dict.fromkeys(hosts))
    more = f" and {len(names) - _LISTED_HOSTS} more" if len(names) > _LISTED_HOSTS else ""
    return ", ".join(names[:_LISTED_HOSTS]) + more
