"""`evenkeel init`, then `evenkeel run` on the draft as it stands, beside a baseline from scikit-learn."""

import json
import subprocess
import sysconfig
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow.parquet
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import OneHotEncoder

from benchmarks.quality.draft_tasks import TASKS, Task
from benchmarks.speed.results import Figure, Table
from evenkeel.jobs.data.cache.column import Column
from evenkeel.jobs.data.cache.rows import read_chunks
from evenkeel.jobs.data.files import find_files
from evenkeel.jobs.job_file import load_job
from evenkeel.jobs.spec.data import Source
from evenkeel.jobs.spec.job import Job

Cells = dict[str, np.ndarray]

_SCORE, _LABEL = "{:.4f}", "the label"


def _evenkeel(folder: Path, *arguments: str) -> str:
    command = [Path(sysconfig.get_path("scripts")) / "evenkeel", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(
            f"`{arguments[0]}` ended with status {done.returncode}:\n{done.stdout}{done.stderr}"
        )
    return done.stdout


def _read(job: Job, sources: list[Source]) -> Cells:
    """Return the cells of the draft's features as text, and the label's unless every row is positive."""
    names = list(job.model.inputs())
    has_label = sources[0].label is None and "label" in job.data.model_fields_set
    wanted = [Column(name, "verbatim") for name in [*names, job.data.label.column][: len(names) + has_label]]
    cells: dict[str, list[str]] = {name: [] for name in [*names, _LABEL]}
    for source in sources:
        for chunk in read_chunks(find_files(source)[0], source, wanted, {}):
            for name in names:
                cells[name] += map(str, chunk.columns[name].to_pylist())
            own = chunk.columns[job.data.label.column].to_pylist() if has_label else None
            cells[_LABEL] += own or [str(source.label)] * len(chunk.lines)
    return {name: np.array(own, object) for name, own in cells.items()}


def _positives(job: Job, rows: Cells) -> np.ndarray:
    if job.data.label.at_least is not None:
        return rows[_LABEL].astype(float) >= job.data.label.at_least
    return rows[_LABEL] == (job.data.label.positive or max(rows[_LABEL]))


def _logistic_regression(job: Job, train: Cells, test: Cells) -> float:
    """Fit it to the draft's features, with the penalty that does best on a tenth of the training rows."""
    size, blocks = len(train[_LABEL]), []
    for name, feature in job.model.inputs().items():
        cells = np.concatenate([train[name], test[name]])
        if feature.kind == "number":
            values = np.where(np.isin(cells, ["", *(feature.missing or ())]), "nan", cells).astype(float)
            values = np.sign(values) * np.log1p(np.abs(values)) if feature.normalize == "log" else values
            values = (values - np.nanmean(values[:size])) / np.nanstd(values[:size])
            blocks.append(sparse.csr_matrix(np.nan_to_num(values)[:, None]))
        elif feature.kind == "text":
            blocks.append(TfidfVectorizer().fit(cells[:size]).transform(cells))
        else:
            blocks.append(OneHotEncoder().fit_transform(cells[:, None]))
    inputs, labels = sparse.hstack(blocks, "csr"), _positives(job, train)
    own, is_held = inputs[:size], np.random.default_rng(0).random(size) < 0.1
    models = [
        LogisticRegression(C=c, max_iter=1000).fit(own[~is_held], labels[~is_held])
        for c in (0.01, 0.1, 1, 10)
    ]
    best = max(
        models, key=lambda model: roc_auc_score(labels[is_held], model.decision_function(own[is_held]))
    )
    return roc_auc_score(_positives(job, test), best.decision_function(inputs[size:]))


def _baseline(job: Job, train: Cells, test: Cells) -> tuple[str, str, float]:
    """Return the metric, the baseline's name, and its value on the test rows."""
    model = job.model
    if model.kind == "dssm":
        user, item = next(iter(model.user)), next(iter(model.item))
        if model.item[item].kind == "text":
            catalogue = list({*train[item], *test[item]})
            weigher = TfidfVectorizer(sublinear_tf=True).fit([*{*train[user], *test[user]}, *catalogue])
            queries = weigher.transform(test[user])
            own = np.ravel(queries.multiply(weigher.transform(test[item])).sum(axis=1))
            if model.loss == "logistic":
                return "auc", "token overlap", roc_auc_score(_positives(job, test), own)
            items = weigher.transform(catalogue).T.tocsr()
            # A tie counts against the right item, as in Evenkeel's own recall.
            ranks = [np.sum((queries[at] @ items).toarray() >= own[at] - 1e-9) for at in range(len(own))]
            return "recall_at_10", "token overlap", float(np.mean(np.array(ranks) <= 10))
        if model.loss == "softmax":
            top = {name for name, _ in Counter(train[item]).most_common(100)}
            return "recall_at_100", "popularity", float(np.mean([name in top for name in test[item]]))
    return "auc", "logistic regression", _logistic_regression(job, train, test)


def _test(folder: Path, task: Task, metric: str) -> float:
    if not any(task.tests.values()):
        return json.loads(_evenkeel(folder, "evaluate", "run", *task.tests, "--json"))["metrics"][metric]
    scores = []
    for file in task.tests:
        _evenkeel(folder, "predict", "run", file, "-o", f"{len(scores)}.parquet")
        rows = pyarrow.parquet.read_table(folder / f"{len(scores)}.parquet").to_pylist()
        scores.append([row["probability"] for row in rows])
    return roc_auc_score(np.repeat([0, 1], list(map(len, scores))), np.concatenate(scores))


def measure(title: str, folder: Path) -> list[Figure]:
    task = TASKS[title](folder)
    confidence = _evenkeel(folder, "init", task.train, *task.flags).split("Confidence: ")[1].split(".")[0]
    job = load_job(folder / "job.yaml")
    tests = [
        job.data.train[0].model_copy(update={"files": [str(folder / file)], "label": label})
        for file, label in task.tests.items()
    ]
    metric, name, baseline = _baseline(job, _read(job, job.data.train), _read(job, tests))
    _evenkeel(folder, "run", "job.yaml", "--run-dir", "run")
    return [
        Figure(
            f"{title}, confidence {confidence}: {metric}", [_test(folder, task, metric)], _SCORE, baseline
        ),
        Figure(f"  {name}", [baseline], _SCORE),
    ]


def drafts(scratch: Path) -> Table:
    table = Table("Drafts of `init`, unedited")
    for number, title in enumerate(TASKS):
        (scratch / str(number)).mkdir()
        try:
            table.figures += measure(title, scratch / str(number))
        except RuntimeError as error:
            table.notes.append(f"{title} is missed: {error}")
    return table
