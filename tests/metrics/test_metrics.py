import json
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_ps
from tests import jobs
from tf_ps.metrics import ClickMetrics, over_workers, user_auc

RECORDED = json.loads((Path(__file__).parents[1] / "golden" / "op_auc.json").read_text())


def results(metric):
    return {name: float(value) for name, value in metric.result().items()}


def clicks(count=200_000):
    random = np.random.default_rng(0)
    p = random.beta(2, 8, count).astype(np.float32)
    return random.integers(1, 300, count), (random.random(count) < 0.9 * p).astype(int), p


@pytest.mark.parametrize("case", RECORDED["cases"])
def test_auc_and_buckets_match_paddles(case):
    metric = ClickMetrics(num_thresholds=case["config"]["num_thresholds"])
    for step in case["steps"]:
        metric.update_state(step["inputs"]["label"], step["inputs"]["p"])
        assert results(metric)["auc"] == pytest.approx(step["outputs"]["auc"], abs=1e-12)
        for counts, name in zip(metric.histograms.numpy(), ("neg", "pos"), strict=True):
            assert {str(i): n for i, n in enumerate(counts) if n} == step["outputs"][name]


def bucket_error(y, p):
    buckets = (p * np.float32(4095)).astype(int)
    shown, clicked = np.bincount(buckets, minlength=4096), np.bincount(buckets, y, 4096)
    errors, weights, first = [], [], 0
    for last in range(4096):
        first = last if (last - first) / 4096 > 0.01 else first
        group = slice(first, last + 1)
        examples, expected = shown[group].sum(), shown[group] @ np.arange(4096)[group] / 4096
        if expected and (1 - expected / examples) / expected < 0.05**2:
            errors.append(abs(clicked[group].sum() / expected - 1))
            weights.append(examples)
            first = last + 1
    return np.average(errors, weights=weights)


def test_every_result_follows_its_definition():
    _, y, p = clicks()
    metric = ClickMetrics()
    metric.update_state(np.append(y, -1), np.append(p, 0.5))
    found, exact = results(metric), p.astype(np.float64)
    assert 0.05 < found["bucket_error"] < 0.15  # the rates were planted a tenth too high
    del found["auc"]
    assert found == pytest.approx(
        {
            "bucket_error": bucket_error(y, p),
            "mae": np.abs(exact - y).mean(),
            "rmse": np.sqrt(np.square(exact - y).mean()),
            "actual_ctr": y.mean(),
            "predicted_ctr": exact.mean(),
            "copc": y.mean() / exact.mean(),
            "log_loss": -np.log(np.where(y, exact, 1 - exact)).mean(),
            "examples": len(y),
        },
        rel=1e-9,
    )


def test_a_weight_is_a_repetition_and_bad_predictions_show():
    weighted, repeated = ClickMetrics(), ClickMetrics()
    weighted.update_state([0, 1, 1], [0.3, 0.2, 0.6], [2, 1, 3])
    repeated.update_state([0, 0, 1, 1, 1, 1], [0.3, 0.3, 0.2, 0.6, 0.6, 0.6])
    assert results(weighted) == pytest.approx(results(repeated))
    with pytest.raises(tf.errors.InvalidArgumentError, match="not logits"):
        weighted.update_state([1], [2.0])
    weighted.update_state([1], [np.nan])
    assert np.isnan(results(weighted)["auc"])
    assert results(ClickMetrics(["auc", "copc", "rmse"])) == {"auc": 0.5, "copc": 0, "rmse": 0}


@pytest.mark.slow
def test_they_are_keras_metrics_that_a_saved_model_keeps(tmp_path):
    users, y, _ = clicks(100)
    ids = keras.Input((), dtype="int64")
    x = tf_ps.layers.SparseEmbedding(tf_ps.Table("users", 2))(ids)
    model = tf_ps.Model(ids, keras.layers.Dense(1, "sigmoid")(x))
    model.compile("adam", "binary_crossentropy", metrics=[ClickMetrics(num_thresholds=99)])
    assert model.fit(users, y, verbose=0).history["examples"] == [100]
    model.save(tmp_path / "model.keras")
    scores = keras.models.load_model(tmp_path / "model.keras").evaluate(users, y, return_dict=True)
    assert scores == model.evaluate(users, y, return_dict=True)
    assert over_workers(model) == pytest.approx(scores)
    assert scores["log_loss"] == pytest.approx(scores["loss"], rel=1e-5)


def test_per_user_auc_matches_counting_pairs():
    users, y, p = clicks(2000)
    p = p.round(1)  # with ties
    aucs, sizes = [], []
    for user in np.unique(users):
        clicked, others = p[(users == user) & (y == 1)], p[(users == user) & (y == 0)]
        if len(clicked) and len(others):
            aucs.append((np.sign(clicked[:, None] - others).mean() + 1) / 2)
            sizes.append(len(clicked) + len(others))
    means = np.mean(aucs), np.average(aucs, weights=sizes)
    assert list(user_auc(users, y, p).values()) == pytest.approx([*means, len(aucs)])
    assert user_auc([], [], [])["users"] == 0


def all_metrics(users, y, p):
    metrics = [ClickMetrics(), keras.metrics.BinaryAccuracy()]
    for metric in metrics:
        metric.update_state(y[:, None], p[:, None])
    return over_workers(metrics) | user_auc(users, y, p)


def score_and_shuffle():
    with tf_ps.distribute.join() as job:
        own = slice(0, 1000) if job.is_chief else slice(1000, None)
        found = all_metrics(*(column[own] for column in clicks()))

        large = [bytes([job.index, to]) * (5_000_000 + to) for to in range(2)]
        assert job.exchange("large", large) == [
            bytes([i, job.index]) * (5_000_000 + job.index) for i in range(2)
        ]

        layout = tf_ps.data.detect("0.csv", label="label", ignore=["row"], multi_value=["tags"])
        examples = tf_ps.data.InMemoryDataset(f"{job.index}.csv", layout, text=["row"])
        examples.load()

        def rows():
            return [
                [x["text"][0, 0].numpy().decode(), x["ids"].to_list(), float(y[0, 0])]
                for x, y in examples.batches(1)
            ]

        before = rows()
        examples.global_shuffle(seed=3)
        Path(f"{job.index}.json").write_text(json.dumps([found, before, rows()]))


@pytest.fixture(scope="module")
def two_workers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    for worker, rows in enumerate((range(150), range(150, 161))):
        lines = [f"{i % 2},r{i},{'|'.join(f't{j}' for j in range(i % 4))},c{i % 7}" for i in rows]
        (folder / f"{worker}.csv").write_text("\n".join(["label,row,tags,city", *lines]))
    jobs.launch(folder, score_and_shuffle, "--servers=2", "--workers=2")
    return [json.loads((folder / f"{worker}.json").read_text()) for worker in range(2)]


@pytest.mark.slow
def test_the_workers_summed_metrics_are_those_of_one_process(two_workers):
    alone = all_metrics(*clicks())
    for found, _, _ in two_workers:
        assert found["auc"] == alone["auc"] and found == pytest.approx(alone, rel=1e-6)


@pytest.mark.slow
def test_a_global_shuffle_leaves_each_example_on_exactly_one_worker(two_workers):
    (_, first, now_first), (_, second, now_second) = two_workers
    assert sorted(now_first + now_second) == sorted(first + second) and len(first + second) == 161
    assert {len(now_first), len(now_second)} == {80, 81}
    assert any(row in now_first for row in second) and now_first != sorted(
        now_first, key=lambda row: int(row[0][1:])
    )
