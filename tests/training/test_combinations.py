"""Every pair of the step's choices trains as the plain step on one device does.

No key occurs in two batches, so that rows are fresh at any depth and results can be compared.
"""

import itertools
import json
from contextlib import nullcontext
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_ps
from tests import jobs
from tests.distribute.test_strategies import run_coordinated, two_replicas
from tf_ps import callbacks
from tf_ps.jobs.job import current_job

CHOICES = ("depth", "shared", "xla", "micro", "callbacks", "report")
# docs/heterogeneous.md gives the reasons.
CANNOT = {
    "local": set(),
    "mirrored": {"shared"},
    "workers": {"shared"},
    "coordinated": {"shared", "depth", "report"},
    "heterogeneous": {"shared"},
}
CASES = {name: [set(CHOICES) - cannot, set()] for name, cannot in CANNOT.items()}
CASES["local"] += [
    {"depth", "shared", "xla"},
    {"depth", "micro", "callbacks"},
    {"shared", "micro", "report"},
    {"xla", "callbacks", "report"},
]
STEPS, BATCH = 6, 8


def test_the_cases_cover_every_pair():
    def pairs(executor, chosen):
        values = [("executor", executor), *((name, name in chosen) for name in CHOICES)]
        return set(itertools.combinations(values, 2))

    possible = [
        pairs(executor, chosen)
        for executor, cannot in CANNOT.items()
        for count in range(len(CHOICES) + 1)
        for chosen in itertools.combinations(set(CHOICES) - cannot, count)
    ]
    tested = [pairs(executor, chosen) for executor in CASES for chosen in CASES[executor]]
    assert set().union(*tested) == set().union(*possible)


def train(chosen, name, strategy=None, hands_over=True):
    """Gives the rows, the tower and the loss, which the callbacks leave as they would be."""
    with strategy.scope() if strategy else nullcontext():
        tables = [tf_ps.Table(f"{name}-{part}", 2, initializer="normal") for part in "abc"]
        x = [keras.Input((2,), dtype="int64") for _ in tables]
        pooled = [
            tf_ps.layers.SparseEmbedding(t, "sum")(ids) for t, ids in zip(tables, x, strict=True)
        ]
        start = keras.initializers.HeUniform(0)
        hidden = keras.layers.Dense(3, "tanh", kernel_initializer=start, name="hidden")
        fixed = keras.layers.Dense(1, "sigmoid", kernel_initializer=start, name="fixed")
        model = tf_ps.Model(x, fixed(hidden(keras.layers.concatenate(pooled))))
        if chosen & {"depth", "micro"}:
            model.pipeline = tf_ps.Pipeline(
                2 * ("depth" in chosen), 3 if "micro" in chosen else None
            )
        if "callbacks" not in chosen:
            fixed.trainable = model.layers[5].trainable = False
        optimizer = keras.optimizers.SGD(0.5)
        if "shared" in chosen:
            optimizer = tf_ps.distribute.SharedOptimizer(optimizer, name=f"{name}-tower")
        model.compile(optimizer, "bce", jit_compile="xla" in chosen)

    seen, report = [], callbacks.StageReport(verbose=False)
    used = [callbacks.Freeze(layers=["fixed"], tables=tables[2:]), callbacks.StopOnNaN("hidden")]
    used += [callbacks.Fetch("hidden", seen.append, seconds=0)] * hands_over
    used = used * ("callbacks" in chosen) + [report] * ("report" in chosen)
    ids = np.arange(1, 2 * STEPS * BATCH + 1).reshape(-1, 2)
    data = tf.data.Dataset.from_tensor_slices(((ids,) * 3, np.float32(ids[:, :1] % 3 == 0)))
    history = model.fit(data.batch(BATCH), callbacks=used, shuffle=False, verbose=0).history
    if current_job().role == "heter":
        return None
    assert bool(seen) == ("callbacks" in chosen and hands_over)
    assert len(report.reports) == ("report" in chosen)
    assert [table.stats()["steps"] for table in tables] == [STEPS, STEPS, 0]
    rows = [table.lookup(ids).ravel() for table in tables]
    dense = [weight.numpy().ravel() for weight in (*hidden.weights, *fixed.weights)]
    return np.concatenate([*rows, *dense, history["loss"]]).tolist()


def train_all(executor, strategy=None):
    results = [
        train(chosen, f"case{number}", strategy, hands_over=executor != "coordinated")
        for number, chosen in enumerate(CASES[executor])
    ]
    if current_job().is_chief:
        Path("results.json").write_text(json.dumps(results))


def mirrored():
    train_all("mirrored", two_replicas())


def workers():
    tf_ps.distribute.join()
    train_all("workers", tf_ps.distribute.synchronous_strategy())


def heterogeneous():
    tf_ps.distribute.join()
    train_all("heterogeneous")


def coordinated():
    run_coordinated(jobs.command_for(coordinate), workers=[[*jobs.TF_PS, "worker"]])


def coordinate():
    tf_ps.distribute.join()
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    train_all("coordinated", tf.distribute.ParameterServerStrategy(resolver))


@pytest.fixture(scope="module")
def expected():
    with tf_ps.embedded():
        return train(set(), "plain")


@pytest.mark.parametrize(
    "chosen",
    [CASES["local"][0], *(pytest.param(c, marks=pytest.mark.slow) for c in CASES["local"][1:])],
    ids=lambda chosen: "+".join(sorted(chosen)),
)
def test_on_one_device(expected, on_servers, chosen):
    on_servers(2)
    np.testing.assert_allclose(train(chosen, "t"), expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("executor", [mirrored, workers, heterogeneous, coordinated])
def test_on_each_executor(expected, tmp_path, executor):
    if executor in (mirrored, coordinated):
        jobs.run(jobs.command_for(executor), cwd=tmp_path)
    else:
        flags = ["--workers=2"] if executor is workers else ["--workers=1", "--heter-workers=1"]
        jobs.launch(tmp_path, executor, *flags)
    for found in json.loads((tmp_path / "results.json").read_text()):
        np.testing.assert_allclose(found, expected, atol=1e-5)
