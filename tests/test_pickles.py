"""Pickles of the first release load, although their classes have moved."""

import datetime
import functools
import pickle
from pathlib import Path

import numpy as np

import tf_ps

STORED = Path(__file__).parent / "formats" / "pickles_v1"


def settings():
    return [
        tf_ps.optimizers.Adam(0.1),
        tf_ps.optimizers.ShowAdagrad(),
        tf_ps.admission.Count(2),
        tf_ps.Retention(),
        tf_ps.Score(),
        tf_ps.Snapshots(keep=2),
        tf_ps.Pipeline(1),
        tf_ps.online.Pass(datetime.date(2024, 5, 1), 3),
        tf_ps.online.Publishing(),
    ]


def load(name):
    return pickle.loads((STORED / f"{name}.pickle").read_bytes())


def test_each_public_class_is_found():
    classes = load("classes")
    assert len(classes) > 50
    for path, found in classes.items():
        assert found is functools.reduce(getattr, path.split(".")[1:], tf_ps)


def test_settings_keep_their_values():
    assert load("settings") == settings()


def test_word_vectors_keep_their_values():
    vectors = load("vectors")
    assert list(vectors.words) == ["a", "b"]
    np.testing.assert_array_equal(vectors.vectors, [[1, 2], [3, 4]])
