"""The classifiers, the language model and seq2seq: each example once, as it stands."""

import os
import shutil
from pathlib import Path
from typing import Any

from benchmarks.quality.runs import EXAMPLES, run
from benchmarks.speed.results import Figure, Table
from evenkeel.jobs.examples import generated


def _figures(title: str, summary: dict[str, Any], score: str, **target: float) -> list[Figure]:
    """Of the last step, so no choice is made on the rows that score it."""
    return [
        Figure(title, [summary["metrics"]["validation"][score]], "{:.3f}", **target),
        Figure("  its seconds", [summary["seconds"]], "{:.0f}", at_most=300),
    ]


def classifiers(scratch: Path) -> Table:
    generated.shifted(scratch)
    job = shutil.copyfile(EXAMPLES / "shifted.yaml", scratch / "shifted.yaml")
    hidden, plain = run(job), run(job, "model.adversary.strength=0")
    figures = [
        *_figures("MAGIC: AUC", run(EXAMPLES / "magic.yaml"), "auc", at_least=0.93),
        *_figures("FACT: AUC", run(EXAMPLES / "fact.yaml"), "auc"),
        *_figures("Reviews: accuracy", run(EXAMPLES / "reviews.yaml"), "accuracy", at_least=0.76),
        *_figures("Planted shift: the domain's AUC", hidden, "domain_auc", at_most=0.55),
        _figures("  without reversal", plain, "domain_auc")[0],
        _figures("Planted shift: the task's AUC", hidden, "auc")[0],
        Figure("Accuracy in the unlabelled domain", [hidden["metrics"]["measured"]["accuracy"]], "{:.3f}"),
        Figure("  without reversal", [plain["metrics"]["measured"]["accuracy"]], "{:.3f}"),
    ]
    return Table("Classifiers", figures)


def texts(scratch: Path) -> Table:
    generated.digits(scratch)
    reversal = shutil.copyfile(EXAMPLES / "reversal.yaml", scratch / "reversal.yaml")
    # The unused third column is emptied and read as the input, so the split stays the same.
    pairs = (line.rpartition("\t")[0] for line in Path(os.environ["PAIRS"]).read_text().splitlines())
    (scratch / "blank.txt").write_text("".join(f"{pair}\t\n" for pair in pairs))
    blank = f"data.train.files={scratch / 'blank.txt'}", "model.input.column=credit"
    figures = [
        *_figures("Shakespeare: perplexity", run(EXAMPLES / "shakespeare.yaml"), "perplexity", at_most=7),
        *_figures("Digits: reversed exactly", run(reversal), "exact", at_least=0.95),
        *_figures("Tatoeba: perplexity", run(EXAMPLES / "translation.yaml"), "perplexity"),
        _figures("  with the input blanked", run(EXAMPLES / "translation.yaml", *blank), "perplexity")[0],
    ]
    return Table("Text models", figures)
