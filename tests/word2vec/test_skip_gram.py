import json
import math
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_ps
from tests.planted_text import planted_text, purity
from tests.support import everything, run_python
from tf_ps.models import SkipGram
from tf_ps.optimizers import SGD, Adam, Ftrl, ShowAdagrad

WORDS, CONTEXTS = np.array([0, 1, 3]), np.array([[1, 2], [0, -1], [2, 2]])


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "planted.txt"
    path.write_text(planted_text(), "utf-8")
    return tf_ps.data.SkipGrams(path, tf_ps.data.Vocabulary.count(path))


@pytest.mark.parametrize(
    ("loss", "optimizer"),
    [
        ("negative", None),
        ("nce", Adam(0.01)),
        ("hierarchical", ShowAdagrad(0.5)),
        (["hierarchical", "negative"], SGD(0.005)),
        pytest.param("negative", Ftrl(0.1, beta=1), marks=pytest.mark.slow),
    ],
)
@pytest.mark.filterwarnings("ignore:Your input ran out of data")
def test_it_finds_the_planted_topics(text, loss, optimizer):
    model = SkipGram(text.vocabulary.counts, 16, loss, optimizer=optimizer)
    assert purity(tf_ps.WordVectors(text.vocabulary.words, model.vectors())) < 0.2
    model.compile()
    losses = model.fit(text.dataset(), epochs=2, shuffle=False, verbose=0).history["loss"]
    assert losses[1] < losses[0]
    assert purity(tf_ps.WordVectors(text.vocabulary.words, model.vectors())) > 0.95


def test_the_losses_are_added_and_reported_for_one_pair():
    model = SkipGram([1, 1, 1, 1], 8, ["negative", "hierarchical"], negatives=3)
    model.compile()
    expected = (1 + 3 + 2) * math.log(2)
    assert model.evaluate(WORDS, CONTEXTS, verbose=0) == pytest.approx(expected)
    weighted = model.evaluate(WORDS, CONTEXTS, sample_weight=np.array([0, 1, 0]), verbose=0)
    assert weighted == pytest.approx(expected / 5)
    assert [len(table) for table in model.tables] == [0, 0, 0]


def test_a_step_takes_the_summed_gradient_along_the_context_words_path():
    model = SkipGram([2, 1], 4, "hierarchical", optimizer=SGD(1.0))
    model.compile()
    vector = model.vectors()[0]
    model.train_on_batch(np.array([0, 0]), np.array([[1, 1], [1, -1]]))
    # Word 1 is the "no" of the only node, whose slope is 1/2 for each of three pairs.
    np.testing.assert_allclose(model.heads[0].table.lookup([0])[0], -1.5 * vector, rtol=1e-6)
    assert model.embedding.table.rows()["key"].to_pylist() == [0]


def test_servers_give_the_same_bits(on_servers):
    def trained(servers):
        model = SkipGram([5, 3, 2, 2], 8, ["nce", "hierarchical"], cluster=on_servers(servers))
        model.compile()
        model.fit(WORDS, CONTEXTS, epochs=4, shuffle=False, verbose=0)
        return [everything(table) for table in model.tables]

    assert trained(0) == trained(2)


def test_it_reloads_with_its_tables_and_exports_its_vectors(tmp_path):
    model = SkipGram([5, 3, 2, 2], 8, ["nce", "hierarchical"], name="poems")
    model.compile()
    model.fit(WORDS, CONTEXTS, epochs=3, verbose=0)
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert [table.name for table in loaded.tables] == ["poems", "poems_hierarchical", "poems_nce"]
    assert [*map(everything, loaded.tables)] == [*map(everything, model.tables)]
    loaded.export(tmp_path / "served")
    served = tf.saved_model.load(tmp_path / "served")
    np.testing.assert_array_equal(served.serve(WORDS), model.vectors()[WORDS])
    loaded.fit(WORDS, CONTEXTS, verbose=0)
    assert (loaded.vectors()[WORDS] != model.vectors()[WORDS]).all()


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="one or more of"):
        SkipGram([1, 1], loss="softmax")
    for error, message, loss, data in [
        (ValueError, "without a loss", "mse", (WORDS, CONTEXTS)),
        (ValueError, r"fit it on \(words, contexts\)", None, (WORDS,)),
        (tf.errors.InvalidArgumentError, "a number from 0 to 3", None, (WORDS + 1, CONTEXTS)),
    ]:
        model = SkipGram([1, 1, 1, 1])
        model.compile(loss=loss)
        with pytest.raises(error, match=message):
            model.fit(*data, verbose=0)


def test_the_stored_sample_opens():
    folder = Path(__file__).parents[1] / "formats" / "word2vec_v1"
    model = keras.models.load_model(folder / "skip_gram.keras")
    expected = json.loads((folder / "expected.json").read_text())
    assert [head.name for head in model.heads] == list(expected)
    for head in model.heads:
        scores = head.scores(model.vectors(), [0, 1, 2, 3])
        np.testing.assert_allclose(scores, expected[head.name], rtol=1e-5)


@pytest.mark.slow
def test_two_replicas_take_the_steps_of_one():
    code = """
        import numpy as np, tensorflow as tf, tf_ps
        cpu = tf.config.list_physical_devices("CPU")[0]
        halves = [tf.config.LogicalDeviceConfiguration()] * 2
        tf.config.set_logical_device_configuration(cpu, halves)
        words = np.random.default_rng(0).integers(0, 9, (64, 3))
        data = tf.data.Dataset.from_tensor_slices((words[:, 0], words[:, 1:])).batch(16)

        def fit(strategy, loss):
            with strategy.scope():
                model = tf_ps.models.SkipGram(np.arange(1, 10), 8, loss)
                model.compile()
            return model.fit(data, epochs=3, verbose=0).history["loss"], model.vectors()

        one, two = tf.distribute.get_strategy(), tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
        for alone, mirrored in zip(fit(one, "hierarchical"), fit(two, "hierarchical")):
            np.testing.assert_allclose(mirrored, alone, atol=1e-4)
        losses, _ = fit(two, "nce")
        assert losses[-1] < losses[0]
    """
    run_python(code)
