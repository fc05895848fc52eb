"""Batching, shuffling, sampling and errors of the dataset."""

import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.data.logs import NUMBERED, collect, numbered, numbers_of, parse, refusal, write
from tests.support import SOAK
from tf_ps import data

ALL = list(range(1, 1001))


@pytest.fixture
def log(tmp_path, small_blocks):
    return numbered(tmp_path / "log", ALL)


def test_batches_are_full_and_in_order_across_blocks_and_files(tmp_path, small_blocks):
    files = [numbered(tmp_path / name, part) for name, part in (("b", ALL[:333]), ("a", ALL[333:]))]
    progress = data.Progress()
    dataset = data.read(files, batch_size=64, progress=progress)
    assert [len(labels) for _, labels in dataset] == [64] * 15 + [40]
    assert numbers_of(collect(dataset)) == ALL
    size = sum(file.stat().st_size for file in files)
    assert progress == data.Progress(size, size, examples=1000, positives=250)


def test_shuffle_is_seeded_and_new_on_each_pass(log):
    def two_passes(seed):
        dataset = data.read(log, batch_size=100, shuffle_buffer=300, seed=seed)
        return collect(dataset), collect(dataset)

    first, second = two_passes(1)
    assert (first, second) == two_passes(1)
    assert first != second and first != two_passes(2)[0]
    assert sorted(numbers_of(first)) == sorted(numbers_of(second)) == ALL
    assert first["label"] == [[n % 4 == 0] for n in numbers_of(first)]
    assert np.abs(np.diff(numbers_of(first))).mean() > 50


def test_downsampled_negatives_keep_the_weighted_click_rate(tmp_path):
    path = numbered(tmp_path / "log", range(1, 40_001))
    result = collect(data.read(path, batch_size=4096, negative_rate=0.1))
    labels = np.ravel(result["label"])
    assert labels.sum() == 10_000 and len(labels) == pytest.approx(13_000, abs=200)
    assert np.average(labels, weights=result["weight"]) == pytest.approx(0.25, abs=0.015)


def click_model():
    dense = keras.Input((1,), name="dense")
    inputs = {"ids": keras.Input((1,), dtype="int64", name="ids"), "dense": dense}
    model = keras.Model(inputs, keras.layers.Dense(1, "sigmoid", name="click")(dense))
    model.compile(keras.optimizers.SGD(0.5), "binary_crossentropy")
    return model


@pytest.mark.filterwarnings("ignore:Your input ran out of data")
def test_model_trained_on_downsampled_negatives_is_calibrated(tmp_path):
    keras.utils.set_random_seed(0)
    path = write(tmp_path / "log", "click,a,x\n" + ("1,a,0.5\n" + "0,a,0.5\n" * 9) * 4000)
    model = click_model()
    model.optimizer.learning_rate = 0.05
    dataset = data.read(path, batch_size=64, negative_rate=0.2)
    model.fit(dataset, epochs=2, shuffle=False, verbose=0)
    probability = model({"ids": tf.ones((1, 1), tf.int64), "dense": tf.constant([[0.5]])})
    assert float(probability[0, 0]) == pytest.approx(0.1, abs=0.02)


def test_error_reaches_the_caller_of_fit_as_one_message(tmp_path):
    path = write(tmp_path / "naïve {{log}}", "click,a,x\n1,a,0.5\n0,a,0.5\n0,b,1.5\n1,b,é\n")
    with pytest.raises(tf.errors.InvalidArgumentError) as caught:
        click_model().fit(data.read(path, batch_size=2), shuffle=False, verbose=0)
    assert data.error_message(caught.value) == refusal(path)
    assert data.error_message(ValueError("something else")) is None


def test_skipped_lines_are_reported(tmp_path, caplog):
    path = write(tmp_path / "log", "click:1 n:1\nclick:1 n:x\nclick:5 n:3\n")
    assert numbers_of(parse(path, NUMBERED, skip_bad_lines=True)) == [1]
    assert "Skipped 2 bad lines" in caplog.text and "line 3" in caplog.text


def test_no_examples_and_one_class_get_plain_messages(tmp_path):
    assert "No examples in" in refusal(write(tmp_path / "empty", ""), NUMBERED)
    progress = data.Progress()
    parse([tmp_path / "empty", numbered(tmp_path / "log", [1, 2, 3])], progress=progress)
    with pytest.raises(ValueError, match="All 3 examples are negative"):
        progress.require_both_classes()


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 0},
        {"shuffle_buffer": -1},
        {"negative_rate": 0},
        {"negative_rate": 0.5, "labels": False},
        {"worker": 2, "workers": 2},
        {"files_at_once": 0},
        {"text": ["absent"]},
    ],
)
def test_bad_argument_is_named(log, options):
    with pytest.raises(ValueError, match=f"`{next(iter(options))}`"):
        data.read(log, **{"batch_size": 1, **options})


def test_in_memory_dataset(log):
    examples = data.InMemoryDataset(log, seed=3)
    examples.preload()
    assert len(examples) == 1000
    log.unlink()
    dataset = examples.batches(128)
    assert numbers_of(collect(dataset)) == ALL
    examples.shuffle()
    first = collect(dataset)
    assert first == collect(dataset) and sorted(numbers_of(first)) == ALL
    assert first["label"] == [[n % 4 == 0] for n in numbers_of(first)]
    assert abs(np.corrcoef(numbers_of(first), ALL)[0, 1]) < 0.1
    examples.shuffle()
    assert collect(dataset) != first
    examples.release()
    assert len(examples) == 0
    with pytest.raises(ValueError, match=r"Call load\(\)"):
        examples.batches(128)


def test_failed_preload_raises_where_the_examples_are_needed(tmp_path):
    examples = data.InMemoryDataset(write(tmp_path / "log", "click:1 n:x\n"), NUMBERED)
    examples.preload()
    with pytest.raises(ValueError, match="line 1"):
        examples.load()
    numbered(tmp_path / "log", [1, 2])
    examples.load()
    assert len(examples) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "converter", [None, pytest.param("cat", marks=SOAK), "head -c 9000000; sleep 600"]
)
def test_program_ends_cleanly_in_the_middle_of_a_pass(tmp_path, converter):
    script = f"""
import sys, tensorflow as tf
tf.config.threading.set_inter_op_parallelism_threads(1)
tf.config.threading.set_intra_op_parallelism_threads(1)
from tf_ps import data
data.InMemoryDataset(sys.argv[1]).preload()
batches = iter(data.read(sys.argv[1], batch_size=8, pipe_command={converter!r}))
print(len(tf.function(lambda: next(batches))()[1]))
"""
    path = write(tmp_path / "log", "click:1 n:1\n" * 10_000_000)
    done = subprocess.run(
        [sys.executable, "-c", script, path], capture_output=True, text=True, timeout=240
    )
    assert (done.returncode, done.stdout) == (0, "8\n"), done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("blank", ["", "\n", "click,a\n", "click,a"])
def test_parts_without_rows_do_not_hide_those_with(tmp_path, blank):
    write(tmp_path / "part-0.csv", blank)
    write(tmp_path / "part-1.csv", "click,a\n1,x\n0,y\n")
    assert parse(tmp_path)["label"] == [[1], [0]]


def test_a_bad_line_of_a_shared_file_is_counted_by_one_worker(tmp_path):
    path = write(tmp_path / "log", "click:1 n:1\nclick:1 n:x\nclick:0 n:3\n")
    counts = [data.Progress(), data.Progress()]
    for worker, progress in enumerate(counts):
        share = {"worker": worker, "workers": 2, "progress": progress}
        assert len(numbers_of(parse(path, NUMBERED, skip_bad_lines=True, **share))) == 1
    assert sum(progress.skipped_lines for progress in counts) == 1
