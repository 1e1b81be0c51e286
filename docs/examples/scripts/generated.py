"""Small generated data sets for the scripts in this folder. Each rank gets its own share of the training rows."""

import os

import numpy as np

RANK = int(os.environ.get("OMPI_COMM_WORLD_RANK", 0))
USERS, ITEMS, GENRES = 60, 48, 6
TRAINING_ROWS, TEST_ROWS = 1920, 512


def ratings():
    """Return training rows, test rows and the catalogue. A user mostly watches, and best rates, one genre."""
    prices = np.random.default_rng(0).normal(size=ITEMS).astype("float32")

    def draw(random, rows):
        user = random.integers(USERS, size=rows)
        genre = np.where(random.random(rows) < 0.8, user % GENRES, random.integers(GENRES, size=rows))
        item = GENRES * random.integers(ITEMS // GENRES, size=rows) + genre
        stars = (
            2 + user % 5 / 2 + (genre == user % GENRES) / 4 - prices[item] / 2 + random.normal(0, 0.3, rows)
        )
        return {"user": user, "item": item, "price": prices[item], "stars": stars.astype("float32")}

    train, test = _split(draw)
    _plant_nan(train["price"])
    return train, test, {"item": np.arange(ITEMS), "price": prices}


def digits():
    """Return training and test pairs of 8x8 images and their classes. Each class is a noisy pattern."""
    patterns = np.random.default_rng(0).random((10, 8, 8, 1))

    def draw(random, rows):
        labels = random.integers(10, size=rows)
        return (patterns[labels] + random.normal(0, 0.4, (rows, 8, 8, 1))).astype("float32"), labels

    train, test = _split(draw)
    _plant_nan(train[0])
    return train, test


def points():
    """Return training and test points of a cloud around (2, -1)."""
    train, test = _split(lambda random, rows: random.normal((2, -1), 0.5, (rows, 2)).astype("float32"))
    _plant_nan(train)
    return train, test


def _split(draw):
    return draw(np.random.default_rng([1, RANK]), TRAINING_ROWS), draw(np.random.default_rng(2), TEST_ROWS)


def _plant_nan(values):
    """NAN_ROW=1:700 spoils row 700 of rank 1."""
    rank, _, row = os.environ.get("NAN_ROW", "").partition(":")
    if rank == str(RANK):
        values[int(row)] = np.nan
