"""The tutorial's commands work in turn, and print what it shows."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.docs import SHOWN

INTERPRETERS = {"sh": ["bash", "-e", "-c"], "py": [sys.executable, "-c"]}


def lines_not_printed(shown, printed):
    """Numbers may differ between processors, and `...` stands for any text."""

    def without_numbers(text):
        return re.sub(r"\d+(\.\d+)?(e-?\d+)?", "0", text)

    def is_printed(line):
        pattern = ".*".join(map(re.escape, without_numbers(line).split("...")))
        return re.search(f"^{pattern}$", without_numbers(printed), re.MULTILINE)

    return [line for line in shown.splitlines() if not is_printed(line)]


def test_a_changed_word_is_noticed_and_a_changed_number_is_not():
    shown = "AUC 0.81 of .../day-1\naccepted by 2 gates\n"
    assert lines_not_printed(shown, "AUC 0.8 of /runs/day-1\nrejected by 2 gates\n") == [
        "accepted by 2 gates"
    ]


@pytest.mark.long
def test_each_step_prints_what_the_tutorial_shows(tmp_path):
    blocks = [shown for shown in SHOWN if shown.page == "docs/tutorial.md" and shown.language != "inline"]
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    assert blocks
    for step, output in zip(blocks[::2], blocks[1::2], strict=True):
        command = [*INTERPRETERS[step.language], step.text]
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300
        )
        printed, status = done.stdout + done.stderr, re.search(r"# exits with status (\d+)", step.text)
        assert done.returncode == (int(status[1]) if status else 0), f"{step}\n{printed}"
        assert not lines_not_printed(output.text, printed), f"{output}\n{printed}"
