"""`evenkeel doctor` on this host. Several hosts are in `cluster/test_many_hosts.py`."""

import os

from support.common import evenkeel


def test_an_mpi_library_that_cannot_be_loaded_is_named_with_its_fix(tmp_path):
    environment = os.environ | {"MPI4PY_LIBMPI": str(tmp_path / "missing.so")}
    output = evenkeel("doctor", status=4, env=environment, cwd=tmp_path).stdout
    assert output.count("FAIL  mpi4py") == 1
    assert "missing.so" in output and "Point MPI4PY_LIBMPI" in output


def test_without_a_job_file_only_cluster_settings_are_taken():
    assert "Did you mean hosts?" in evenkeel("doctor", "--set", "cluster.hots=a", status=2).stderr
    assert "train: unknown key" in evenkeel("doctor", "--set", "train.epochs=1", status=2).stderr
