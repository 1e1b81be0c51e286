import re

from support.common import ROOT, evenkeel


def test_the_copy_has_a_job_that_is_ready_and_all_that_the_manual_links_to(tmp_path):
    folder = tmp_path / "my examples"
    assert "evenkeel run 'my examples/jobs" in evenkeel("examples", folder.name, cwd=tmp_path).stdout
    assert "is ready to run" in evenkeel("check", folder / "jobs/examples/clicks.yaml").stdout
    for name in ("deploy/prometheus/rules.yml", "docs/examples/loop_guarded.py", "docs/job-file.schema.json"):
        assert (folder / name).read_bytes() == (ROOT / name).read_bytes()
    guides = folder / "docs/how-to"
    for page in ("slurm.md", "kubernetes.md", "monitoring.md"):
        targets = re.findall(r"\]\((\.\./\.\./deploy[^)#]*)", (guides / page).read_text())
        assert targets
        assert all((guides / target).exists() for target in targets)
    assert not list(folder.rglob("__*")) and not (folder / "docs/generate").exists()


def test_nothing_is_overwritten(tmp_path):
    (tmp_path / "mine").write_text("kept")
    assert "is not empty" in evenkeel("examples", tmp_path, status=2).stderr
    assert "Not a directory" in evenkeel("examples", tmp_path / "mine", status=2).stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["kept"]
