import shutil

import pytest

from support.common import ROOT
from support.install import run_pip, tracked_files


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    # It is built from a copy, since setuptools would add whatever an earlier build left in build/.
    for name in tracked_files():
        (folder / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(ROOT / name, folder / "source" / name)
    run_pip("wheel", "--no-deps", "--wheel-dir", folder, folder / "source")
    shutil.rmtree(folder / "source")
    return next(folder.glob("evenkeel-*.whl"))
