import json

import keras
import pytest

import tf_ps
from tf_ps import optimizers
from tf_ps.config.table_settings import TableSettings


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "Adam", "Ftrl"])
def test_optimisers_have_keras_defaults(name):
    ours = getattr(optimizers, name)()
    from_keras = tf_ps.Table("t", 1, optimizer=getattr(keras.optimizers, name)()).optimizer
    assert vars(from_keras) == pytest.approx(vars(ours))
    assert tf_ps.Table("t", 1, optimizer=name.lower()).optimizer == ours


def test_settings_survive_json():
    table = tf_ps.Table(
        "t",
        3,
        wide=True,
        optimizer=optimizers.Adam(amsgrad=True, bounds=(-1, 1)),
        wide_optimizer="ftrl",
        initializer=keras.initializers.RandomNormal(1, 2, seed=3),
        wide_initializer=keras.initializers.Constant(4),
        seed=2**64 - 1,
        padding_id=-1,
        precision="float16",
        admission=tf_ps.admission.Probability(0.5),
        retention=tf_ps.Retention(decay=0.5, max_bytes=1e9),
        score=tf_ps.Score(click=2),
    )
    assert (
        TableSettings.from_json(json.loads(json.dumps(table._settings.to_json())))
        == table._settings
    )
    table.admission = None
    assert table.lookup([1], training=True)[0, 0] == 4


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tf_ps.Table("../t", 1), "name"),
        (lambda: tf_ps.Table("t", 0), "`dim` must be from 1"),
        (lambda: tf_ps.Table("t", 2.5), "`dim` must be an integer"),
        (lambda: tf_ps.Table("t", 1, precision="int4"), "`precision`"),
        (lambda: tf_ps.Table("t", 1, wide_optimizer="ftrl"), "wide=True"),
        (lambda: tf_ps.Table("t", 1, admission=3), "tf_ps.admission"),
        (lambda: tf_ps.Table("t", 1, cluster="host:1"), "tf_ps.connect"),
        (lambda: tf_ps.Table("t", 1, initializer="glorot_uniform"), "fan-in"),
        (lambda: tf_ps.Table("t", 1, optimizer=keras.optimizers.RMSprop()), "RMSprop"),
        (lambda: tf_ps.Table("t", 1, optimizer=keras.optimizers.SGD(use_ema=True)), "use_ema"),
        (lambda: tf_ps.Table("t", 1, optimizer=keras.optimizers.SGD(global_clipnorm=1)), "global_"),
        (lambda: optimizers.Adam(beta_1=1), "`beta_1` must be finite and at least 0 and below 1"),
        (lambda: optimizers.SGD(float("nan")), "`learning_rate`"),
        (lambda: optimizers.SGD(bounds=(1, 0)), "bounds"),
        (lambda: optimizers.Adagrad(1, 0, 0), "both be 0"),
        (lambda: tf_ps.admission.Probability(2), "`p`"),
        (lambda: tf_ps.Retention(decay=1.1), "`decay`"),
    ],
)
def test_what_cannot_be_honoured_is_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
