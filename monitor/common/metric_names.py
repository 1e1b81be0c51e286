"""What the names in an evaluation's scores mean."""

from collections.abc import Iterable, Mapping

COUNTS = ("rows", "positives", "negatives", "left_out_rows", "ranked_rows")

_BETTER_WHEN_LOWER = ("loss", "error", "entropy", "perplexity")
_IDEALS = {"calibration": 1.0, "domain_auc": 0.5}
_WORDS = {"auc": "AUC", "ndcg": "NDCG", "mrr": "MRR", "logloss": "log loss"}


def merit(name: str, value: float) -> float:
    """The value, turned so that higher is better."""
    if name in _IDEALS:
        return -abs(value - _IDEALS[name])
    return -value if name.endswith(_BETTER_WHEN_LOWER) else value


def display_name(name: str) -> str:
    return " ".join(_WORDS.get(word, word) for word in name.split("_")).replace(" at ", "@")


def as_stored(name: str, known: Iterable[str]) -> str:
    """A score may be named as the terminal prints it, such as `recall@10` for `recall_at_10`."""
    by_spelling = {spelling: own for own in known for spelling in (display_name(own).casefold(), own)}
    return by_spelling.get(name) or by_spelling.get(name.casefold(), name)


def headline(scores: Mapping[str, float | None]) -> str:
    """The score that stands for the model: each kind lists its own first."""
    return next((name for name in scores if name not in COUNTS), "auc")
