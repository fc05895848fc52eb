"""The step of a SplitModel is Keras' step."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_ps
from tests.training.split_models import Uncut, assert_same, awkward, clicks, outcome, wide_deep

pytestmark = pytest.mark.filterwarnings("ignore:.*was passed an input with a mask")


def trained(model, **options):
    optimizer = keras.optimizers.Adam(0.01, global_clipnorm=0.5)
    model.compile(optimizer, "bce", metrics=["mae"], **options)
    return outcome(model, model.fit(*clicks(32), batch_size=16, epochs=2, shuffle=False, verbose=0))


def test_two_tapes_give_what_one_does():
    assert_same(trained(awkward()), trained(awkward(Uncut)), 1e-6)


@pytest.mark.slow
def test_a_compiled_tower_keeps_its_masks_losses_and_logits():
    assert_same(trained(awkward(random=False), jit_compile=True), trained(awkward(random=False)))


@pytest.mark.slow
def test_a_compiled_tower_is_exported_without_xla(tmp_path):
    model = wide_deep()
    trained(model, jit_compile=True)
    tf_ps.export(model, tmp_path)
    assert b"_XlaMustCompile" not in (tmp_path / "saved_model.pb").read_bytes()


def test_a_tower_that_xla_cannot_compile_says_so():
    tower = keras.layers.Dense(2, name="odd")
    tower.supports_jit = False
    with pytest.warns(UserWarning, match="layer 'odd' does not support"):
        wide_deep(tower=tower).compile("sgd", "bce", jit_compile=True)


@pytest.mark.slow
def test_a_subclass_keeps_its_own_call():
    class Flipped(tf_ps.SplitModel):
        def call(self, inputs, training=None):
            return 1 - super().call(inputs, training)

    model, (ids, labels) = awkward(Flipped, random=False), clicks()
    model.compile("sgd", "mae")
    assert model.train_on_batch(ids, 0 * labels) < 0.5  # the two parts alone give nearly 1


def test_an_overflow_in_the_tables_gradient_alone_skips_the_whole_step():
    class Steep(keras.Layer):
        def call(self, x):
            return x + 1e25 * (x - tf.stop_gradient(x))

    table = tf_ps.Table("t", 1)
    embed = keras.Sequential([keras.Input((3,), dtype="int64")])
    embed.add(tf_ps.layers.SparseEmbedding(table, "sum"))
    embed.add(Steep())
    model = tf_ps.SplitModel(embed, keras.layers.Dense(1, kernel_initializer="ones"))
    model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), 8.0), "mse")
    model.train_on_batch(*clicks())
    assert (np.array(model.optimizer.dynamic_scale), np.array(model.tower.kernel)) == (4, 1)
    assert table.stats()["skipped_steps"] == 1
