"""A default install needs no compiler, also where wheels are scarcest. pip needs its index for this."""

import pytest

from support.install import PROJECT, run_pip

pytestmark = pytest.mark.long


def test_every_direct_dependency_has_a_wheel_for_the_newest_python_on_arm(tmp_path):
    platforms = [f"--platform=manylinux_2_{glibc}_aarch64" for glibc in range(17, 29)]
    # pip evaluates environment markers for the running Python, so it cannot resolve indirect dependencies here.
    options = ["--dry-run", "--no-deps", "--only-binary=:all:", "--python-version=3.14", "--target", tmp_path]
    output = run_pip(
        "install", *options, *platforms, "--platform=manylinux2014_aarch64", *PROJECT["dependencies"]
    )
    assert "Would install" in output
