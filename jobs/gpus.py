"""Gives a rank one of its host's GPUs. For a script: `python -m evenkeel.jobs.gpus PROGRAM...` on each rank."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

# Open MPI's and MPICH's variables for a rank's place on its host, and for the number of ranks there.
_LOCAL_VARIABLES = (
    ("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)
_NOT_RUNNABLE_STATUS = 127


def visible_gpus() -> list[str]:
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in listed.replace(" ", "").split(",") if name not in ("", "-1")]
    return [str(number) for number, _ in enumerate(Path("/dev").glob("nvidia[0-9]*"))]


def take_gpu(visible: list[str], index: int, ranks: int) -> str:
    """Hide all GPUs but one from this process, which is number `index` of the `ranks` that see them."""
    assigned = os.environ["CUDA_VISIBLE_DEVICES"] = visible[index % len(visible)]
    if ranks > len(visible):
        # TensorFlow would otherwise give all of a GPU's memory to the first rank.
        os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    return assigned


def main() -> NoReturn:
    places = (pair for pair in _LOCAL_VARIABLES if pair[0] in os.environ)
    index, ranks = next(((int(os.environ[rank]), int(os.environ[size])) for rank, size in places), (0, 1))
    visible = visible_gpus()
    # A rank that has the host to itself keeps all GPUs, and so does one that a scheduler has given one.
    if ranks > 1 and len(visible) > 1:
        assigned = take_gpu(visible, index, ranks)
        advice = "If the script picks its own, pass --set gpus=all."
        print(f"evenkeel: this rank sees GPU {assigned} alone. {advice}", file=sys.stderr, flush=True)
    elif ranks > 1 and visible:
        take_gpu(visible, index, ranks)
    # Python ignores this signal, and the program would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        os.execvp(sys.argv[1], sys.argv[1:])
    except OSError as error:
        print(f"{sys.argv[1]} cannot be run: {error.strerror}.", file=sys.stderr)
        sys.exit(_NOT_RUNNABLE_STATUS)


if __name__ == "__main__":
    main()
