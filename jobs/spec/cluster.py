"""The `cluster` section of the job file."""

import re
import shlex
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, StrictBool, model_validator

from evenkeel.jobs.spec.paths import JobPath
from evenkeel.monitor.common.settings import Section


def _require_pattern(pattern: str, problem: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise ValueError(f"{text!r} {problem}")
        return text

    return AfterValidator(check)


def _split_at_commas(value: Any) -> Any:
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value


def _split_like_a_shell(value: Any) -> Any:
    return shlex.split(value) if isinstance(value, str) else value


_Commas = BeforeValidator(_split_at_commas)
_Line = Annotated[str, _require_pattern(r"[^\x00-\x1f\x7f]+", "must be one line of text")]
_Variable = Annotated[
    str, _require_pattern(r"[A-Za-z_]\w*", "is not the name of a variable; its value is not set here")
]
_Interface = Annotated[str, _require_pattern(r"\w[\w.:/,-]*", "is not an interface, such as eth0")]
_SlurmTime = Annotated[
    str,
    _require_pattern(r"(\d+-)?\d+(:\d+){0,2}", 'is not a time: write minutes, "H:MM:SS" or "DAYS-H:MM:SS"'),
]
_SlurmMemory = Annotated[
    str, _require_pattern(r"\d+[KMGTkmgt]?[Bb]?", "is not an amount of memory, such as 64G")
]
_SlurmOption = Annotated[
    str, _require_pattern(r"[a-z][a-z-]*", "is not a long option of sbatch without its dashes")
]
_Quantity = Annotated[
    str, _require_pattern(r"\d+(\.\d+)?([mkMGT]|[KMGT]i)?", "is not a quantity, such as 4 or 16Gi")
]
_ObjectName = Annotated[
    str,
    _require_pattern(r"[a-z0-9]([a-z0-9.-]*[a-z0-9])?", "is not a Kubernetes name: use a-z, 0-9 and dashes"),
]
_PodPatch = dict[Literal["metadata", "spec"], dict[str, JsonValue]]


class SlurmSpec(Section):
    partition: _Line | None = None
    """The Slurm partition (queue) to submit to."""
    account: _Line | None = None
    """The Slurm account that is charged."""
    time: _SlurmTime | None = None
    """The wall time limit of one allocation. The run saves a checkpoint before the limit, and is requeued."""
    nodes: int | None = Field(None, ge=1)
    """The number of nodes, which share the ranks evenly. By default, enough for a GPU per rank, or Slurm's choice."""
    cpus_per_rank: int | None = Field(None, ge=1)
    """The number of CPU cores per rank, which is also its number of threads."""
    gpus_per_node: int | None = Field(None, ge=1)
    """The number of GPUs per node. Each rank uses one."""
    memory: _SlurmMemory | None = None
    """The memory of each node, such as `64G`."""
    save_seconds: int = Field(120, ge=1, le=65535)
    """How many seconds before the time limit the run is told to save a checkpoint."""
    # Strict, or `nodes: 1` would become a flag without a value, and `mem: 0` would be dropped.
    options: dict[_SlurmOption, StrictBool | _Line] = {}
    """More options of `sbatch`, such as `{qos: high, exclusive: true}`."""
    setup: list[str] = []
    """Shell commands that run before training, such as `module load openmpi`."""


class KubernetesSpec(Section):
    image: _Line | None = None
    """A container image with Evenkeel and `sshd`, such as the one that `deploy/Dockerfile` builds."""
    volume_claim: _ObjectName | None = None
    """The PersistentVolumeClaim (ReadWriteMany) that holds the data and the run folder."""
    mount_path: Annotated[str, _require_pattern(r"/[^:\x00-\x1f]+", "is not an absolute path")] = "/data"
    """Where the pods mount `volume_claim`. Relative paths start from this folder."""
    namespace: _ObjectName | None = None
    """The Kubernetes namespace. The default is the current namespace of `kubectl`."""
    ranks_per_pod: int = Field(1, ge=1)
    """The number of ranks in each worker pod."""
    cpu: _Quantity | None = None
    """The number of CPUs for each worker pod."""
    memory: _Quantity | None = None
    """The memory of each worker pod, such as `16Gi`."""
    gpus_per_pod: int | None = Field(None, ge=1)
    """The number of GPUs for each worker pod. Each rank uses one."""
    secret: _ObjectName | None = None
    """A Secret whose keys become environment variables of the launcher, for `${NAME}` in the job file."""
    pod_patch: _PodPatch = {}
    """A patch to the template of every pod, such as `{spec: {serviceAccountName: trainer}}`."""
    launcher_patch: _PodPatch = {}
    """A patch to the launcher's pod alone, applied after `pod_patch`."""
    worker_patch: _PodPatch = {}
    """A patch to the workers' pods alone, applied after `pod_patch`."""


class ClusterSpec(Section):
    hosts: Annotated[list[str], _Commas] = []
    """The hosts to train on, each as `NAME` or `NAME:SLOTS`. The default is the Slurm allocation, or the local host."""
    hostfile: JobPath | None = None
    """A file that lists the hosts, in Open MPI's or MPICH's format."""
    min_ranks: int = Field(1, ge=1)
    """The minimum number of ranks. A faulty host is dropped only if at least this many ranks remain."""
    max_host_faults: int = Field(3, ge=1)
    """The number of transient faults after which the host that caused them is dropped."""
    mpirun: _Line | None = None
    """The name or absolute path of the `mpirun` to use. The default is Evenkeel's own, or else the one on the PATH."""
    mpirun_args: Annotated[list[str], BeforeValidator(_split_like_a_shell)] = []
    """More arguments for `mpirun`."""
    interface: _Interface | None = None
    """The network interface that connects the hosts, such as `eth0`."""
    ssh: _Line | None = None
    """The ssh command that connects to a host, such as `ssh -p 2222`."""
    forward: Annotated[list[_Variable], _Commas] = []
    """The names of more environment variables to forward to the ranks on other hosts."""
    slurm: SlurmSpec = Field(default_factory=SlurmSpec)
    """The settings of `evenkeel submit --to slurm`."""
    kubernetes: KubernetesSpec = Field(default_factory=KubernetesSpec)
    """The settings of `evenkeel submit --to kubernetes`."""

    @model_validator(mode="after")
    def _check_hosts(self) -> "ClusterSpec":
        if self.hosts and self.hostfile:
            raise ValueError("set hosts or hostfile, not both")
        return self
