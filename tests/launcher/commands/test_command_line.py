import subprocess
import sys

import pytest

from support.common import evenkeel, small_job


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--inject", "nan-predictoin@3"], "Did you mean nan-prediction?"),
        (["--inject", "drift@3:2"], "the ranks are 0 to 0"),
        (["--inject", "drift@61"], "the steps are 1 to 60"),
        (["--run-dir", "."], "a run would overwrite job.yaml"),
    ],
)
def test_a_mistake_is_exit_2_with_nothing_written(tmp_path, arguments, message):
    small_job(tmp_path)
    stderr = evenkeel("run", "job.yaml", *arguments, status=2, cwd=tmp_path).stderr
    assert message in stderr
    assert "Traceback" not in stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["clicks.csv", "job.yaml"]


def test_status_of_a_folder_that_is_no_run(tmp_path):
    assert "is not a run folder" in evenkeel("status", tmp_path, status=2).stderr


def test_help_and_status_load_nothing_heavy(tmp_path):
    (tmp_path / "events.jsonl").touch()
    program = (
        "import sys; from evenkeel.launcher.cli import app; app(sys.argv[1:], standalone_mode=False);"
        "assert not {'tensorflow', 'numpy', 'pyarrow', 'mpi4py', 'rich'} & set(sys.modules)"
    )
    for arguments in (["--help"], ["status", tmp_path]):
        subprocess.run([sys.executable, "-c", program, *arguments], check=True, capture_output=True)
