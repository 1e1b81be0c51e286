"""The wheel in a new environment, as a new user installs it. pip needs its index for this.

Nothing is activated, the paths have spaces, the user is not root and cannot write to the environment, and the
working directory has its own `jobs` and `monitor`. INSTALL_PYTHON names another interpreter to try.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest

from support.cluster import finish, running
from support.common import ROOT, summary_of
from support.monitoring import get

pytestmark = pytest.mark.long

SHIPPED = ("launcher", "jobs", "monitor", "deploy", "docs")
NOBODY = 65534
NOT_ROOT = {"user": NOBODY, "group": NOBODY, "extra_groups": []} if os.geteuid() == 0 else {}


def pip(*arguments):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    with running([sys.executable, "-m", "pip", *arguments], env=variables) as process:
        output = process.communicate(timeout=1200)[0]
    assert process.returncode == 0, output


def tracked(*paths):
    listed = subprocess.check_output(["git", "ls-files", "-z", *paths], cwd=ROOT, text=True)
    return [name for name in listed.split("\0") if (ROOT / name).is_file()]


def interpreter():
    """Root's own may lie where no other user can reach it."""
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
def wheel(place):
    # From a copy, since setuptools would add whatever an earlier build left in build/.
    for name in tracked():
        (place / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(ROOT / name, place / "source" / name)
    pip("wheel", "--no-deps", "--wheel-dir", place, place / "source")
    shutil.rmtree(place / "source")
    return next(place.glob("evenkeel-*.whl"))


@pytest.fixture(scope="module")
def start(place, wheel):
    """Return a function that starts the installed command as that user."""
    environment, home = place / "the environment", place / "my work"
    subprocess.run([interpreter(), "-m", "venv", "--without-pip", environment], check=True)
    pip("--python", environment / "bin/python", "install", "--constraint", ROOT / "constraints.txt", wheel)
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
    assert sorted(packed) == sorted(f"evenkeel/{name}" for name in tracked(*SHIPPED))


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
