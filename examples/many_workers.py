"""One script for every launcher. Each of these trains the same job:

    python examples/many_workers.py
    tf-ps launch --servers 2 --workers 2 -- python examples/many_workers.py
    tf-ps launch --servers 2 --workers 2 --ray auto -- python examples/many_workers.py
    mpirun -n 4 python examples/many_workers.py
    srun -N 1 -n 4 python examples/many_workers.py

Add --synchronous for workers that step together. examples/tfjob.yaml runs it on Kubeflow.
"""

import argparse
import contextlib
import json

import numpy as np

import tf_ps


def generated_clicks(seed: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Four slots of ids, each of which makes a click more or less likely."""
    appeal = np.random.default_rng(0).normal(size=2000)
    random = np.random.default_rng([1, seed])
    ids = random.integers(1, len(appeal), (count, 4))
    return ids, random.logistic(size=count) < appeal[ids].sum(1)


def train(job: tf_ps.distribute.Job, synchronous: bool) -> None:
    strategy = tf_ps.distribute.synchronous_strategy() if synchronous else None
    import tensorflow as tf  # only now: a server has no use for it

    with strategy.scope() if strategy else contextlib.nullcontext():
        table = tf_ps.Table("example", dim=8, wide=True)
        model = tf_ps.models.WideDeep(table, tower=(32,))
        model.compile("adam", "binary_crossentropy", metrics=[tf_ps.metrics.ClickMetrics()])

    def batches(seed: int, count: int) -> object:
        own = tf.data.Dataset.from_tensor_slices(generated_clicks(seed, count)).batch(256)
        return (lambda _: own) if strategy else own

    model.fit(batches(job.index, 40_000 // job.workers), shuffle=False, verbose=0)
    job.barrier("trained")
    model.evaluate(batches(1000 + job.index, 4000 // job.workers), verbose=0)
    scores = tf_ps.metrics.over_workers(model)
    if job.is_chief:
        found = {"auc": scores["auc"], "scored": scores["examples"], "shows": table.stats()["show"]}
        print(json.dumps({"workers": job.workers, "servers": len(job.cluster.addresses), **found}))
    job.barrier("reported")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--synchronous", action="store_true")
    synchronous = parser.parse_args().synchronous
    with tf_ps.distribute.join() as job:  # a server stays in here until the workers have finished
        train(job, synchronous)
