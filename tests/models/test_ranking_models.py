import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_ps
from tests.support import column, train_randomly
from tf_ps.models import DCN, DeepFM, Task, TaskLoss, WideDeep
from tf_ps.models.slot_features import SlotFeatures

RANDOM = np.random.default_rng(0)
IDS = RANDOM.integers(1, 20, (512, 3))
DENSE = RANDOM.normal(size=(512, 2)).astype("float32")
TASKS = [Task("minutes", "regression", mean=1000, scale=500), Task("click"), Task("skip")]
CLICKS = IDS[:, 0] % 2
LABELS = np.stack([100 * IDS[:, 1], CLICKS, 1 - CLICKS], axis=1).astype("float32")


def trained(name, dim, wide=True):
    train_randomly(table := tf_ps.Table(name, dim, wide=wide, seed=dim), keys=20, steps=8)
    return table


def logit(probability):
    return np.log(probability) - np.log1p(-probability)


@pytest.mark.parametrize("cvm", [False, True])
def test_deepfm_adds_the_pairs_dot_products_over_the_slots_less_one(cvm):
    tables = [trained("t", 4), trained("narrow", 2), None]
    tables[2] = tables[0]
    options = {"tower": [5], "cvm": cvm, "slot_tables": {1: tables[1]}}
    models = [kind(tables[0], **options) for kind in (WideDeep, DeepFM)]
    for model in models:
        model((IDS, DENSE), training=False)
    models[1].tower.set_weights(models[0].tower.get_weights())
    vectors = [table.lookup(IDS[:, i])[:, 1:] for i, table in enumerate(tables)]
    vectors[1] = np.pad(vectors[1], [(0, 0), (0, 2)])
    pairs = sum((a * b).sum(1) for a, b in itertools.combinations(vectors, 2))
    without, together = (logit(m((IDS, DENSE), training=False).numpy()[:, 0]) for m in models)
    assert np.abs(pairs).max() > 0.01
    np.testing.assert_allclose(together - without, pairs / 2, atol=1e-4)


def test_deepfm_learns_from_hundreds_of_slots_with_the_default_optimiser():
    keras.utils.set_random_seed(0)
    random = np.random.default_rng(0)
    ids = random.zipf(1.5, (8192, 300)) * 300 + np.arange(300)
    clicks = random.random(8192) < np.where(ids[:, 0] == 300, 0.8, 0.1)
    model = DeepFM(tf_ps.Table("t", 8, wide=True), tower=[8])
    model.compile("adam", "binary_crossentropy")
    losses = model.fit(ids, clicks, batch_size=128, epochs=2, verbose=0).history["loss"]
    assert losses[-1] < np.log(2)


@pytest.mark.parametrize("rank", [None, 2])
def test_dcn_follows_its_formula(rank):
    table = trained("t", 2, wide=False)
    model = DCN(table, tower=[3], cross_layers=2, cross_rank=rank)
    found = model((IDS, DENSE), training=False)
    x = x0 = np.concatenate([table.lookup(IDS.ravel()).reshape(512, -1), DENSE], axis=1)
    for i, layer in enumerate(model.tower.cross):
        kernel, bias = layer.get_weights()
        kernel = model.tower.projections[i].kernel.numpy() @ kernel if rank else kernel
        x = x0 * (x @ kernel + bias) + x
    last = np.concatenate([model.tower.hidden[0](x0), x], axis=1)
    np.testing.assert_allclose(found, tf.sigmoid(model.tower.logits(last)), atol=1e-5)


@pytest.mark.parametrize("form", ["dense", "ragged", "sparse"])
def test_slots_in_other_tables_keep_their_place_and_train_those(form):
    main, other = trained("main", 3), trained("other", 2)
    bags = IDS[:8, :, None] + np.array([100, 200, 300])[:, None]
    ids = {"dense": tf.constant, "ragged": tf.RaggedTensor.from_tensor}.get(
        form, tf.sparse.from_dense
    )(bags)
    if form == "ragged":
        ids = tf.RaggedTensor.from_uniform_row_length(
            tf.RaggedTensor.from_tensor(bags.reshape(-1, 1)), 3
        )
    model = WideDeep(main, tower=[], slot_tables={0: other, 2: other})
    rows = [table.lookup(bags[:, i, 0]) for i, table in enumerate([other, main, other])]
    found = model.embed((ids, tf.constant(DENSE[:8])), training=False)
    assert np.array_equal(found["deep"], np.hstack([*(row[:, 1:] for row in rows), DENSE[:8]]))
    model.compile("sgd", "binary_crossentropy")
    model.train_on_batch((ids, tf.constant(DENSE[:8])), tf.constant(LABELS[:8, 1:2]))
    hundreds = [{key // 100 for key in column(table, "show")} for table in (main, other)]
    assert hundreds == [{0, 2}, {0, 1, 3}]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (WideDeep, {"experts": 2, "pipeline": tf_ps.Pipeline(2)}),
        (DeepFM, {"batch_norm": True}),
        (DCN, {"dropout": 0.05, "cross_layers": 1, "cross_rank": 4}),
    ],
)
@pytest.mark.slow
def test_several_tasks_are_learnt_saved_and_exported(kind, options, tmp_path):
    keras.utils.set_random_seed(0)
    optimizer = tf_ps.optimizers.Adam(0.02) if "batch_norm" in options else None
    table, other = (tf_ps.Table(f"t{dim}", dim, wide=True, optimizer=optimizer) for dim in (4, 8))
    model = kind(table, tower=[16, 8], tasks=TASKS, slot_tables={1: other}, **options)
    model.compile(keras.optimizers.Adam(0.02), TaskLoss(TASKS), jit_compile=kind is DCN)
    model.fit(IDS, LABELS, batch_size=32, epochs=12, verbose=0)
    found = model(IDS, training=False).numpy()
    assert np.sqrt(np.mean((found - LABELS)[:, 0] ** 2)) < 0.3 * LABELS[:, 0].std()
    assert np.array_equal(found[:, 1:].round(), LABELS[:, 1:])
    assert other.stats()["click"] == 12 * CLICKS.sum()

    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert (type(loaded), loaded.loss.tasks) == (kind, tuple(TASKS))
    assert np.array_equal(loaded(IDS, training=False), found)
    tf_ps.export(loaded, tmp_path / "exported")
    exported = tf.saved_model.load(str(tmp_path / "exported"))
    np.testing.assert_allclose(exported.serve(tf.constant(IDS)), found, rtol=1e-5, atol=1e-3)


def test_a_sequence_has_a_slot_for_each_place_with_the_newest_last():
    features = SlotFeatures(["a", "seq", "b"], ["seq", "a"], [], {"seq": 3})
    lists = tf.ragged.constant([[1, 2], [3, 4], [9], [], [5, 6, 7], [9]], tf.int64)
    ids = tf.RaggedTensor.from_uniform_row_length(lists, 3)
    assert features.slots == ("seq[-3]", "seq[-2]", "seq[-1]", "a")
    assert features({"ids": ids})["ids"].to_list() == [[[], [3], [4], [1, 2]], [[5], [6], [7], []]]
    with pytest.raises(tf.errors.InvalidArgumentError, match="longer than its limit"):
        SlotFeatures(["a", "seq", "b"], ["seq"], [], {"seq": 2})({"ids": ids})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dropout": 1}, "`dropout`"),
        ({"experts": 2}, "several tasks"),
        ({"experts": 2, "tasks": TASKS, "tower": [4]}, "two sizes"),
        ({"tasks": TASKS, "head": "softmax"}, "their own heads"),
        ({"tasks": ["click"]}, "list of tf_ps.models.Task"),
        ({"tower": keras.layers.Identity(), "batch_norm": True}, "of sizes"),
        ({"cross_layers": 0}, "`cross_layers`"),
        ({"slot_tables": {0: "t"}}, "`slot_tables`"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        DCN(tf_ps.Table("t", 2), **options)


def test_labels_or_slots_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match="a column for each"):
        TaskLoss(TASKS)(LABELS[:, :1], LABELS)
    with pytest.raises(ValueError, match="names slot 3, but there are 3"):
        DCN(tf_ps.Table("t", 2), slot_tables={3: tf_ps.Table("u", 2)})(IDS)


@pytest.mark.slow
def test_a_deep_only_slot_neither_adds_nor_trains_its_wide_weight():
    table = tf_ps.Table("t", 2, wide=True, optimizer=tf_ps.optimizers.SGD(1.0))
    table.assign([1, 2, 3], [[1, 0, 0], [10, 0, 0], [100, 0, 0]])
    model, ids = WideDeep(table, tower=[], deep_only=[1]), np.array([[1, 2, 3]])
    assert model.embed(ids)["wide"].numpy().tolist() == [[101]]
    table.assign([1, 2, 3], np.zeros((3, 3)))
    model.compile("sgd", "binary_crossentropy")
    model.train_on_batch(ids, np.ones((1, 1)))
    rows = table.lookup([1, 2, 3])
    assert rows[:, 0].tolist() == [0.5, 0, 0.5] and rows[:, 1:].all()
    assert WideDeep.from_config(model.get_config()).embed.deep.deep_only == (1,)


def test_a_slots_own_table_trains_beside_a_main_one_that_is_read_only():
    main, other = tf_ps.Table("main", 2, wide=True, read_only=True), tf_ps.Table("other", 2)
    model = WideDeep(main, tower=[], slot_tables={0: other})
    model.compile("adam", "binary_crossentropy")
    model.fit(IDS, CLICKS, batch_size=512, verbose=0)
    assert (len(main), other.stats()["show"]) == (0, 512)
