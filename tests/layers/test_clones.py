import json
import pickle

import keras
import numpy as np
import pytest

import tf_ps
from tests import jobs
from tests.support import everything
from tf_ps.compat import private_api
from tf_ps.layers import SparseEmbedding
from tf_ps.layers.table_layer import table_layers

IDS = np.arange(1, 25).reshape(8, 3)
LABELS = (IDS[:, :1] % 2).astype("float32")


def two_towers(first, second=None, model_type=keras.Model, **options):
    ids = keras.Input((3,), dtype="int64")
    inner_ids = keras.Input((3,), dtype="int64")
    inner = keras.Model(inner_ids, SparseEmbedding(second or first, "mean")(inner_ids))
    x = SparseEmbedding(first, "sum")(ids) + inner(ids)
    return model_type(ids, keras.layers.Dense(1, "sigmoid")(x), **options)


def tables_of(model):
    return list(dict.fromkeys(layer.table for layer in table_layers(model)))


def train(model):
    model.compile("sgd", "mse", run_eagerly=True)
    model.train_on_batch(IDS, LABELS)
    return model


CLONERS = {
    "clone_model": keras.models.clone_model,
    "recursive": lambda model: keras.models.clone_model(model, recursive=True),
    "config": lambda model: type(model).from_config(model.get_config()),
    "json": lambda model: keras.models.model_from_json(model.to_json()),
}


@pytest.mark.parametrize("clone", CLONERS.values(), ids=CLONERS)
def test_each_clone_has_one_fresh_table_for_its_layers(cluster, clone):
    original = train(two_towers(table := tf_ps.Table("t", 4)))
    before = everything(table)
    first, second = clone(original), clone(original)
    (one,), (other,), (grandchild,) = map(tables_of, (first, second, clone(first)))
    assert len(one) == 0
    train(first)
    assert (len(one), len(other), len(grandchild)) == (IDS.size, 0, 0)
    assert everything(table) == before
    second.set_weights(original.get_weights())
    assert everything(other) == before


def test_two_models_on_one_table_have_clones_that_share_nothing(cluster):
    table, ids = tf_ps.Table("t", 4), keras.Input((3,), dtype="int64")
    models = [keras.Model(ids, SparseEmbedding(table, "sum")(ids)) for _ in range(2)]
    first, second = map(keras.models.clone_model, models)
    train(first)
    assert len(tables_of(second)[0]) == 0
    both = keras.models.clone_model(keras.Model(ids, [model(ids) for model in models[::-1]]))
    assert len(tables_of(both)) == 1


def test_two_handles_of_one_table_still_share_rows_and_a_read_only_one_stays(on_servers):
    on_servers(2)
    clone = keras.models.clone_model(two_towers(tf_ps.Table("t", 4), tf_ps.Table("t", 4)))
    first, second = tables_of(clone)
    assert first.name == second.name != "t"
    reader = keras.models.clone_model(two_towers(tf_ps.Table.attach("t", read_only=True)))
    assert tables_of(reader)[0].name == "t"


def test_a_wide_deep_clone_is_fresh_and_its_file_opens(on_servers, tmp_path):
    cluster = on_servers(2)
    original = train(tf_ps.models.WideDeep(tf_ps.Table("t", 2, wide=True), tower=[]))
    clone = keras.models.clone_model(original)
    assert len(clone.tables[0]) == 0
    expected = train(clone)(IDS)
    clone.save(tmp_path / "m.keras")
    cluster.drop(clone.tables[0].name)
    np.testing.assert_array_equal(keras.models.load_model(tmp_path / "m.keras")(IDS), expected)


def test_a_clone_has_a_shared_tower_of_its_own(on_servers):
    on_servers(2)
    original = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    original.compile(tf_ps.distribute.SharedOptimizer("sgd"), "mse", run_eagerly=True)
    original.train_on_batch(IDS / 24, LABELS)
    before = original.get_weights()[0]
    clone = keras.models.clone_model(original)
    if not clone.compiled:  # older versions of Keras leave that out
        pytest.skip("this Keras does not compile a clone")
    clone.train_on_batch(IDS / 24, LABELS)
    original.optimizer.pull()
    np.testing.assert_array_equal(original.get_weights()[0], before)


def test_a_clone_keeps_its_shows_and_clicks():
    original = two_towers(tf_ps.Table("t", 4), model_type=tf_ps.Model, show=3, click=2)
    stats = train(keras.models.clone_model(original)).tables[0].stats()
    assert (stats["show"], stats["click"]) == (2 * 3 * IDS.size, 2 * 2 * IDS.size)


def test_a_class_that_names_its_own_table_is_refused_and_the_advice_works(on_servers):
    class Subclass(keras.Model):
        def __init__(self, embedding=None, **options):
            super().__init__(**options)
            self.embedding = embedding or SparseEmbedding(tf_ps.Table("t", 4), "sum")

        def call(self, ids):
            return self.embedding(ids)

        def get_config(self):
            own = self.name == "own"
            layer = None if own else keras.saving.serialize_keras_object(self.embedding)
            return {"name": self.name, "embedding": layer}

        @classmethod
        def from_config(cls, config):
            return cls(**keras.saving.deserialize_keras_object(config))

    assert len(tables_of(keras.models.clone_model(train(Subclass(name="own"))))[0]) == 0
    on_servers(2)
    with pytest.raises((ValueError, TypeError), match="train the original's rows"):
        keras.models.clone_model(original := train(Subclass(name="own")))
    clone = keras.models.clone_model(Subclass(original.embedding, name="given"))
    assert len(clone.embedding.table) == 0


def test_a_config_from_another_process_attaches_and_says_so(on_servers):
    on_servers(2)
    model = train(two_towers(table := tf_ps.Table("t", 4)))
    foreign = model.to_json().replace(model.layers[1].get_config()["table"]["id"], "abc")
    with pytest.warns(UserWarning, match="has rows on the servers"):
        attached = keras.models.model_from_json(foreign)
    assert everything(tables_of(attached)[0]) == everything(table)
    assert len(tables_of(keras.models.clone_model(attached))[0]) == 0


@pytest.mark.parametrize("knows_the_module", [True, False])
def test_a_live_table_survives_a_keras_whose_loading_is_not_recognised(
    on_servers, tmp_path, monkeypatch, knows_the_module
):
    on_servers(2)
    model = train(two_towers(table := tf_ps.Table("t", 4)))
    model.save(tmp_path / "m.keras")
    pickled = pickle.dumps(model)
    live = everything(tables_of(train(model))[0])
    load_model = keras.saving.load_model
    monkeypatch.setattr(keras.saving, "load_model", lambda: None)
    if not knows_the_module:
        monkeypatch.setattr(private_api, "_keras_saving_frames", list)
    for load in (lambda: load_model(tmp_path / "m.keras"), lambda: pickle.loads(pickled)):
        load()
        assert everything(table) == live


WORKER = """
import json, keras, numpy as np, tf_ps
job = tf_ps.distribute.join()
table = tf_ps.Table("t", 2, wide=True)
clone = keras.models.clone_model(tf_ps.models.WideDeep(table, tower=[], name="m"))
clone.compile("sgd", "mse")
clone.fit(np.array([[job.index + 1]]), np.ones((1, 1)), verbose=0)
job.barrier()
if job.is_chief:
    print(json.dumps([len(table), len(clone.tables[0]), job.cluster.tables()]))
"""


@pytest.mark.slow
def test_the_workers_of_a_job_share_their_clone(tmp_path):
    (script := tmp_path / "train.py").write_text(WORKER)
    launch = [*jobs.TF_PS, "launch", "--servers=1", "--workers=2", "--", jobs.TF_PS[0], script]
    line = next(line for line in jobs.run(launch).stdout.splitlines() if "[0, " in line)
    original, cloned, names = json.loads(line[line.index("[0, ") :])
    assert (original, cloned) == (0, 2)
    assert sorted(name.partition(".clone")[0] for name in names) == ["m.tower", "t", "t"]
