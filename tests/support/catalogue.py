"""A chain of days on which users and items come and go."""

from collections import defaultdict

import numpy as np
import yaml

from support.common import train_here
from support.inference import read_rows, write_rows

HISTORY = {"kind": "ids", "max_length": 50, "history": {"of": "item", "by": "user", "time": "time"}}
MODEL = {
    "kind": "dssm",
    "user": {"user": "id", "age": "number", "history": HISTORY},
    "item": {
        "item": "id",
        "price": {"kind": "number", "normalize": "none"},
        "tags": {"kind": "ids", "separator": "|", "max_length": 2},
        "genre": "id",
    },
    "layers": [8],
    "embedding_dim": 4,
    "loss": "softmax",
    "top_k": [3, 10],
}


def day_rows(day):
    """Day N has the users from 5N to 5N + 19 and the items from 10N to 10N + 29, whose prices change."""
    random, count = np.random.default_rng(day), 300
    users, items = (
        5 * day + random.integers(20, size=count),
        10 * day + (30 * random.random(count) ** 2).astype(int),
    )
    return [
        {
            "user": f"u{user}",
            "age": f"{user + day}",
            "item": f"i{item}",
            "price": f"{random.random():.3f}",
            "tags": f"t{item % 2}|t{item % 5}|t{item % 7}",
            "time": day * count + number,
        }
        for number, (user, item) in enumerate(zip(users, items, strict=True))
    ]


def write_side_table(folder, items=range(100), shift=0):
    rows = [{"item": f"i{n}", "genre": f"g{(n + shift) % 3}", "title": f"Film {n}"} for n in items]
    write_rows(folder / "items.csv", rows)


def train_day(folder, day, *overrides, rows=None, model=None, name=None, parent=None, **options):
    """Train on one day and validate on the next one's first rows. The parent is the day before, if that has run."""
    write_rows(folder / f"day-{day}.csv", rows or day_rows(day))
    # Some validation rows name items that only the first day has trained on.
    after = day_rows(day + 1)[:150]
    after[:5] = [row | {"item": f"i{number}"} for number, row in enumerate(after[:5])]
    write_rows(folder / f"after-{day}.csv", after)
    if not (folder / "items.csv").exists():
        write_side_table(folder)
    data = {
        "train": f"day-{day}.csv",
        "validation": f"after-{day}.csv",
        "join": {"files": "items.csv", "key": "item"},
    }
    job = {"data": data, "model": MODEL | (model or {}), "train": {"epochs": 2, "batch_size": 32}}
    if (parent := parent or folder / f"run-{day - 1}").exists():
        job["train"]["init_from"] = str(parent)
    (file := folder / "job.yaml").write_text(yaml.safe_dump(job, sort_keys=False))
    run = folder / (name or f"run-{day}")
    assert train_here(file, run, *overrides, **options)["state"] == "finished"
    return run


def grouped(rows, by="user", of="item"):
    found = defaultdict(list)
    for row in rows:
        found[row[by]].append(row[of])
    return found


def score_lists(lists, file, cutoffs):
    """Evaluate each user's list of items on a file of clicks, without any of Evenkeel's code."""
    rows, scores = read_rows(file), {}
    wanted = {user: set(items) for user, items in grouped(rows).items()}
    for k in cutoffs:
        gains = {
            user: {item: 1 / np.log2(2 + n) for n, item in enumerate(lists[user][:k])} for user in wanted
        }
        by_row = np.array([gains[row["user"]].get(row["item"], 0) for row in rows])
        hits = [[gain for item, gain in gains[user].items() if item in own] for user, own in wanted.items()]
        sizes = [len(own) for own in wanted.values()]
        ideals = [sum(1 / np.log2(2 + n) for n in range(min(k, size))) for size in sizes]
        scores |= {
            f"recall_at_{k}": np.mean(by_row > 0),
            f"ndcg_at_{k}": by_row.mean(),
            f"user_recall_at_{k}": np.mean(np.divide(list(map(len, hits)), sizes)),
            f"user_ndcg_at_{k}": np.mean(np.divide(list(map(sum, hits)), ideals)),
        }
    return scores
