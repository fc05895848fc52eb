import copy
import json
import pickle
import shutil
import zipfile
from contextlib import nullcontext
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_ps
from tests.support import KERAS, everything, opens_a_saved_dense_layer, run_python
from tf_ps.layers import SparseEmbedding

IDS = np.random.default_rng(0).integers(1, 50, (64, 3)) + 2**62
LABELS = (IDS[:, :1] % 2).astype("float32")


def two_layer_model(model_type=keras.Model, **options):
    keras.utils.set_random_seed(0)
    table = tf_ps.Table("t", 4, optimizer="adam", **options)
    ids = keras.Input((3,), dtype="int64")
    x = keras.layers.Concatenate()([SparseEmbedding(table, c)(ids) for c in ("sum", "mean")])
    model = model_type(ids, keras.layers.Dense(1, "sigmoid")(x))
    model.compile(keras.optimizers.Adam(0.05), "binary_crossentropy")
    return model, table


def tables_of(model):
    return [layer.table for layer in model.layers if isinstance(layer, SparseEmbedding)]


def fit(model, **options):
    return model.fit(IDS, LABELS, batch_size=16, shuffle=False, verbose=0, **options)


def test_a_reloaded_model_has_one_table_and_trains_on_to_the_same_bits(tmp_path):
    model, table = two_layer_model(tf_ps.Model)
    fit(model)
    model.save(tmp_path / "m.keras")
    first, second = (keras.models.load_model(tmp_path / "m.keras") for _ in range(2))
    assert isinstance(first, tf_ps.Model)
    assert len({table, *first.tables, *second.tables}) == 3
    for one in (model, first):
        fit(one)
    assert everything(first.tables[0]) == everything(table) != everything(second.tables[0])


@pytest.mark.slow
@pytest.mark.parametrize("imports", ["tf_ps, keras", "keras, tf_ps"])
def test_a_file_from_servers_opens_in_another_process_with_none(on_servers, tmp_path, imports):
    on_servers(2)
    model, _ = two_layer_model()
    fit(model)
    model.save(tmp_path / "m.keras")
    np.save(tmp_path / "ids.npy", IDS)
    code = f"""
        import {imports}, numpy
        print(keras.models.load_model("m.keras").predict(numpy.load("ids.npy"), verbose=0).tolist())
    """
    predictions = json.loads(run_python(code, cwd=tmp_path).stdout)
    np.testing.assert_allclose(predictions, model.predict(IDS, verbose=0), atol=1e-7)


def through_file(name, save):
    def take(model, folder):
        getattr(model, save)(folder / name)
        return lambda: model.load_weights(folder / name)

    return take


def through_checkpoint(model, folder):
    checkpoint = tf.train.Checkpoint(model=model)
    path = checkpoint.save(str(folder / "ckpt"))
    return lambda: checkpoint.restore(path).assert_consumed()


def through_weights(model, folder):
    weights = model.get_weights()
    return lambda: model.set_weights(weights)


@pytest.mark.slow
@pytest.mark.parametrize("inline_bytes", [1 << 20, 0], ids=["small", "large"])
@pytest.mark.parametrize(
    "take",
    [
        through_file("m.weights.h5", "save_weights"),
        through_file("m.keras", "save"),
        through_checkpoint,
        through_weights,
    ],
)
def test_every_way_of_restoring_weights_rewinds_the_table(cluster, tmp_path, take, inline_bytes):
    snapshots = tf_ps.Snapshots(inline_bytes=inline_bytes, directory=tmp_path / "snapshots")
    model, table = two_layer_model(snapshots=snapshots)
    fit(model)
    rows, predictions = everything(table), model(IDS).numpy()
    restore = take(model, tmp_path)
    fit(model)
    restore()
    assert everything(table) == rows
    assert np.array_equal(model(IDS), predictions)


def test_early_stopping_and_model_checkpoint_bring_back_the_best_table(tmp_path):
    model, _ = two_layer_model()
    callbacks = [
        keras.callbacks.EarlyStopping(patience=2, restore_best_weights=True),
        keras.callbacks.ModelCheckpoint(tmp_path / "best.keras", save_best_only=True),
    ]
    history = fit(model, epochs=9, validation_data=(IDS, 1 - LABELS), callbacks=callbacks)
    losses = history.history["val_loss"]
    assert min(losses) < losses[-1]
    for one in (model, keras.models.load_model(tmp_path / "best.keras")):
        assert one.evaluate(IDS, 1 - LABELS, batch_size=16, verbose=0) == min(losses)


@pytest.mark.slow
def test_backup_and_restore_resumes_to_the_bits_of_an_unbroken_run(tmp_path):
    def crash(epoch, logs):
        if epoch == 2:
            raise KeyboardInterrupt

    (unbroken, expected), (broken, _), (resumed, table) = (two_layer_model() for _ in range(3))
    fit(unbroken, epochs=4)
    callbacks = [keras.callbacks.LambdaCallback(on_epoch_begin=crash)]
    with pytest.raises(KeyboardInterrupt):
        fit(broken, epochs=4, callbacks=[keras.callbacks.BackupAndRestore(tmp_path), *callbacks])
    fit(resumed, epochs=4, callbacks=[keras.callbacks.BackupAndRestore(tmp_path)])
    assert everything(table) == everything(expected)


def test_loading_a_model_never_rewinds_a_live_table_but_fills_a_new_one(on_servers, tmp_path):
    cluster = on_servers(2)
    model, table = two_layer_model()
    fit(model)
    saved = everything(table)
    model.save(tmp_path / "m.keras")
    fit(model)
    live = everything(table)
    table.optimizer = tf_ps.optimizers.Adam(beta_1=0.5)
    for revive in (
        lambda: copy.deepcopy(model),
        lambda: keras.models.load_model(tmp_path / "m.keras"),
    ):
        with pytest.warns(UserWarning, match="live on the servers"):
            attached = revive()
        assert everything(tables_of(attached)[0]) == live
    assert tf_ps.Table.attach("t").optimizer.beta_1 == 0.5
    attached.load_weights(tmp_path / "m.keras")
    assert everything(table) == saved
    cluster.drop("t")
    assert everything(tables_of(keras.models.load_model(tmp_path / "m.keras"))[0]) == saved


def test_an_embedded_copy_has_rows_of_its_own_and_a_clone_has_none():
    model, table = two_layer_model()
    fit(model)
    (copied,), (cloned,) = (
        set(tables_of(f(model))) for f in (copy.deepcopy, keras.models.clone_model)
    )
    assert copied is not table
    assert everything(copied) == everything(table)
    assert len(cloned) == 0


def test_a_large_table_is_referred_to_kept_for_a_while_and_missed_by_name(tmp_path, monkeypatch):
    snapshots = tf_ps.Snapshots(inline_bytes=0, directory=tmp_path / "here", keep=2)
    model, table = two_layer_model(snapshots=snapshots)
    fit(model)
    best = everything(table)
    model.save(tmp_path / "best.keras")
    for number in range(3):
        fit(model)
        model.save(tmp_path / "latest.keras")
        shutil.copy(tmp_path / "latest.keras", tmp_path / f"{number}.keras")
    assert len(list(tmp_path.glob("here/*/*/*"))) == 1 + 2
    assert everything(tables_of(keras.models.load_model(tmp_path / "best.keras"))[0]) == best
    with pytest.raises(ValueError, match=r"here/t-.*is gone"):
        keras.models.load_model(tmp_path / "0.keras")
    shutil.move(tmp_path / "here", tmp_path / "there")
    monkeypatch.setenv("TF_PS_SNAPSHOTS", str(tmp_path / "there"))
    reloaded = keras.models.load_model(tmp_path / "2.keras")
    assert everything(tables_of(reloaded)[0]) == everything(table)


def test_a_large_tables_pickles_and_files_in_other_folders_keep_their_rows(tmp_path, monkeypatch):
    snapshots = tf_ps.Snapshots(inline_bytes=0, directory=tmp_path / "rows", keep=1)
    model, table = two_layer_model(snapshots=snapshots)
    table.assign([7], np.ones((1, 4)))
    pickles = [pickle.dumps(model) for _ in range(2)]
    for name in "ab":
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        model.save("m.keras")
    for loaded in (pickle.loads(pickles[0]), keras.models.load_model(tmp_path / "a" / "m.keras")):
        assert everything(tables_of(loaded)[0]) == everything(table)


def test_ways_that_cannot_carry_the_table_say_so(tmp_path):
    model, _ = two_layer_model()
    fit(model)
    plain_arrays = [np.array(weight) for weight in model.get_weights()]
    fit(model)
    with pytest.warns(UserWarning, match="do not carry the rows"):
        model.set_weights(plain_arrays)
    with pytest.warns(UserWarning, match="legacy .h5 file will lack them"):
        model.save(tmp_path / "m.h5")


@pytest.mark.skipif(KERAS < (3, 14), reason="its export never visits the layers; see exporting.md")
def test_keras_own_export_points_to_ours(tmp_path):
    model, _ = two_layer_model()
    fit(model)
    with pytest.warns(UserWarning, match="tf_ps.export"):
        model.export(tmp_path / "saved", verbose=False)


def test_a_subclass_that_makes_its_own_table_reloads_and_never_rewinds_a_live_one(
    cluster, tmp_path
):
    class Subclass(keras.Model):
        def __init__(self, **options):
            super().__init__(**options)
            self.embedding = SparseEmbedding(tf_ps.Table("t", 4), "sum")
            self.head = keras.layers.Dense(1, "sigmoid")

        def call(self, ids):
            return self.head(self.embedding(ids))

    model = Subclass()
    model.compile("adam", "binary_crossentropy")
    fit(model)
    model.save(tmp_path / "m.keras")
    if cluster.addresses:
        model.embedding.table.push([5], np.ones((1, 4)))
    with pytest.warns(UserWarning, match="live") if cluster.addresses else nullcontext():
        reloaded = keras.models.load_model(tmp_path / "m.keras", {"Subclass": Subclass})
    assert np.array_equal(reloaded(IDS), model(IDS))
    assert (5 in reloaded.embedding.table.rows()["key"].to_pylist()) == bool(cluster.addresses)


def test_layers_of_one_name_in_two_towers_still_share_their_table(tmp_path):
    table, ids = tf_ps.Table("t", 4), keras.Input((3,), dtype="int64")
    towers = [keras.Sequential([SparseEmbedding(table, "sum", name="same")]) for _ in range(2)]
    tf_ps.Model(ids, [tower(ids) for tower in towers]).save(tmp_path / "m.keras")
    assert len(keras.models.load_model(tmp_path / "m.keras").tables) == 1


def test_storage_options_stay_out_of_the_file(tmp_path):
    model, _ = two_layer_model(storage_options={"secret_key": "hunter2"})
    model.save(tmp_path / "m.keras")
    with zipfile.ZipFile(tmp_path / "m.keras") as archive:
        assert not any(b"hunter2" in archive.read(name) for name in archive.namelist())


@pytest.mark.parametrize(
    "name", [pytest.param("functional", marks=opens_a_saved_dense_layer), "wide_deep"]
)
def test_keras_files_of_format_version_1_still_open(name):
    folder = Path(__file__).parents[1] / "formats" / "v1"
    expected = json.loads((folder / "expected.json").read_text())
    model = keras.models.load_model(folder / f"{name}.keras")
    ids = np.array(expected["keys"], np.uint64).view(np.int64).reshape(-1, 2)
    np.testing.assert_allclose(model(ids, training=False), expected[name], atol=1e-6)
