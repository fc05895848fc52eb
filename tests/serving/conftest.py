import csv
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from tests.serving.served import command, predicted


class Trained(NamedTuple):
    folder: Path
    file: Path
    rows: list  # those of `file`, as a client would have them
    predictions: np.ndarray


def write_log(path, seed, count, most):
    random, rows = np.random.default_rng(seed), []
    for user, item in random.integers(1, most, (count, 2)).tolist():
        row = {"user": f'u"{user}, é', "item": 2**64 - item}
        row["history"] = [2**64 - n for n in random.integers(1, 12, random.integers(5)).tolist()]
        row["price"] = round(random.normal() * 10, 2)
        rows.append({name: None if random.random() < 0.05 else x for name, x in row.items()})
    with path.open("w", newline="") as file:
        out = csv.DictWriter(file, [*rows[0], "click"])
        out.writeheader()
        for row in rows:
            click = int(random.random() < (0.85 if (row["item"] or 0) % 2 else 0.15))
            history = "|".join(map(str, row["history"] or ()))
            out.writerow(row | {"history": history, "click": click})
    return rows


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A model folder with lists, numbers, two tables and 64-bit ids, and some unknown values."""
    folder = tmp_path_factory.mktemp("trained")
    write_log(folder / "day1.csv", 1, 600, most=12)
    rows = write_log(folder / "day2.csv", 2, 40, most=16)
    flags = ["--share=item,history", "--sequence=history=2", "--column-dim=user=3", "--dim=4"]
    flags += ["--tower=8", "--batch-size=50", "--learning-rate=0.01", "--epochs=5"]
    command("train", folder / "day1.csv", *flags, "--out", folder / "model")
    predictions = predicted(folder / "model", folder / "day2.csv")
    assert np.ptp(predictions) > 0.2
    return Trained(folder / "model", folder / "day2.csv", rows, predictions)
