"""Inference can silence TensorFlow's start-up lines only if it is the first to import it."""

import subprocess
import sys

import pytest


@pytest.mark.long
def test_importing_the_commands_does_not_load_tensorflow():
    program = (
        "import sys; from evenkeel.jobs.inference import evaluate, generate, predict, recommend; "
        "print(sorted({'keras', 'tensorflow'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
