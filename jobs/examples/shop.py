"""A generated log of a shop's impressions: python -m evenkeel.jobs.examples.shop FOLDER

What a user wants follows from pairs of features, and from none alone. Clicks are common and fall with the position.
Purchases are rare, and follow much the same taste.
"""

import sys
from pathlib import Path

import numpy as np

from evenkeel.jobs.examples.clicks import write_csv
from evenkeel.monitor.common.arrays import Array

_FIELDS = {"region": 30, "device": 12, "hour": 24, "category": 40, "brand": 40, "shop": 30}
_CROSSES = [("region", "brand"), ("device", "category"), ("hour", "shop"), ("category", "brand")]
_FACTORS, _POSITIONS = 2, 8


def impressions(rows: int, seed: int = 0) -> dict[str, Array]:
    """Draw rows. The shop and its users are the same for every seed."""
    world, random = np.random.default_rng(0), np.random.default_rng([1, seed])
    ids = {name: random.integers(count, size=rows) for name, count in _FIELDS.items()}
    price, position = random.normal(size=rows), random.integers(_POSITIONS, size=rows)

    def factors(name: str) -> Array:
        drawn = world.normal(size=(_FIELDS[name], _FACTORS))
        return np.asarray((drawn - drawn.mean(axis=0))[ids[name]])

    crosses = [np.vecdot(factors(one), factors(other)) for one, other in _CROSSES]
    taste = 0.5 * (sum(crosses) + price * factors("region")[:, 0])
    clicked = random.logistic(size=rows) < taste - 0.25 * position - 0.5
    bought = clicked & (random.logistic(size=rows) < 0.8 * taste - 0.4 * price - 5)
    seconds = np.exp(3.5 + 0.3 * taste + 0.5 * random.normal(size=rows)).round(1)
    return {name: np.char.add(name[0], own.astype(str)) for name, own in ids.items()} | {
        "price": np.exp(3 + price).round(2),
        "position": 1 + position,
        "clicked": clicked.astype(int),
        "bought": bought.astype(int),
        "seconds": np.where(clicked, seconds.astype(str), ""),
    }


if __name__ == "__main__":
    if len(sys.argv) != 2 or not Path(sys.argv[1]).is_dir():
        sys.exit(__doc__)
    write_csv(impressions(200_000), Path(sys.argv[1]) / "shop.csv")
