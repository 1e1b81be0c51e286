"""Inference is the first to import TensorFlow, to silence its start-up lines. The caller's objects stay collectable."""

import os
import subprocess
import sys

import pytest

from support.compatibility import RELEASED_KINDS, unpacked


@pytest.mark.long
def test_importing_the_commands_does_not_load_tensorflow():
    program = (
        "import sys; from evenkeel.jobs.inference import evaluate, generate, predict, recommend; "
        "print(sorted({'keras', 'tensorflow'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


LOAD_AND_DROP = """
import gc, sys, weakref
from pathlib import Path
from evenkeel.jobs import load_model

class Cycle:
    pass

assert "tensorflow" not in sys.modules
gc.disable()
own = Cycle()
own.itself, own_reference = own, weakref.ref(own)
model = load_model("run")
model.recommend(["u1"], 3)
assert list(Path("cache/leases").iterdir())
del own, model
gc.collect()
print(gc.isenabled(), own_reference(), list(Path("cache/leases").iterdir()))
"""


@pytest.mark.long
def test_the_first_model_and_the_callers_objects_can_be_collected(tmp_path):
    folder = unpacked(next(stored for stored in RELEASED_KINDS if stored.name == "retrieval"), tmp_path)
    environment = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "3"}
    found = subprocess.check_output(
        [sys.executable, "-c", LOAD_AND_DROP], text=True, cwd=folder, env=environment
    )
    assert found == "False None []\n"
