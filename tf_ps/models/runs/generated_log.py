"""A made-up click log with something to learn in it."""

from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

# Each column's number of values, and how much they sway a click.
_COLUMNS = {
    "user": (1_000_000, 0.6),
    "ad": (20_000, 0.8),
    "site": (2_000, 0.6),
    "device": (12, 0.3),
}


def write(path: Path, examples: int, seed: int) -> None:
    """Logs of different seeds are different traffic from the same world."""
    world, traffic = np.random.default_rng(0), np.random.default_rng([1, seed])
    columns, logit = {}, np.full(examples, -1.5)
    for name, (count, sway) in _COLUMNS.items():
        values = (traffic.zipf(1.15, examples) - 1) % count
        logit += world.normal(0, sway, count)[values]
        columns[name] = np.char.add(name[0], values.astype(str))
    price = traffic.lognormal(2, 1, examples).round(2)
    logit -= 0.4 * (np.log(price + 0.01) - 2)
    clicks = (traffic.random(examples) < 1 / (1 + np.exp(-logit))).astype(np.int8)
    csv.write_csv(pa.table({"click": clicks, **columns, "price": price}), path)
