"""Tables of generated and real rows. A table maps each column's name to an array."""

import os
from pathlib import Path

import numpy as np
import pyarrow.csv
from numpy.random import Generator

Table = dict[str, np.ndarray]

USERS, ITEMS = 200, 100
REAL_DATA = Path(os.environ.get("EVENKEEL_TEST_DATA") or Path(__file__).parents[3] / "shared" / "data")
MOVIELENS = REAL_DATA / "ml-latest-small" / "ratings.csv"
MAGIC = REAL_DATA / "magic04" / "magic04.data"
SHAKESPEARE = REAL_DATA / "shakespeare" / "input.txt"


def count_rows(table: Table) -> int:
    return len(table["label"])


def take_rows(table: Table, rows: np.ndarray) -> Table:
    return {name: values[rows] for name, values in table.items()}


def split_into_files(table: Table, prefix: str, files: int) -> dict[str, Table]:
    parts = np.array_split(np.arange(count_rows(table)), files)
    return {f"{prefix}-{number:02}.csv": take_rows(table, rows) for number, rows in enumerate(parts)}


class Population:
    """Users and items with hidden tastes, from which training and validation rows are drawn alike.

    Of the numeric columns, `x` predicts the label and has the given distribution, `z` predicts it weakly,
    and `amount` is positive noise.
    """

    def __init__(self, rng: Generator, distribution: str) -> None:
        self._rng, self._distribution = rng, distribution
        self._affinity = (
            0.5 * rng.normal(size=(USERS, 3)) @ rng.normal(size=(3, ITEMS))
            + 0.6 * rng.normal(size=(USERS, 1))
            + 0.8 * rng.normal(size=ITEMS)
        )
        self._tail = rng.uniform(0.8, 1.6)

    def draw_clicks(self, rows: int, positive_share: float, logit_shift: np.ndarray | float = 0.0) -> Table:
        """`positive_share` is the share of positives before `logit_shift` is added to each row."""
        table, logits = self._draw_features(rows)
        logits += self._rng.logistic(size=rows)
        is_positive = logits + logit_shift > np.quantile(logits, 1 - positive_share)
        return table | {"label": is_positive.astype(int)}

    def draw_classes(self, rows: int, shares: np.ndarray) -> Table:
        table, logits = self._draw_features(rows)
        logits += 0.5 * self._rng.logistic(size=rows)
        classes = np.searchsorted(np.quantile(logits, np.cumsum(shares)[:-1]), logits)
        return table | {"label": np.char.add("class_", classes.astype(str))}

    def draw_spend(self, rows: int, noise: float, unit: float) -> Table:
        """The label is lognormal, as money spent or time watched is."""
        table, logits = self._draw_features(rows)
        return table | {"label": unit * np.exp(0.35 * logits + noise * self._rng.normal(size=rows))}

    def draw_purchases(self, rows: int) -> Table:
        """Every row is positive: a user, and the item that they chose."""
        users = self._rng.integers(USERS, size=rows)
        bounds = np.cumsum(np.exp(1.5 * self._affinity), axis=1)
        items = (bounds[users] < (bounds[users, -1] * self._rng.random(rows))[:, None]).sum(axis=1)
        return {"user": users, "item": items, "label": np.ones(rows, int)}

    def _draw_features(self, rows: int) -> tuple[Table, np.ndarray]:
        users, items = self._rng.integers(USERS, size=rows), self._rng.integers(ITEMS, size=rows)
        signal, z, noise = self._rng.normal(size=(3, rows))
        numbers = {"x": self._distribute(signal), "z": z, "amount": np.exp(0.5 * noise)}
        table = {"user": users, "item": items} | {name: values.round(4) for name, values in numbers.items()}
        return table, self._affinity[users, items] + 1.4 * signal + 0.5 * z

    def _distribute(self, signal: np.ndarray) -> np.ndarray:
        """Map a standard normal signal to this population's distribution, keeping its order."""
        match self._distribution:
            case "lognormal":
                return np.exp(self._tail * signal)
            case "pareto":
                share_above = (np.argsort(np.argsort(-signal)) + self._rng.random(len(signal))) / len(signal)
                return share_above ** (-self._tail / 2.4)
            case "sparse":
                return np.where(signal > self._tail, signal, 0.0)
            case "wide":
                return 10 + 8 * signal
        return signal


def read_movielens() -> Table:
    """The rows are sorted by user, as in the download."""
    ratings = pyarrow.csv.read_csv(MOVIELENS)
    users, items, stars = (ratings[name].to_numpy() for name in ("userId", "movieId", "rating"))
    return {"user": users, "item": items, "label": (stars >= 4).astype(int)}


def read_magic() -> Table:
    """The rows are sorted by label, as in the download. The most telling column, x9, is named `x`."""
    events = pyarrow.csv.read_csv(MAGIC)
    table = {name: events[name].to_numpy() for name in events.column_names}
    table["x"] = table.pop("x9")
    return table | {"label": (table["label"] == "h").astype(int)}
