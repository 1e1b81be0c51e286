"""The files that say how Evenkeel is installed agree. tests/install/test_wheel.py installs it."""

import re
import tomllib

from packaging.requirements import Requirement

from support.common import ROOT

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def test_every_dependency_has_a_tested_version_within_its_range():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = [Requirement(line) for line in lines if not line.startswith("#")]
    project = PYPROJECT["project"]
    for wanted in map(Requirement, [*project["dependencies"], *project["optional-dependencies"]["dev"]]):
        versions = [str(pin.specifier).removeprefix("==") for pin in pins if pin.name == wanted.name]
        assert versions and all(map(wanted.specifier.contains, versions)), f"{wanted} in constraints.txt"


def test_the_image_is_built_from_every_folder_of_the_package():
    copied = re.findall(r"(?m)^COPY (\w+) /source/\1$", (ROOT / "deploy/Dockerfile").read_text())
    assert sorted(copied) == sorted(PYPROJECT["tool"]["setuptools"]["package-dir"].values())
