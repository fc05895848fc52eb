"""A small online job: generated logs, the usual two phases, and ways to compare two outputs."""

import json
from datetime import date, timedelta
from pathlib import Path

import keras
import numpy as np
import yaml

import tf_ps
from tf_ps.releases.artefact import Artefact
from tf_ps.releases.store import Store
from tf_ps.storage.saved_rows import SavedRows

FIRST_DAY = date(2024, 5, 1)
HOURS = (0, 8, 16)
EXAMPLES = 96
COLUMNS = ("user", "item", "site", "spare")


def write_pass(root, day, number, examples=EXAMPLES, marker=True):
    """`day` counts from 0. Users come and go, so that there is always something to evict."""
    random = np.random.default_rng([day, number])
    folder = Path(root, f"{FIRST_DAY + timedelta(day):%Y%m%d}", f"{HOURS[number - 1]:02d}00")
    folder.mkdir(parents=True, exist_ok=True)
    ids = random.integers(0, [40, 12, 4, 3], (examples, 4)) + np.array([30 * day, 0, 0, 0])
    clicks = random.random(examples) < np.where(ids[:, 1] % 2, 0.8, 0.1)
    lines = [
        f"{int(click)},{','.join(f'v{each}' for each in row)},{random.random():.3f}"
        for click, row in zip(clicks, ids, strict=True)
    ]
    (folder / "part.csv").write_text("\n".join([f"click,{','.join(COLUMNS)},price", *lines, ""]))
    if marker:
        (folder / "_SUCCESS").touch()
    return folder


def write_logs(root, days):
    for day in range(days):
        for number in (1, 2, 3):
            write_pass(root, day, number)
    return Path(root)


def job_keys(logs, days=2, **changes):
    tower = {"tower": [6, "top"]}
    return {
        "output": "output",
        "schedule": {
            "start": FIRST_DAY,
            "end": FIRST_DAY + timedelta(days - 1),
            "split_minutes": 480,
        },
        "data": {"root": str(logs)},
        "late": {"poll_seconds": 0.02},
        "slots": ["user", "item", "site"],
        "tables": {
            "features": {
                "dim": 2,
                "retention": {"decay": 0.5, "min_score": 0.6},
                "publish": {"min_score": 0.3, "min_delta_score": 1},
            }
        },
        "shared": {"top": [4]},
        "phases": [
            {
                "name": "join",
                "network": {"cvm": True, "data_norm": {"initial_size": 100}, **tower},
                "update_tables": False,
                "optimizer": {"type": "adam", "learning_rate": 0.02},
                "batch_size": 16,
            },
            {"name": "update", "network": tower, "publish": False, "batch_size": 16},
        ],
        "publish": {"every": 1, "save_first_base": True},
        "checkpoint": {"every": 2, "keep": None},
        **changes,
    }


def write_job(folder, keys):
    Path(folder).mkdir(exist_ok=True)
    path = Path(folder, "job.yaml")
    path.write_text(yaml.safe_dump(keys, sort_keys=False))
    return path


def small_trainer(output, logs, days=1, hooks=(), source=None, **options):
    """One phase of the user's own, with dropout, which has a seed to restore."""
    keras.utils.set_random_seed(0)
    columns = [tf_ps.data.Column(name) for name in COLUMNS]
    layout = tf_ps.data.Layout("csv", [tf_ps.data.Column("click", "label"), *columns])
    table = tf_ps.Table("own", 2, wide=True, retention=tf_ps.Retention(decay=0.5))
    norm = tf_ps.layers.DataNorm(initial_size=10)
    tower = keras.Sequential([norm, keras.layers.Dense(3, "relu"), keras.layers.Dropout(0.3)])
    model = tf_ps.models.WideDeep(table, tower=tower, name="own")
    model.compile("adam", "binary_crossentropy")
    end = days and FIRST_DAY + timedelta(days - 1)
    return tf_ps.online.Trainer(
        output,
        [tf_ps.online.Phase("own", model, batch_size=32)],
        tf_ps.online.Source(logs, layout, **(source or {})),
        tf_ps.online.Schedule(FIRST_DAY, end, split_minutes=480),
        hooks=hooks,
        **{"late": tf_ps.online.Late(poll_seconds=0.02), **options},
    )


def metrics(output):
    return [json.loads(line) for line in Path(output, "metrics.jsonl").read_text().splitlines()]


def passes(output):
    return [(int(line["day"][-1]), line["pass"], line["examples"]) for line in metrics(output)]


def donefiles(output):
    names = ("donefile.txt", "xbox_base_done.txt", "xbox_patch_done.txt")
    return [Path(output, name).read_text().replace(str(output), "").splitlines() for name in names]


def saved_rows(folder, with_state=False):
    """In the order of their keys."""
    saved = SavedRows(folder)
    if with_state:
        table = tf_ps.Table.open(folder.path, cluster=tf_ps.embedded())
        blocks = list(table._blocks(None, with_state=True))
    else:
        blocks = list(saved.blocks())
    rows = np.concatenate([np.zeros(0, blocks[0].dtype if blocks else saved._dtype), *blocks])
    return rows[np.argsort(rows["key"])]


def bits(output):
    """Every row, deletion, weight and optimiser's value of every checkpoint and release."""
    found = {}
    for path in sorted(Path(output).glob("*/*/_online.json")):
        saved, name = Artefact(Store(path.parent, None)), str(path.parent.relative_to(output))
        found[name] = {file: saved.read(file) for file in saved.files if file.endswith(".npz")}
        for table in saved.tables:
            folder = saved.table_folder(table)
            manifest = folder.manifest()
            found[name][table] = (
                saved_rows(folder, manifest.kind == "checkpoint").tobytes(),
                manifest.deletions and manifest.deletions.sha256,
                (manifest.kind, manifest.id, manifest.parent, manifest.last_export, manifest.step),
            )
    return found
