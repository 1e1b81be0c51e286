"""The wheel in a new environment, as a new user installs it. pip needs its index for this.

Nothing is activated, the paths have spaces, the user is not root and cannot write to the environment, and the
working directory has its own `jobs` and `monitor`. INSTALL_PYTHON names another interpreter to try.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest

from support.common import ROOT, summary_of
from support.install import run_pip, tracked_files
from support.monitoring import get
from support.processes import finish, running

pytestmark = pytest.mark.long

SHIPPED = ("launcher", "jobs", "monitor", "deploy", "docs")
NOBODY = 65534
NOT_ROOT = {"user": NOBODY, "group": NOBODY, "extra_groups": []} if os.geteuid() == 0 else {}


def find_interpreter():
    """Return a Python that any user can run. Root's own may be in a private folder."""
    if named := os.environ.get("INSTALL_PYTHON"):
        return named
    for path in (sys._base_executable, "/usr/bin/python3"):
        check = ["env", path, "-c", "import sys; assert sys.version_info >= (3, 11)"]
        if subprocess.run(check, capture_output=True, **NOT_ROOT).returncode == 0:
            return path
    return pytest.skip("there is no Python 3.11 that a user who is not root can run")


@pytest.fixture(scope="module")
def place():
    # Only their owner may enter pytest's folders.
    with tempfile.TemporaryDirectory(prefix="evenkeel wheel ") as name:
        Path(name).chmod(0o755)
        yield Path(name)


@pytest.fixture(scope="module")
def start(place, wheel):
    """Return a function that starts the installed command as that user."""
    environment, home = place / "the environment", place / "my work"
    subprocess.run([find_interpreter(), "-m", "venv", "--without-pip", environment], check=True)
    run_pip(
        "--python", environment / "bin/python", "install", "--constraint", ROOT / "constraints.txt", wheel
    )
    subprocess.run(["chmod", "-R", "a+rX,a-w", environment], check=True)
    (home / "jobs").mkdir(parents=True)
    for name in ("jobs/__init__.py", "monitor.py", "launcher.py", "numpy.py"):
        (home / name).write_text(f"raise SystemExit('imported my own {name}')\n")
    if NOT_ROOT:
        os.chown(home, NOBODY, NOBODY)
    options = {"cwd": home, "env": {"HOME": str(home), "PATH": "/usr/bin:/bin"}, **NOT_ROOT}
    return lambda *arguments: running([environment / "bin/evenkeel", *arguments], **options)


def output_of(command):
    with command as process:
        return finish(process)


def test_the_wheel_holds_every_file(wheel):
    packed = [name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name]
    assert sorted(packed) == sorted(f"evenkeel/{name}" for name in tracked_files(*SHIPPED))


def test_the_demo_rolls_back_and_has_a_live_page(start, place):
    with start("demo") as demo:
        url = next(filter(None, (re.search(r"Live page: (\S+)", line) for line in demo.stdout)))[1]
        assert "Bokeh Contributors" in get(url)
        assert "evenkeel_step" in get(f"{url}metrics")
        assert "charts" in json.loads(get(f"{url}view.json"))
        output = finish(demo)
    assert "Rolled back to checkpoint 100" in output
    assert summary_of(place / "my work/runs/demo")["metrics"]["validation"]["auc"] > 0.75
    assert list((place / "my work/.cache/numba").rglob("*.nbi")), "the next run would compile again"


def test_an_example_is_copied_out_and_runs(start, place):
    output_of(start("examples", "my examples"))
    output = output_of(start("run", "my examples/jobs/examples/naive_cosine.yaml", "--run-dir", "my run"))
    assert "naive_cosine.csv, line" in output
    assert (place / "my work/my examples/deploy/prometheus/rules.yml").is_file()
