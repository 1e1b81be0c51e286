"""Writes the made-up data of an example: python -m evenkeel.jobs.examples.generated digits|shifted FOLDER"""

import sys
from pathlib import Path

import numpy as np

from evenkeel.jobs.examples.clicks import write_csv
from evenkeel.monitor.common.arrays import Array


def digits(folder: Path, rows: int = 20_000, longest: int = 10) -> None:
    """Write strings of digits with their reversals. No string repeats, so a held-out one is unseen."""
    random = np.random.default_rng(0)
    strings: dict[str, None] = {}
    while len(strings) < rows:
        strings["".join(map(str, random.integers(10, size=random.integers(1, longest + 1))))] = None
    order = random.permutation(list(strings))
    write_csv({"digits": order, "reversed": np.array([text[::-1] for text in order])}, folder / "digits.csv")


def shifted(folder: Path, rows: int = 10_000) -> None:
    """Write two domains. x1 to x4 predict the label in both. So does x5, but measurement shifts it, and x6 too."""
    random = np.random.default_rng(0)

    def events(shift: float) -> dict[str, Array]:
        labels = random.integers(2, size=rows)
        values = random.normal(size=(6, rows)) + np.outer([1, 1, 1, 1, 1.5, 0], labels)
        values[4:] += shift
        return {f"x{n}": column.round(4) for n, column in enumerate(values, 1)} | {"label": labels}

    write_csv(events(0), folder / "simulated.csv")
    write_csv(
        {name: values for name, values in events(3).items() if name != "label"}, folder / "measured.csv"
    )
    write_csv(events(3), folder / "measured-truth.csv")


if __name__ == "__main__":
    writers = {"digits": digits, "shifted": shifted}
    if len(sys.argv) != 3 or sys.argv[1] not in writers or not Path(sys.argv[2]).is_dir():
        sys.exit(__doc__)
    writers[sys.argv[1]](Path(sys.argv[2]))
