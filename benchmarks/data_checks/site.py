"""A generated click log with the ordinary variation of a real one. Its rhythms and sizes are drawn from a seed."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

Hour = dict[str, np.ndarray]

HOURS = 24
FEATURES = {
    "user": "id",
    "session": "id",
    "device": "id",
    "age": "number",
    "dwell": "number",
    "spend": "number",
    "hour": "number",
    "weekday": "id",
    "is_weekend": "number",
    "item": "id",
    "category": "id",
    "tags": "ids",
    "price": "number",
    "score": "number",
}
_WEEKDAYS = np.array(["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"])
_DEVICES = np.array(["phone", "desktop", "tablet", "tv"])
_MAX_DAYS = 400


class Site:
    """Traffic, click rate, devices and prices follow the hour and the week. The site grows, and its ids churn."""

    def __init__(self, seed: int, rows_per_hour: int | None = None) -> None:
        self._seed, rng = seed, np.random.default_rng([seed, 0])
        drawn_rows = int(rng.choice([1000, 2000, 4000]))
        self._rows = rows_per_hour or drawn_rows
        self._users, self._items = int(rng.choice([3000, 20_000, 200_000])), int(rng.choice([500, 5000]))
        self._user_churn, self._item_churn = rng.uniform(0.005, 0.05), rng.uniform(0.01, 0.1)
        self._growth, self._inflation = rng.uniform(1, 1.03), rng.uniform(1, 1.01)
        self._daily_traffic, self._daily_clicks = rng.uniform(0.3, 0.8), rng.uniform(0.1, 0.4)
        self._weekend_traffic, self._weekend_clicks = rng.uniform(0.6, 1.5), rng.uniform(-0.35, 0.35)
        self._weekend_price, self._first_weekday = rng.uniform(0.85, 1.2), int(rng.integers(7))
        self._bias, self._price_spread = rng.uniform(-3.8, -1.5), rng.uniform(0.4, 1.2)
        self._missing_age, self._popularity = rng.choice([0, 0.05, 0.3]), rng.uniform(1, 3)
        self._item_traits = rng.normal(size=(3, self._items * _MAX_DAYS // 8))
        self._ages = rng.gamma(6, 4, 1 << 16).round() + 16

    def day(self, day: int) -> list[Hour]:
        return [self._hour(day, hour) for hour in range(HOURS)]

    def _hour(self, day: int, hour: int) -> Hour:
        rng = np.random.default_rng([self._seed, 1 + day, hour])
        weekday, wave = (self._first_weekday + day) % 7, -np.cos(2 * np.pi * (hour - 3) / HOURS)
        is_weekend, now = weekday >= 5, day + hour / HOURS
        traffic = self._rows * self._growth**day * (1 + self._daily_traffic * wave) * rng.lognormal(0, 0.1)
        traffic *= self._weekend_traffic if is_weekend else 1
        # Now and then a file is tiny.
        rows = int(rng.integers(1, 60)) if rng.random() < 0.02 else round(traffic)

        # Each visit has a few rows of one user. Users come and go all day, and new items arrive at midnight.
        visit = np.cumsum(rng.random(rows) < 0.4)
        visitors = (self._users * (self._user_churn * now + rng.random(visit[-1] + 1) ** 2)).astype(int)
        user = visitors[visit]
        item = (self._items * (self._item_churn * day + 1 - rng.random(rows) ** self._popularity)).astype(int)
        appeal, cost, kind = self._item_traits[:, item]
        price = np.exp(3 + self._price_spread * (0.8 * cost + 0.6 * rng.normal(size=rows)))
        price *= self._inflation**day * (self._weekend_price if is_weekend else 1)
        desktop = 0.3 + 0.1 * wave - 0.12 * is_weekend
        device = rng.choice(4, visit[-1] + 1, p=[0.85 - desktop, desktop, 0.1, 0.05])[visit]
        score = rng.normal(size=rows)
        logit = self._bias + 0.7 * appeal - 0.4 * cost + 0.6 * score + self._daily_clicks * wave
        logit += self._weekend_clicks * is_weekend
        tags = np.empty(rows, object)
        tags[:] = [
            " ".join(f"t{(7 * own + n) % 300}" for n in range(length))
            for own, length in zip(item.tolist(), (item % 5 + 1).tolist(), strict=True)
        ]
        return {
            "user": np.char.add("u", user.astype(str)),
            "session": np.char.add(f"s{day}-{hour}-", visit.astype(str)),
            "device": _DEVICES[device],
            "age": np.where(
                user * 7919 % 100 < 100 * self._missing_age, np.nan, self._ages[user % (1 << 16)]
            ),
            "dwell": rng.exponential(5 * (1 + 0.2 * wave + 0.2 * is_weekend), rows).round(1),
            "spend": np.where(rng.random(rows) < 0.8, 0, 10 * (1 + rng.pareto(1.8, rows))).round(2),
            "hour": np.full(rows, float(hour)),
            "weekday": np.full(rows, _WEEKDAYS[weekday]),
            "is_weekend": np.full(rows, float(is_weekend)),
            "item": np.char.add("i", item.astype(str)),
            "category": np.char.add("c", (np.abs(kind) * 8).astype(int).astype(str)),
            "tags": tags,
            "price": price.round(2),
            "score": score.round(3),
            "click": (rng.random(rows) < 1 / (1 + np.exp(-logit))).astype(int),
        }


def write_day(hours: list[Hour], folder: Path) -> Path:
    folder.mkdir(parents=True)
    for number, columns in enumerate(hours):
        table = pa.table({name: pa.array(values, from_pandas=True) for name, values in columns.items()})
        pyarrow.parquet.write_table(table, folder / f"{number:02}.parquet")
    return folder


def job_of_day(folder: Path, cache: Path) -> dict[str, Any]:
    return {
        "data": {"train": str(folder), "label": "click", "order": "files", "cache": str(cache)},
        "model": {"kind": "classifier", "features": FEATURES},
        "accept": {"data": True},
    }
