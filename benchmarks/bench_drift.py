"""An online job on a generated stream that drifts, against its own model frozen after day 5.

Items live for about a week, users for a month, and a fifth of the requests are from a device that
never returns. What each site and category is worth wanders from day to day. Both models score every
pass before it is trained on.
"""

import argparse
import json
import os
import shutil
import tempfile
from datetime import date, timedelta
from pathlib import Path

import keras
import numpy as np
import pyarrow as pa
from pyarrow import parquet

import tf_ps
from tf_ps import online

FIRST_DAY, PASSES, FROZEN_AFTER = date(2024, 5, 1), 4, 5


class Stream:
    def __init__(self, days, seed):
        random = self.random = np.random.default_rng(seed)
        self.items = random.normal(0, 0.8, 100 * (days + 60))
        self.users = random.normal(0, 0.5, 500 * (days + 30))
        self.sites, self.categories = random.normal(0, 0.5, (2, 50))

    def next_day(self):
        for effects in (self.sites, self.categories):
            effects[:] = 0.97 * effects + self.random.normal(0, 0.12, len(effects))

    def examples(self, day, count):
        random = self.random
        ages = random.exponential(4, count).clip(0, 59)
        item = (100 * (day + 60 - ages)).astype(int).clip(0, len(self.items) - 1)
        user = 500 * day + random.integers(0, 15_000, count)
        site, category = random.integers(0, 50, count), item % 50
        device = np.where(random.random(count) < 0.2, random.integers(2**40, 2**62, count), user)
        logit = self.items[item] + self.users[user] + self.sites[site] + self.categories[category]
        click = (random.random(count) < 1 / (1 + np.exp(2 - logit))).astype(int)
        columns = dict(item=item, user=user, site=site, category=category, device=device)
        return pa.table({"click": click, **columns})


def write_logs(root, days, examples, seed):
    stream = Stream(days, seed)
    for day in range(days):
        for number in range(PASSES):
            folder = root / f"{FIRST_DAY + timedelta(day):%Y%m%d}/{24 // PASSES * number:02d}00"
            folder.mkdir(parents=True)
            parquet.write_table(stream.examples(day, examples), folder / "part.parquet")
            (folder / "_SUCCESS").touch()
        stream.next_day()


class Frozen(online.Hooks):
    """Adds the frozen model's AUC and this process's memory to each pass's line."""

    def __init__(self, output):
        self.follower, self.model, self.auc = online.Follower(output), None, None

    def on_published(self, at, kind, path):
        if at == (FIRST_DAY + timedelta(FROZEN_AFTER), 0):
            self.follower.step()
            self.model = online.ServingModel(self.follower)

    def on_pass_begin(self, at, data):
        if self.model:
            metric = tf_ps.metrics.ClickMetrics(["auc"], num_thresholds=2**16 - 1)
            for x, y in data["data"].batches(4096):
                metric.update_state(y, self.model.predict(x))
            self.auc = float(metric.result()["auc"])

    def on_pass_end(self, at, record):
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        record.update(frozen_auc=self.auc, resident_bytes=pages * os.sysconf("SC_PAGE_SIZE"))


def phases(table):
    norm = tf_ps.layers.DataNorm(2 + table.dim)
    towers = {"join": keras.Sequential([norm, keras.layers.Dense(64, "relu")]), "update": [64]}
    for name, tower in towers.items():
        is_join = name == "join"
        model = tf_ps.models.WideDeep(table, tower=tower, cvm=is_join, name=name)
        model.compile("adam", "binary_crossentropy", steps_per_execution=16)
        yield online.Phase(name, model, update_tables=not is_join, publish=is_join)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--days", type=int, default=30)
    parser.add_argument("--examples", type=int, default=20_000, help="in each pass")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="copy the job's output there")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        logs, output = Path(scratch, "logs"), Path(scratch, "output")
        write_logs(logs, given.days, given.examples, given.seed)
        keras.utils.set_random_seed(given.seed)
        retention = tf_ps.Retention(decay=0.9, min_score=0.05, max_unseen_days=7)
        online.Trainer(
            output,
            list(phases(tf_ps.Table("features", 8, wide=True, retention=retention))),
            online.Source(logs, tf_ps.data.detect(logs / f"{FIRST_DAY:%Y%m%d}")),
            online.Schedule(
                FIRST_DAY, FIRST_DAY + timedelta(given.days - 1), split_minutes=1440 // PASSES
            ),
            publishing=online.Publishing(every=1, keep_bases=2),
            hooks=[Frozen(output)],
        ).run()
        lines = list(map(json.loads, (output / "metrics.jsonl").read_text().splitlines()))
        if given.keep:
            shutil.copytree(output, given.keep)

    print(
        "| Days | Online AUC | Frozen AUC | Rows | Table, MiB | Process, MiB |\n" + "|---" * 6 + "|"
    )
    for first in range(0, given.days, 5):
        span = lines[first * PASSES : (first + 5) * PASSES]
        auc, frozen = (np.mean([x[name] or np.nan for x in span]) for name in ("auc", "frozen_auc"))
        rows, table, process = (
            max(x[name] for x in span) for name in ("rows", "allocated_bytes", "resident_bytes")
        )
        print(
            f"| {first + 1}-{first + len(span) // PASSES} | {auc:.3f} | {frozen:.3f} | {rows:,} "
            f"| {table / 2**20:.1f} | {process / 2**20:.0f} |".replace("nan", "")
        )


if __name__ == "__main__":
    main()
