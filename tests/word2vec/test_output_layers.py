import heapq
import itertools
import json
import math
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import tf_ps
from tests.support import column, run_python
from tf_ps.layers import HierarchicalSigmoid, NegativeSampling, NoiseContrastive
from tf_ps.ops.library import native_ops

LAYERS = [NegativeSampling, NoiseContrastive, HierarchicalSigmoid]
COUNTS = [40, 3, 17, 17, 1, 90, 8]
GOLDEN = json.loads((Path(__file__).parents[1] / "golden" / "op_hsigmoid.json").read_text())


def new_table(dim=3, rows=None, **settings):
    """Under SGD at a rate of 1, a step takes exactly the gradient off the rows."""
    settings = {"optimizer": tf_ps.optimizers.SGD(1.0), "padding_id": None, **settings}
    table = tf_ps.Table("classes", dim, **settings)
    if rows is not None:
        table.assign(np.arange(len(rows)), rows)
    return table


def loss_and_gradients(layer, inputs, d_losses, rows, *arguments):
    keys, inputs = np.arange(rows), tf.constant(inputs, tf.float32)
    before = layer.table.lookup(keys, training=True)
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        losses = layer(inputs, *map(tf.constant, arguments), training=True)
        total = tf.reduce_sum(losses * d_losses)
    d_inputs, _ = tape.gradient(total, [inputs, layer.anchor])
    return losses.numpy(), d_inputs.numpy(), before - layer.table.lookup(keys, training=True)


def assert_close(actual, expected, atol=2e-5):
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=2e-5, atol=atol)


def paths_of(layer):
    labels = np.arange(layer.classes)[:, None]
    keys, answers, splits = native_ops.tf_ps_tree_paths(labels, layer._links, layer._depths)
    cuts = splits.numpy()[1:-1]
    return [[part.tolist() for part in np.split(x.numpy(), cuts)] for x in (keys, answers)]


@pytest.mark.parametrize("case", GOLDEN["cases"], ids=["given tree", "clipped", "default tree"])
def test_hierarchical_sigmoid_matches_paddle_but_for_its_padding(case, cluster):
    inputs, outputs = ({k: np.array(v) for k, v in case[p].items()} for p in ("inputs", "outputs"))
    labels = inputs["label"][:, 0]
    if case["config"]["custom_tree"]:
        width = inputs["path_table"].shape[1]
        pairs = zip(inputs["path_table"], inputs["path_code"], strict=True)
        paths = [(2 * nodes + bits)[nodes >= 0] for nodes, bits in pairs]
    else:  # a complete tree, numbered as a heap in which class c is at c + 7
        width = 3
        paths = [[(c >> i) - 2 for i in range(int(c).bit_length() - 1)][::-1] for c in labels + 7]
    links, depths = np.zeros(13, np.int32), np.zeros(7, np.int32)
    for label, path in zip(labels, paths, strict=True):
        links[[7 + link // 2 for link in path[1:]] + [label]], depths[label] = path, len(path)
    table = new_table(wide=True, rows=np.hstack([inputs["bias"], inputs["weight"]]))
    layer = HierarchicalSigmoid(table, np.ones(7))
    layer._links, layer._depths = tf.constant(links), tf.constant(depths)

    ours = loss_and_gradients(layer, inputs["x"], inputs["dloss"][:, 0], 6, labels)
    loss = outputs["loss"][:, 0] - math.log(2) * (width - depths[labels])
    assert_close(ours, [loss, outputs["dx"], np.hstack([outputs["dbias"], outputs["dweight"]])])


@pytest.mark.parametrize("classes", [2, 3, 50])
def test_the_trees_probabilities_sum_to_one_and_agree_with_the_loss(classes):
    random = np.random.default_rng(classes)
    table = new_table(wide=True, rows=random.normal(size=(classes - 1, 4)))
    layer = HierarchicalSigmoid(table, random.integers(1, 1000, classes))
    inputs = np.float32(random.normal(size=(4, 3)) * [[0.1], [1], [5], [100]])
    everyone = np.tile(np.arange(classes), (4, 1))
    losses = layer(np.repeat(inputs[:, None], classes, 1), everyone, training=False).numpy()
    np.testing.assert_allclose(np.exp(-losses).sum(1), 1, rtol=1e-5)
    assert_close([layer.scores(inputs, c) for c in (everyone, everyone[0])], [-losses] * 2, 1e-4)


@settings(max_examples=40)
@given(st.lists(st.integers(1, 10**6), min_size=2, max_size=60))
def test_the_tree_is_as_short_as_huffmans_and_no_code_begins_another(counts):
    nodes, codes = paths_of(HierarchicalSigmoid(new_table(), counts, 100))
    heap, best = sorted(counts), 0
    while len(heap) > 1:
        best += (merged := heapq.heappop(heap) + heapq.heappop(heap))
        heapq.heappush(heap, merged)
    assert sum(count * len(code) for count, code in zip(counts, codes, strict=True)) == best
    ordered = sorted(codes)
    assert all(a != b[: len(a)] for a, b in itertools.pairwise(ordered))
    assert {path[0] for path in nodes} == {len(counts) - 2}
    assert {node for path in nodes for node in path} == set(range(len(counts) - 1))


def test_ties_are_broken_as_stored_tables_expect():
    nodes, codes = paths_of(HierarchicalSigmoid(new_table(), [4, 2, 2, 1, 1]))
    assert nodes == [[3, 2], [3, 1], [3, 1], [3, 2, 0], [3, 2, 0]]
    assert codes == [[1, 1], [0, 1], [0, 0], [1, 0, 1], [1, 0, 0]]


def test_a_code_over_the_limit_is_refused():
    HierarchicalSigmoid(new_table(), 2.0 ** np.arange(41))
    with pytest.raises(ValueError, match=r"is 41 long, over the maximum code length of 40"):
        HierarchicalSigmoid(new_table(), 2.0 ** np.arange(42))


@pytest.mark.parametrize("counts", [7, COUNTS], ids=["uniform", "by count"])
def test_nce_matches_tensorflows_on_the_same_samples(counts, cluster):
    random = np.random.default_rng(0)
    rows, inputs = (np.float32(random.normal(size=shape)) for shape in ((7, 10), (6, 9)))
    labels, samples, d_losses = np.array([0, 5, 5, 2, 6, 1]), np.array([5, 3, 3, 0]), np.arange(6.0)
    layer = NoiseContrastive(new_table(9, rows, wide=True), counts, negatives=4)
    ours = loss_and_gradients(layer, inputs, d_losses, 7, labels, samples)

    weights = np.ones(7) if counts == 7 else np.array(counts) ** 0.75
    expected = np.float32(4 * weights / weights.sum())
    watched = [tf.Variable(inputs), tf.Variable(rows)]
    with tf.GradientTape() as tape:
        drawn = samples, expected[labels, None], expected[samples]
        x, w = watched
        losses = tf.nn.nce_loss(w[:, 1:], w[:, 0], labels[:, None], x, 4, 7, sampled_values=drawn)
        total = tf.reduce_sum(losses * d_losses)
    assert_close(ours, [losses, *tape.gradient(total, watched)], 1e-4)


@pytest.mark.parametrize(
    ("dim", "wide", "examples"),
    [(1, False, 5), (11, True, 5), (64, False, 3000), (128, True, 9), (300, True, 40)],
)
def test_negative_sampling_matches_stock_ops(dim, wide, examples):
    random = np.random.default_rng(dim)
    rows = np.float32(random.normal(size=(200, wide + dim)) * 3 / dim**0.5)
    inputs, d_losses = random.normal(size=(examples, dim)), np.float32(random.random(examples))
    labels, samples = random.integers(0, 200, (examples, 3)), random.zipf(1.3, (examples, 3, 2))
    labels[random.random(labels.shape) < 0.3], labels[1], samples = -1, -1, samples % 200
    layer = NegativeSampling(new_table(dim, rows, wide=wide), 200, negatives=2)
    ours = loss_and_gradients(layer, inputs, d_losses, 200, labels, samples)

    watched = [tf.Variable(inputs), tf.Variable(np.float64(rows))]
    with tf.GradientTape() as tape:
        picked = tf.gather(watched[1], np.dstack([labels.clip(0), samples]))
        logits = tf.einsum("bd,btkd->btk", watched[0], picked[..., int(wide) :])
        logits += picked[..., 0] * float(wide)
        each = tf.nn.softplus(logits * [-1, 1, 1]) * (labels >= 0)[..., None]
        losses = tf.reduce_sum(each, [1, 2])
        total = tf.reduce_sum(losses * d_losses)
    assert_close(ours, [losses, *map(tf.convert_to_tensor, tape.gradient(total, watched))], 1e-4)


def test_the_loss_and_its_slope_are_exact_to_float32_over_the_whole_range():
    logits = np.float32([*np.linspace(-80, 80, 4001), 1e-20, 1e30, -1e30])
    index, splits = np.zeros(len(logits), np.int32), np.arange(len(logits) + 1)
    losses, slopes, _ = native_ops.tf_ps_logistic_loss(
        logits[:, None], [[1.0]], index, splits, index > 0, [], math.inf
    )
    exact = np.logaddexp(0, np.float64(logits))
    np.testing.assert_allclose(losses, exact, rtol=1e-6, atol=1e-37)
    np.testing.assert_allclose(slopes, -np.expm1(-exact), rtol=1e-6, atol=1e-37)


def draws(layer, labels):
    """How often a training step asked about each class."""
    loss_and_gradients(layer, np.zeros((len(labels), 3)), 1.0, 0, labels)
    shows = column(layer.table, "show")
    layer.table.clear()
    return shows


@pytest.mark.parametrize(
    ("counts", "power", "weights"),
    [(7, 0.75, np.ones(7)), (COUNTS, 0, np.ones(7)), (COUNTS, 0.75, np.array(COUNTS) ** 0.75)],
)
def test_negatives_follow_their_distribution(counts, power, weights):
    shows = draws(NegativeSampling(new_table(), counts, 10, power=power, seed=1), [4] * 50_000)
    seen = np.array([shows[key] - 50_000 * (key == 4) for key in range(7)])
    expected = 500_000 * weights / weights.sum()
    assert seen.sum() == 500_000
    assert ((seen - expected) ** 2 / expected).sum() < 22.5  # chi-squared, at 0.1%


def test_each_label_and_each_step_draws_afresh_and_a_seed_repeats_them():
    first, twin, other = (NegativeSampling(new_table(), 2**62, seed=seed) for seed in (1, 1, 2))
    steps = [set(draws(layer, [[9, 9]] * 10)) for layer in (first, first, twin, other)]
    assert len(steps[0]) == 1 + 100 and max(steps[0]) > 2**61
    assert steps[0] == steps[2]
    assert steps[0] & steps[1] == steps[0] & steps[3] == {9}


@pytest.mark.slow
def test_results_depend_on_neither_threads_nor_instructions(monkeypatch):
    code = """
        import hashlib, numpy as np, tf_ps
        model = tf_ps.models.SkipGram(np.arange(1, 999), 72, ["nce", "hierarchical"])
        model.compile()
        words = np.random.default_rng(0).integers(0, 998, (4096, 5))
        model.fit(words[:, 0], words[:, 1:], batch_size=2048, shuffle=False, verbose=0)
        print(hashlib.sha256(model.vectors()).hexdigest())
    """
    monkeypatch.setenv("TF_PS_THREADS", "3")
    usual = run_python(code).stdout
    monkeypatch.setenv("TF_PS_THREADS", "1")
    monkeypatch.setenv("TF_PS_SIMD", "portable")
    assert run_python(code).stdout == usual


def test_labels_may_be_padded_ragged_sparse_or_absent():
    layer = HierarchicalSigmoid(new_table(rows=np.arange(18).reshape(6, 3) / 9), COUNTS)
    inputs, ragged = np.eye(3, dtype="float32"), tf.ragged.constant([[1, 0], [], [6]])
    singly = layer(inputs[[0, 0, 2]], np.array([1, 0, 6])).numpy()
    for labels in (ragged, ragged.to_sparse(), np.array([[1, 0], [-1, -1], [-1, 6]], np.int8)):
        assert_close([layer(inputs, labels)], [[singly[0] + singly[1], 0, singly[2]]])


@pytest.mark.parametrize("kind", LAYERS)
def test_an_empty_batch_changes_nothing(kind, cluster):
    layer = kind(new_table(), COUNTS)
    for examples in (0, 2):
        labels = np.full((examples, 2), -1)
        losses, d_inputs, _ = loss_and_gradients(layer, np.ones((examples, 3)), 1.0, 0, labels)
        assert losses.shape == (examples,) and not losses.any() and not d_inputs.any()
    assert len(layer.table) == 0


def test_an_examples_shows_count_for_all_steps_of_its_sequence():
    layer = HierarchicalSigmoid(new_table(), [1, 1])
    with tf_ps.step(show=tf.constant([1.0, 10.0])):
        loss_and_gradients(layer, np.ones((2, 3, 3)), 1.0, 0, [[0, 1, 1], [1, -1, -1]])
    assert column(layer.table, "show") == {0: 13}


@pytest.mark.parametrize("kind", LAYERS)
def test_bad_input_names_its_cause_and_changes_no_row(kind):
    layer, inputs = kind(new_table(), COUNTS), np.ones((2, 3), np.float32)
    invalid = tf.errors.InvalidArgumentError
    for error, message, arguments in [
        (invalid, "the label 7 is not one of the 7 classes", (inputs, [0, 7])),
        (invalid, "the label -2 is not one of", (inputs, [0, -2])),
        (invalid, "must have the shape of `inputs`", (inputs, [0, 1, 2])),
        (ValueError, "must have the shape of `inputs`", (inputs, [[[0]], [[1]]])),
        (TypeError, "must be integers, but are float32", (inputs, [0.0, 1.0])),
        (ValueError, r"must have shape \[batch, ..., 3\]", (inputs[:, :2], [0, 1])),
        (invalid, "is NaN, infinite", (inputs * np.nan, [0, 1])),
    ]:
        with pytest.raises(error, match=message):
            loss_and_gradients(layer, arguments[0], 1.0, 0, arguments[1])
    with pytest.raises(invalid, match="must be a number from 0 to 6"):
        layer.scores(inputs, [7])
    assert len(layer.table) == 0
    with pytest.raises(ValueError, match="padding_id=None"):
        kind(new_table(padding_id=0), COUNTS)
    for counts, message in [([3], "two or more"), ([3, 0], "class 1 has 0"), ([np.nan, 1], "nan")]:
        with pytest.raises(ValueError, match=message):
            kind(new_table(), counts)


def test_bad_samples_are_refused():
    layer, inputs, labels = NegativeSampling(new_table(), 7, 2), tf.ones([1, 3]), tf.constant([0])
    with pytest.raises(ValueError, match=r"must have shape \[2\]"):
        layer(inputs, labels, tf.constant([1, 2, 3]))
    with pytest.raises(tf.errors.InvalidArgumentError, match="the negative 7 is not one of"):
        layer(inputs, labels, tf.constant([1, 7]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "model_class", "policy"),
    [
        (NegativeSampling, keras.Model, "float32"),
        (NoiseContrastive, tf_ps.Model, "float32"),
        (HierarchicalSigmoid, tf_ps.Model, "mixed_bfloat16"),
    ],
)
def test_a_classifier_learns_reloads_and_exports(kind, model_class, policy, dtype_policy, tmp_path):
    dtype_policy(policy)
    keras.utils.set_random_seed(0)
    random = np.random.default_rng(0)
    y = random.integers(0, 30, 2048)
    x = np.float32(random.normal(size=(30, 8))[y] + 0.1 * random.normal(size=(2048, 8)))
    features, labels = keras.Input((8,)), keras.Input((), dtype="int64")
    table = new_table(16, wide=True, optimizer=tf_ps.optimizers.Adam(0.05))
    hidden = keras.layers.Dense(16, "tanh", name="hidden")(features)
    model = model_class([features, labels], kind(table, np.bincount(y), name="out")(hidden, labels))
    model.compile(keras.optimizers.Adam(0.01), "mae")
    model.fit([x, y], np.zeros(len(y)), batch_size=64, epochs=3, verbose=0)
    rows = table.rows()
    model.evaluate([x, y], np.zeros(len(y)), batch_size=2048, verbose=0)
    assert table.rows() == rows
    model.save(tmp_path / "model.keras")
    with pytest.raises(ValueError, match="Export a model that uses its `scores`"):
        tf_ps.export(model, tmp_path / "served")

    class Ranker(keras.Model):
        def __init__(self, trained):
            super().__init__()
            self.hidden, self.out = trained.get_layer("hidden"), trained.get_layer("out")

        def call(self, x):
            return self.out.scores(self.hidden(x), tf.range(30))

    scores = Ranker(model)(x).numpy()
    assert (scores.argmax(1) == y).mean() > 0.95
    ranker = Ranker(keras.models.load_model(tmp_path / "model.keras"))
    np.testing.assert_array_equal(ranker(x), scores)
    tf_ps.export(ranker, tmp_path / "served", input_signature=tf.TensorSpec([None, 8]))
    served = tf.saved_model.load(tmp_path / "served")
    np.testing.assert_allclose(served.serve(x), scores, atol=1e-4 if policy == "float32" else 0.2)
