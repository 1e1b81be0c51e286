"""pip and git, for the tests that install Evenkeel in a new environment."""

import os
import subprocess
import sys
import tomllib

from support.common import ROOT
from support.processes import running

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def run_pip(*arguments):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    with running([sys.executable, "-m", "pip", *arguments], env=variables) as process:
        output = process.communicate(timeout=1200)[0]
    assert process.returncode == 0, output
    return output


def tracked_files(*paths):
    listed = subprocess.check_output(["git", "ls-files", "-z", *paths], cwd=ROOT, text=True)
    return [name for name in listed.split("\0") if (ROOT / name).is_file()]
