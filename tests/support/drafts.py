"""Small tables in the layouts of public data sets, and a short way from them to a drafted job."""

import numpy as np

from evenkeel.jobs.job_file import load_job
from evenkeel.launcher.commands.data import init

ROWS = 1200
_random = np.random.default_rng(0)


def normal(seed, size=ROWS):
    return np.random.default_rng(seed).normal(size=size).round(3)


def sentences(seed, words):
    letters = np.random.default_rng(0).choice(list("abcdefghijklmnop"), (1500, 5))
    vocabulary = ["".join(word) for word in letters]
    return np.array([" ".join(row) for row in np.random.default_rng(seed).choice(vocabulary, (ROWS, words))])


X = normal(1)
Y = (_random.logistic(size=ROWS) < 2 * X).astype(int)
COIN = _random.integers(2, size=ROWS)
USER, ITEM = _random.integers(70, size=ROWS), _random.zipf(1.3, ROWS) % 90
RATING = np.clip((3 + normal(2)[USER] + normal(3)[ITEM] + normal(4) / 2).round(), 1, 5).astype(int)
SECONDS = 1_600_000_000 + _random.integers(10**7, size=ROWS)


def write_table(path, columns, delimiter=","):
    """A list of columns is written without a header."""
    header, cells = ([list(columns)], columns.values()) if isinstance(columns, dict) else ([], columns)
    rows = header + list(zip(*(np.asarray(own).tolist() for own in cells), strict=True))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{delimiter.join(map(str, row))}\n" for row in rows))
    return path


def draft_job(folder, location, **flags):
    """The job and its text."""
    init(str(location), folder / "job.yaml", **flags)
    return load_job(folder / "job.yaml"), (folder / "job.yaml").read_text()


def draft_table(folder, columns, delimiter=",", **flags):
    return draft_job(folder, write_table(folder / "rows.txt", columns, delimiter), **flags)


def kinds(job):
    return {name: feature.kind for name, feature in job.model.inputs().items()}


def unused_columns(text):
    notes = (line.removeprefix("  # Not used: ") for line in text.splitlines() if "# Not used: " in line)
    return dict(note.removesuffix(")").split(" (", 1) for note in notes)
