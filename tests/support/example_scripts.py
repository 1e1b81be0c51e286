"""Runs the scripts of docs/examples/scripts, guarded and not, many in one process on each rank.

    example_scripts.py OUTPUT_FOLDER SCRIPT:CASE...

A script's unguarded twin is its own source with the guard taken out. On several ranks the twin of a script that
has no Horovod gets Horovod's allreduce in its optimizers.
"""

import json
import os
import re
import sys
import textwrap
import traceback
from contextlib import chdir
from functools import partial
from pathlib import Path

SCRIPTS = Path(__file__).parents[2] / "docs/examples/scripts"
NAN_ROW = 700
TOO_HIGH = 10_000

_IMPORT = "\nfrom evenkeel.monitor import ModelGuard\n"


def unguarded(source):
    def dedent(block):
        return textwrap.dedent(block[1])

    source = source.replace(_IMPORT, "").replace("guard.fit(", "model.fit(")
    source = re.sub(
        r"if step := guard\.step\((\w+), (.*)\):\n( +)    (\w+)\(step\.gradients\)",
        r"_, _, gradients = \1(\2)\n\3\4(gradients)",
        source,
    )
    return re.sub(r"with ModelGuard.*\n((?:(?:    .*)?\n)+)", dedent, source)


def averaging(optimizer_class):
    """Horovod's own wrapper does not run on Keras 3, and leaves `apply_gradients` without an average."""
    import horovod.tensorflow as hvd

    hvd.init()

    class Averaging(optimizer_class):
        def apply_gradients(self, pairs, **options):
            return super().apply_gradients(
                [(hvd.allreduce(grad), weight) for grad, weight in pairs], **options
            )

    return Averaging


def run(name, case, folder):
    import numpy as np

    from evenkeel.monitor import ModelGuard

    rank, ranks = (int(os.environ.get(f"OMPI_COMM_WORLD_{key}", 1)) for key in ("RANK", "SIZE"))
    source = (SCRIPTS / f"{name}.py").read_text()
    fault, _, is_twin = case.partition("-")
    os.environ["NAN_ROW"] = f"{ranks - 1}:{NAN_ROW}" if fault == "nan" else ""
    if fault == "rate":
        source = re.sub(r"(?m)^LEARNING_RATE = ", rf"\g<0>{TOO_HIGH} * ", source)
    if is_twin:
        source = unguarded(source)
        # Horovod's callbacks import Keras 3's backend, whichever Keras the script uses.
        source = source.replace("callbacks = [", "hvd.callbacks.K = tf.keras.backend\ncallbacks = [")
        if ranks > 1 and "horovod" not in source:
            source = re.sub(r"[\w.]*optimizers\.\w+", r"averaging(\g<0>)", source)
    # AutoGraph reads a function's source from its file.
    path = folder / f"{name}_{fault}_{is_twin}_{rank}.py"
    path.write_text(source.replace(_IMPORT, ""))
    names = {"__name__": path.stem, "averaging": averaging}
    names["ModelGuard"] = partial(ModelGuard, run_dir=folder / "run", metrics={"tensorboard": False})
    try:
        with chdir(folder):
            exec(compile(path.read_text(), path, "exec"), names)
    except (Exception, SystemExit):
        (folder / f"error-{rank}.txt").write_text(traceback.format_exc())
        return
    model = names["model"]
    optimizer = names.get("optimizer") or getattr(model, "g_optimizer", model.optimizer)
    np.savez(folder / f"weights-{rank}.npz", *(weight.numpy() for weight in model.trainable_weights))
    result = {"score": float(names["score"]), "updates": int(optimizer.iterations.numpy())}
    (folder / f"result-{rank}.json").write_text(json.dumps(result))


def main(output, *cases):
    import requests

    # DeepMatch and DeepCTR ask PyPI for their newest version when they are imported.
    requests.get = None
    sys.path[0] = str(SCRIPTS)
    for name, case in (text.split(":") for text in cases):
        folder = Path(output, name, case).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        run(name, case, folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
