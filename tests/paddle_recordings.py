"""The recordings of a real PaddlePaddle server in tests/golden, and their tf_ps equivalents."""

import json
from pathlib import Path

import numpy as np

import tf_ps
from tf_ps.optimizers import SGD, Adam, ShowAdagrad
from tf_ps.table import transfer

GOLDEN = Path(__file__).parent / "golden"
NAMES = sorted(path.stem for path in GOLDEN.glob("ps_*.json"))


def recording(name):
    return json.loads((GOLDEN / f"{name}.json").read_text())


def table_like(config, name="paddle"):
    rate, bounds = config["learning_rate"], config["weight_bounds"]
    if config["rule"] == "SparseNaiveSGDRule":
        optimizer = SGD(rate, bounds=bounds)
    elif config["rule"] == "SparseAdamSGDRule":
        betas = config["beta1_decay_rate"], config["beta2_decay_rate"]
        optimizer = Adam(rate, *betas, config["ada_epsilon"], bounds=bounds)
    else:
        per_weight = config["rule"] == "StdAdaGradSGDRule"
        optimizer = ShowAdagrad(
            rate, config["initial_g2sum"], per_weight, config["show_scale"], bounds=bounds
        )
    return tf_ps.Table(
        name,
        config["embedx_dim"],
        wide=True,
        optimizer=optimizer,
        initializer="zeros",
        padding_id=config["padding_idx"],
        admission=tf_ps.admission.ScoreThreshold(config["embedx_threshold"]),
        score=tf_ps.Score(nonclick=config["nonclk_coeff"], click=config["click_coeff"]),
        retention=tf_ps.Retention(
            decay=config["show_click_decay_rate"],
            min_score=config["delete_threshold"],
            max_unseen_days=config["delete_after_unseen_days"],
        ),
    )


def push_event(table, config, event):
    lengths = list(map(len, event["ids"]))
    coef, show, click = (np.repeat(event[k], lengths, 0) for k in ("coef", "show", "click"))
    table.push([key for ids in event["ids"] for key in ids], coef, show, click, slot=config["slot"])


def as_paddle_lines(table):
    """For each key: its counters, its wide weight with state, and its vector with state if any."""
    optimizer, lines = table.optimizer, {}
    cut = optimizer._state_width(1)
    for row in np.concatenate(list(transfer.scan(table._placed, with_state=True))):
        state = row["state"] if cut else []
        blocks = [
            [*row["weights"][:1], *state[:cut]],
            [*row["weights"][1:], *state[cut:]],
        ]
        if isinstance(optimizer, Adam):
            for block, updates in zip(blocks, (row["wide_updates"], row["updates"]), strict=True):
                block += [optimizer.beta_1 ** (updates + 1), optimizer.beta_2 ** (updates + 1)]
        counters = [row[name] for name in ("slot", "unseen_days", "delta_score", "show", "click")]
        lines[int(row["key"])] = counters + blocks[0] + (blocks[1] if row["stage"] == 2 else [])
    return lines


def parse_lines(rows):
    return {int(row.split()[0]): [float(x) for x in row.split()[1:]] for row in rows}
