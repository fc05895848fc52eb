import math

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_ps
from tests.support import column, everything
from tf_ps.callbacks import CopyTables, Dump, Fetch, Freeze, StopOnNaN, WeighRareItems

pytestmark = pytest.mark.filterwarnings("ignore:`shuffle=True`", "ignore:Layer .flatten")

IDS = np.array([[1, 11], [2, 12], [3, 13], [4, 14], [5, 15], [2**63 + 6, 16]], np.uint64)
X = {"ids": IDS.astype(np.int64), "dense": np.arange(6, dtype=np.float32)[:, None]}
Y = np.float32([[0], [1], [0], [1], [1], [0]])


def functional(table, kind=keras.Model):
    inputs = {
        "ids": keras.Input((2,), dtype="int64", name="ids"),
        "dense": keras.Input((1,), name="dense"),
    }
    rows = tf_ps.layers.SparseEmbedding(table, slots=[0, 1], name="lookup")(inputs["ids"])
    joined = keras.layers.Concatenate()([keras.layers.Flatten()(rows), inputs["dense"]])
    hidden = keras.layers.Dense(3, name="hidden_0")(joined)
    return kind(inputs, keras.layers.Dense(1, "sigmoid", name="logits")(hidden))


def wide_deep(table):
    return tf_ps.models.WideDeep(table, tower=[3])


def make(build=wide_deep, name="watched", **options):
    keras.utils.set_random_seed(0)
    table = tf_ps.Table(name, 2, wide=True)
    model = build(table)
    model.compile("adam", "binary_crossentropy", **options)
    return model, table


def fit(model, *callbacks, x=X, **options):
    batches = tf.data.Dataset.from_tensor_slices((x, Y)).batch(2)
    model.fit(batches, callbacks=list(callbacks), verbose=0, **options)


def dense(model):
    return {"/".join(w.path.split("/")[-2:]): w.numpy().tobytes() for w in model.trainable_weights}


def lines(path):
    return [line.split("\t") for line in path.read_text().splitlines()]


each_model = pytest.mark.parametrize("build", [functional, wide_deep])


@pytest.mark.parametrize(
    ("build", "options"),
    [(functional, {"steps_per_execution": 2}), (wide_deep, {}), (wide_deep, {"run_eagerly": True})],
)
def test_watching_changes_nothing(build, options, tmp_path):
    results, seen = [], []
    watchers = StopOnNaN(["hidden_0", "loss"]), Fetch("label", seen.append), Dump(tmp_path, "label")
    for callbacks in ((), watchers):
        model, table = make(build, **options)
        fit(model, *callbacks)
        results.append((everything(table), list(dense(model).values())))
    assert results[0] == results[1]
    assert [values["label"].tolist() for values in seen] == [[[0], [1]]]
    assert [cells[1] for cells in lines(tmp_path / "part-000-00000")] == [
        f"label:1:{y}" for (y,) in Y
    ]


@pytest.mark.parametrize(
    ("build", "bad", "servers"), [(functional, np.nan, 0), (wide_deep, np.inf, 2)]
)
def test_nan_stops_the_step_before_any_update(build, bad, servers, on_servers):
    on_servers(servers)
    (model, table), (twin, twin_table) = make(build), make(build, "twin")
    with pytest.raises(FloatingPointError, match="'hidden_0' holds NaN or Inf"):
        x = {**X, "dense": np.float32([[0], [1], [bad], [3], [4], [5]])}
        fit(model, StopOnNaN(["label", "hidden_0", "loss"]), x=x)
    fit(twin, steps_per_epoch=1)
    assert everything(table) == everything(twin_table)
    assert list(dense(model).values()) == list(dense(twin).values())


def test_nan_in_a_tensor_that_the_loss_does_not_use_stops_the_step_too():
    model, table = make()
    with pytest.raises(FloatingPointError, match="'text'"):
        fit(model, StopOnNaN("text"), x={**X, "text": np.full(6, np.nan)})
    assert (len(table), int(model.optimizer.iterations)) == (0, 0)
    fit(model, x={**X, "text": np.full(6, np.nan)})  # the failed `fit` left no hook behind
    assert len(table) == 12


def test_an_unknown_name_is_refused_with_the_known_ones():
    with pytest.raises(ValueError, match=r"(?s)no tensor 'hiden_0'.*prediction.*hidden_0"):
        fit(make()[0], StopOnNaN("hiden_0"))


@pytest.mark.slow
def test_a_dump_has_each_examples_id_and_exact_values(tmp_path):
    model, _ = make()
    text = np.array([[f"ex\t{i}", "é"] for i in range(6)], object)
    seen = []
    dump = Dump(tmp_path, ["prediction", "ids"], ids="text", weights="logits/bias", weights_every=2)
    fit(model, dump, Fetch("prediction", seen.append, seconds=0), x={**X, "text": text})
    dumped = lines(tmp_path / "part-000-00000")
    assert [cells[:2] for cells in dumped] == [[f"ex\\t{i}", "é"] for i in range(6)]
    predictions = np.concatenate([values["prediction"] for values in seen])[:, 0]
    assert [np.float32(cells[2].removeprefix("prediction:1:")) for cells in dumped] == [
        *predictions
    ]
    assert dumped[5][3] == f"ids:2:{2**63 + 6}:16"
    bias = model.tower.logits.bias
    weights = (tmp_path / "weights-000-00000").read_text().splitlines()
    assert [line.split(",")[0] for line in weights] == ["(0", "(2"]
    assert weights[1] == f"(2,{bias.path}):{bias.numpy()[0]!s}"


def test_a_sample_goes_by_the_id_and_a_second_fit_gets_its_own_file(tmp_path):
    model, _ = make()
    count = 2000
    ids = tf.RaggedTensor.from_uniform_row_length(
        tf.RaggedTensor.from_row_lengths(np.arange(1, count + 1), np.tile([0, 2], count // 2)), 1
    )
    examples = tf.data.Dataset.from_tensor_slices(
        ({"ids": ids, "text": np.arange(count)}, np.ones((count, 1)))
    )
    dump = Dump(tmp_path, "ids", ids="text", sample=0.1)
    for batches in (examples.batch(500), examples.shuffle(count, seed=0).batch(500)):
        model.fit(batches, callbacks=[dump], verbose=0)
    first, second = (lines(tmp_path / f"part-000-0000{i}") for i in (0, 1))
    assert first != second and sorted(first) == sorted(second)
    assert 150 < len(first) < 250
    for number, cell in first:
        assert cell == (f"ids:2:{number}:{int(number) + 1}" if int(number) % 2 else "ids:0")


@each_model
def test_what_is_frozen_stays_for_that_fit_only(build):
    model, table = make(build)
    fit(model, Freeze(tables=[table], layers=["hidden_0"]))
    before = dense(model)
    fit(model, Freeze(slots=[0], layers=["hidden_0"]))
    assert column(table, "show") == dict.fromkeys(range(11, 17), 1)
    changed = {path for path, value in dense(model).items() if value != before[path]}
    assert changed and not any("hidden_0" in path for path in changed)
    hidden = next(w for w in model.trainable_weights if w.path.endswith("hidden_0/kernel"))
    before = hidden.numpy().copy()
    fit(model)
    assert len(table) == 12 and not np.array_equal(hidden.numpy(), before)


@pytest.mark.parametrize("what", [dict(slots=[2]), dict(tables=["x"]), dict(layers=["x"])], ids=str)
def test_freezing_what_is_not_there_is_refused(what):
    with pytest.raises(ValueError, match=r"[Nn]o (layer|table)"):
        fit(make()[0], Freeze(**what))


@pytest.mark.parametrize("touched_only", [True, False])
def test_tables_are_copied_every_so_many_steps_and_at_the_end(touched_only, on_servers):
    on_servers(2 * touched_only)
    model, table = make()
    copy = tf_ps.Table("copy", 2, wide=True)
    table.push([99], np.ones((1, 3)))
    sizes = []
    note = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: sizes.append(len(copy))
    )
    fit(model, CopyTables([(table, copy)], every=2, touched_only=touched_only), note)
    old = int(not touched_only)
    assert [*sizes, len(copy)] == [old, old, old + 8, old + 12]
    assert copy.rows(IDS.ravel()).equals(table.rows(IDS.ravel()))


def test_dense_tables_and_layers_are_copied_too():
    model, _ = make()
    source, copy = (tf_ps.DenseTable(name, [(3,)]) for name in ("source", "copy"))
    source.assign([[1, 2, 3]])
    target = keras.layers.Dense(1)
    target.build((None, 3))
    fit(model, CopyTables([(source, copy), (model.tower.logits, target)]))
    assert copy.read()[0].tolist() == [1, 2, 3]
    assert np.array_equal(target.kernel, model.tower.logits.kernel)
    with pytest.raises(TypeError, match="two Tables"):
        CopyTables([(source, target)])


@pytest.mark.parametrize("ragged", [False, True])
def test_rare_items_weigh_more_on_their_own_examples(ragged):
    table = tf_ps.Table("items", 2, wide=True)
    table.push([1, 2, 3], np.zeros((3, 3)), show=[1000, 200, 999])
    items = [[1], [2], [], [4], [3], [2]] if ragged else [1, 2, 0, 4, 3, 2]
    ids = [[[7] if ragged else 7, item] for item in items]
    if ragged:
        ids[1][1] = [1, 2]
        bags = tf.ragged.constant([bag for example in ids for bag in example], tf.int64)
        ids = tf.RaggedTensor.from_uniform_row_length(bags, 2)
    model = tf_ps.models.WideDeep(table, tower=[3], show="sample_weight")
    model.compile("adam", "binary_crossentropy")
    given, seen = np.float32([0.5, 1, 0.25, 1, 1, 9]), []
    batches = tf.data.Dataset.from_tensors((ids if ragged else np.array(ids), Y, given))
    weigh = WeighRareItems(table, 1, threshold=1000, ratio=20)
    model.fit(
        batches,
        callbacks=[weigh, Fetch(["sample_weight", "prediction", "loss"], seen.append)],
        verbose=0,
    )
    expected = [0.5, 2.929501, 0.25, math.log(math.e + 20), math.log(math.e + 0.02), 9]
    np.testing.assert_allclose(seen[0]["sample_weight"], expected, rtol=1e-6)
    losses = keras.losses.binary_crossentropy(Y, seen[0]["prediction"])
    np.testing.assert_allclose(seen[0]["loss"], np.mean(losses * expected), rtol=1e-5)
    assert column(table, "show")[7] == given.sum()
