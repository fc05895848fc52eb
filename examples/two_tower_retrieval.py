"""Two-tower retrieval with in-batch negatives, and a top-k search that returns the original ids.

    pip install pandas keras-rs
    python examples/two_tower_retrieval.py ml-100k.inter --embedding table keras --seeds 5

The file has a header, and tabs between its columns, of which the first two are user and item ids.
A tenth of its rows is held out at random for validation, and another tenth for the test.
"""

import argparse

import keras
import keras_rs
import numpy as np
import pandas as pd
from keras import ops

import tf_ps

DIM, BATCH, K = 32, 512, 20
# The learning rate, decay and epochs that did best on MovieLens-100k's validation rows.
SETTINGS = {"table": (0.1, 0.006, 20), "keras": (0.005, 0.3, 16)}


def make_tower(embedding: str, name: str, ids: pd.Series, rate: float, decay: float, seed: int):
    """From ids to vectors. A table takes the ids as they are; an Embedding needs a vocabulary."""
    start = keras.initializers.RandomUniform(-0.05, 0.05, seed=seed)
    if embedding == "keras":
        number = keras.layers.IntegerLookup(vocabulary=ids.unique())
        vectors = keras.layers.Embedding(number.vocabulary_size(), DIM, start)
        return keras.Sequential([keras.Input((), dtype="int64"), number, vectors])
    # Like Keras' Adam, and unlike a table's, Adagrad moves a rare id further than a common one.
    optimizer = tf_ps.optimizers.Adagrad(rate, initial_accumulator_value=1e-6, dense_decay=decay)
    table = tf_ps.Table(name, DIM, optimizer=optimizer, initializer=start, padding_id=None)
    return tf_ps.layers.SparseEmbedding(table)


class TwoTowers(keras.Model):
    """Gives each example's loss. Its negatives are the items of the batch's other examples."""

    def __init__(self, users: keras.Layer, items: keras.Layer) -> None:
        super().__init__()
        self.users, self.items = users, items
        self.correct = keras_rs.layers.SamplingProbabilityCorrection()

    def call(self, x, training=None):
        users = self.users(x["user"], training=training)
        items = self.items(x["item"], training=training)
        logits = self.correct(ops.matmul(users, ops.transpose(items)), x["share"])
        own = ops.arange(ops.shape(logits)[0])
        # The example's item in another example is no negative. KerasRS 0.4's RemoveAccidentalHits
        # leaves such logits as they are.
        repeats = (x["item"][:, None] == x["item"]) & (own[:, None] != own)
        logits = ops.where(repeats, -1e9, logits)
        return ops.sparse_categorical_crossentropy(own, logits, from_logits=True)


def train(rows: pd.DataFrame, embedding: str, rate: float, decay: float, epochs: int, seed: int):
    keras.utils.set_random_seed(seed)
    model = TwoTowers(
        make_tower(embedding, "users", rows.user, rate, decay, 2 * seed),
        make_tower(embedding, "items", rows.item, rate, decay, 2 * seed + 1),
    )
    # This optimiser trains Keras' weights. A table has its own.
    optimizer = keras.optimizers.AdamW(rate, weight_decay=decay)
    model.compile(optimizer, lambda _, losses: losses, steps_per_execution=16, jit_compile=False)
    share = rows.item.map(rows.item.value_counts(normalize=True))
    x = {"user": rows.user.to_numpy(), "item": rows.item.to_numpy(), "share": share.to_numpy()}
    model.fit(x, np.zeros(len(rows)), batch_size=BATCH, epochs=epochs, verbose=0)
    return model


def recommend(model: TwoTowers, rows: pd.DataFrame) -> dict[int, list[int]]:
    """For each user of `rows`, the K best items that they do not have there."""
    seen, catalogue = rows.groupby("user").item.agg(set), rows.item.unique()
    depth = min(K + seen.map(len).max(), len(catalogue))
    # Give KerasRS no `candidate_ids`: it cuts them to 32 bits. Take its positions instead.
    vectors = model.items(catalogue, training=False)
    search = keras_rs.layers.BruteForceRetrieval(vectors, k=depth, return_scores=False)
    found = catalogue[search(model.users(seen.index.to_numpy(), training=False))]
    return {
        user: [item for item in best if item not in own][:K]
        for (user, own), best in zip(seen.items(), found.tolist(), strict=True)
    }


def recall(recommended: dict[int, list[int]], held_out: pd.DataFrame) -> float:
    wanted = held_out.groupby("user").item.agg(set).items()
    return np.mean([len(own.intersection(recommended.get(u, ()))) / len(own) for u, own in wanted])


def split(file: str) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    rows = pd.read_csv(file, sep="\t", usecols=[0, 1]).set_axis(["user", "item"], axis=1)
    rows, tenth = rows.sample(frac=1, random_state=0), len(rows) // 10
    return rows[2 * tenth :], rows[tenth : 2 * tenth], rows[:tenth]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--embedding", nargs="+", choices=SETTINGS, default=["table"])
    parser.add_argument("--seeds", type=int, default=1)
    args = parser.parse_args()
    training, validation, test = split(args.file)
    for embedding in args.embedding:
        scores = []
        for seed in range(args.seeds):
            best = recommend(train(training, embedding, *SETTINGS[embedding], seed), training)
            scores.append([recall(best, validation), recall(best, test)])
        means, user = np.mean(scores, 0), min(best)
        print(f"{embedding}: recall@{K} {means[0]:.4f} in validation, {means[1]:.4f} in the test")
        print(f"  for user {user}: {best[user][:5]}")
