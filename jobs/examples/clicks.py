"""A generated click log. Nothing in it comes from real people: tastes and clicks are drawn from a seed."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from evenkeel.monitor.common.arrays import Array

_TRAITS = 4
_CATEGORIES = 12
_HISTORY_ITEMS = 4


@dataclass(frozen=True, kw_only=True)
class ClickLog:
    rows: int = 60_000
    users: int = 600
    items: int = 400
    click_rate: float = 0.25
    daily_swing: float = 0.0
    """How far the log odds of a click rise and fall over the log, which spans one day."""
    new_user_rows: int = 0
    """Rows of users who have no history yet."""
    seed: int = 0

    def columns(self) -> dict[str, Array]:
        random = np.random.default_rng(self.seed)
        categories = random.integers(_CATEGORIES, size=self.items)
        item_traits = random.normal(size=(_CATEGORIES, _TRAITS))[categories] + 0.3 * random.normal(
            size=(self.items, _TRAITS)
        )
        user_traits = random.normal(size=(self.users, _TRAITS))
        prices = random.lognormal(3, 0.6, self.items).round(2)
        appeal = random.normal(scale=0.7, size=self.items) - 0.6 * (np.log(prices) - 3)
        liked = np.argsort(-user_traits @ item_traits.T + 2 * random.gumbel(size=(self.users, self.items)))
        histories = np.array([" ".join(f"i{item}" for item in own[:_HISTORY_ITEMS]) for own in liked], object)

        user, item = random.integers(self.users, size=self.rows), random.integers(self.items, size=self.rows)
        odds = 0.7 * (user_traits[user] * item_traits[item]).sum(axis=1) + appeal[item]
        odds += self.daily_swing * np.sin(np.linspace(0, 2 * np.pi, self.rows))
        noisy = odds + random.logistic(size=self.rows)
        names, history = np.char.add("u", user.astype(str)).astype(object), histories[user]
        for number, row in enumerate(random.choice(self.rows, self.new_user_rows, replace=False)):
            names[row], history[row] = f"new{number // 2}", ""
        return {
            "user": names,
            "history": history,
            "item": np.char.add("i", item.astype(str)),
            "category": np.char.add("c", categories[item].astype(str)),
            "price": prices[item],
            "clicked": (noisy > np.quantile(noisy, 1 - self.click_rate)).astype(np.int8),
        }


def write_csv(columns: dict[str, Array], path: Path) -> None:
    with path.open("wb") as file:
        file.write(",".join(columns).encode() + b"\n")
        options = pyarrow.csv.WriteOptions(include_header=False, quoting_style="none")
        pyarrow.csv.write_csv(pa.table(columns), file, options)
