"""Attention over a user's history, as in Deep Interest Network (DIN), with two tasks.

    pip install pandas
    python examples/attention_over_history.py ml-100k.inter

The file has a header, and tabs between its columns: user, item, rating and time. The model predicts
whether a rating is 4 or more, and the rating itself. Each user's latest fifth is held out.
"""

import argparse
import tempfile
from pathlib import Path

import keras
import pandas as pd
from keras import layers, ops

import tf_ps

DIM, LENGTH = 16, 20


def write_logs(file: str, folder: Path) -> None:
    """Makes the logs that a site would have: each line has the items that its user liked before."""
    rows = pd.read_csv(file, sep="\t").set_axis(["user", "item", "rating", "time"], axis=1)
    rows, liked, histories = rows.sort_values("time", kind="stable"), {}, []
    for row in rows.itertuples():
        before = liked.setdefault(row.user, [])
        histories.append("|".join(before[-LENGTH:]))
        if row.rating >= 4:
            before.append(str(row.item))
    is_late = rows.groupby("user").time.rank(method="first", pct=True) > 0.8
    log = rows.assign(history=histories, liked=(rows.rating >= 4).astype(int)).drop(columns="time")
    log[~is_late].to_csv(folder / "train.csv", index=False)
    log[is_late].to_csv(folder / "test.csv", index=False)


def read(file: Path, layout: tf_ps.data.Layout, shuffle_buffer: int = 0):
    """Batches of features by name, and of labels by name."""
    batches = tf_ps.data.read(
        file, layout, batch_size=256, shuffle_buffer=shuffle_buffer, named=True
    )
    return batches.map(
        lambda x, y: (x, {name: y[:, i, None] for i, name in enumerate(layout.labels)})
    )


class Interest(layers.Layer):
    """The sum of the history's vectors, each weighed by what it says about the candidate."""

    def build(self, candidate_shape, history_shape):
        self.weigh = keras.Sequential([layers.Dense(32, "relu"), layers.Dense(1)])
        self.weigh.build((*history_shape[:2], 4 * history_shape[2]))

    def call(self, candidate, history):
        candidate = ops.broadcast_to(candidate[:, None], ops.shape(history))
        pairs = ops.concatenate([candidate, history, candidate - history, candidate * history], -1)
        # DIN takes no softmax, and padding reads as zeros, so the sum needs no mask.
        return ops.sum(self.weigh(pairs) * history, axis=1)

    def compute_mask(self, *_):
        return None


def make_model() -> keras.Model:
    optimizer = tf_ps.optimizers.Adam(0.005, dense_decay=0.2)
    users, items = (tf_ps.Table(name, DIM, optimizer=optimizer) for name in ("users", "items"))
    tables = {"user": users, "item": items, "history": items}
    inputs = {
        name: keras.Input((LENGTH,) if name == "history" else (), dtype="int64", name=name)
        for name in tables
    }
    embed = tf_ps.layers.EmbeddingCollection({n: tf_ps.Feature(t) for n, t in tables.items()})
    found = embed(inputs)
    user, item, interest = found["user"], found["item"], Interest()(found["item"], found["history"])
    bottom = layers.Dense(64, "relu")(layers.concatenate([user, item, interest, user * item]))
    outputs = {
        "liked": layers.Dense(1, "sigmoid", name="liked")(layers.Dense(32, "relu")(bottom)),
        "rating": layers.Dense(1, name="rating")(layers.Dense(32, "relu")(bottom)),
    }
    model = tf_ps.Model(inputs, outputs, click="liked")
    model.compile(
        keras.optimizers.Adam(0.003),
        {"liked": "binary_crossentropy", "rating": "mse"},
        metrics={"liked": ["auc"], "rating": [keras.metrics.RootMeanSquaredError(name="rmse")]},
    )
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--epochs", type=int, default=4)
    args = parser.parse_args()
    keras.utils.set_random_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        write_logs(args.file, folder := Path(scratch))
        layout = tf_ps.data.detect(
            folder / "train.csv",
            label=["liked", "rating"],
            task={"rating": "regression"},
            categorical=["user"],
            share=["item", "history"],  # an item has one key, and so one row, in both columns
            sequence={"history": LENGTH},
        )
        model = make_model()
        training = read(folder / "train.csv", layout, shuffle_buffer=100_000)
        model.fit(training, epochs=args.epochs, shuffle=False, verbose=0)
        scores = model.evaluate(read(folder / "test.csv", layout), return_dict=True, verbose=0)
    print(f"held out: AUC {scores['liked_auc']:.4f}, RMSE {scores['rating_rmse']:.4f}")
