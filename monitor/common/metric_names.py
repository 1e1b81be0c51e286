"""The names of an evaluation's metrics: how each is displayed, and whether higher is better."""

from collections.abc import Iterable, Mapping

COUNTS = ("rows", "positives", "negatives", "left_out_rows", "ranked_rows")

_BETTER_WHEN_LOWER = ("loss", "error", "entropy", "perplexity")
_IDEALS = {"calibration": 1.0, "domain_auc": 0.5}
_WORDS = {"auc": "AUC", "ndcg": "NDCG", "mrr": "MRR", "logloss": "log loss"}


def merit(name: str, value: float) -> float:
    """Return the value with its sign chosen so that higher is better."""
    if name in _IDEALS:
        return -abs(value - _IDEALS[name])
    return -value if name.endswith(_BETTER_WHEN_LOWER) else value


def display_name(name: str) -> str:
    return " ".join(_WORDS.get(word, word) for word in name.split("_")).replace(" at ", "@")


def as_stored(name: str, known: Iterable[str]) -> str:
    """Return a metric's stored name, such as `recall_at_10`, also for its displayed name, such as `recall@10`."""
    by_spelling = {spelling: own for own in known for spelling in (display_name(own).casefold(), own)}
    return by_spelling.get(name) or by_spelling.get(name.casefold(), name)


def headline(scores: Mapping[str, float | None]) -> str:
    """Return the name of the model's main metric, which each kind lists first."""
    return next((name for name in scores if name not in COUNTS), "auc")
