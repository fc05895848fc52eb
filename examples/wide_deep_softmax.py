"""Wide&deep with separate tables, on generated ids of up to 1e10.

Each example has 16 deep ids (width 128) and 8 wide ids (width 1). Both are sum-pooled, and the wide
sum joins the layers of 64 and 32 before a two-way softmax.

    python examples/wide_deep_softmax.py [--servers 2]
"""

import argparse

import keras
import numpy as np

import tf_ps

INITIALIZERS = {
    "constant": keras.initializers.Constant(0.01),
    "uniform": keras.initializers.RandomUniform(-0.02, 0.02),
    "normal": keras.initializers.RandomNormal(0.0, 0.02),
}


def generate(count: int, seed: int) -> tuple[dict[str, np.ndarray], np.ndarray]:
    world, random = np.random.default_rng(0), np.random.default_rng(seed)
    ids, appeal = world.integers(1, 10**10, 2000), world.normal(size=2000)
    deep, wide = (
        random.integers(0, 1000, (count, 1, 16)),
        random.integers(1000, 2000, (count, 1, 8)),
    )
    clicked = appeal[deep].sum(2) + appeal[wide].sum(2) > 0
    return {"ids": ids[deep], "wide_ids": ids[wide]}, clicked.astype("int64")


def train(name: str) -> float:
    keras.utils.set_random_seed(0)
    deep = tf_ps.Table(f"deep_{name}", 128, initializer=INITIALIZERS[name])
    wide = tf_ps.Table(f"wide_{name}", 1, initializer=INITIALIZERS[name])
    model = tf_ps.models.WideDeep(deep, wide, tower=(64, 32), wide_mode="concat", head="softmax")
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit(*generate(30_000, seed=1), batch_size=128, verbose=0)
    return model.evaluate(*generate(3000, seed=2), batch_size=1000, verbose=0)[1]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--servers", type=int, default=0)
    servers = parser.parse_args().servers
    with tf_ps.local_cluster(servers) if servers else tf_ps.embedded():
        for name in INITIALIZERS:
            print(f"{name} initialiser: held-out accuracy {train(name):.3f}")
