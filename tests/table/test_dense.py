from pathlib import Path

import numpy as np
import pytest

import tf_ps
from tf_ps import DenseTable, optimizers

SHAPES = [(37, 21), (21,), (), (0, 3)]


def arrays(seed):
    random = np.random.default_rng(seed)
    return [random.normal(size=shape).astype(np.float32) for shape in SHAPES]


def flat(values):
    return np.concatenate([np.ravel(value) for value in values]).astype(np.float64)


def sgd(w, g, state):
    return w - 0.1 * g


def adam(w, g, state):
    t = state["t"] = state.get("t", 0) + 1
    m = state["m"] = 0.9 * state.get("m", 0) + 0.1 * g
    v = state["v"] = 0.999 * state.get("v", 0) + 0.001 * g * g
    return w - 0.1 * np.sqrt(1 - 0.999**t) / (1 - 0.9**t) * m / (np.sqrt(v) + 1e-7)


def adam_d2sum(w, g, state):
    d = state["d"] = 0.9999 * state.get("d", 0) + 1
    G = state["G"] = 0.9999 * state.get("G", 0) + g * g
    m = state["m"] = 0.99 * state.get("m", 0) + 0.01 * g
    return w - 0.1 * m * np.sqrt(d * (1 + 1e-8) / (G + d * 1e-8))


@pytest.mark.parametrize(
    ("optimizer", "formula"),
    [
        (optimizers.SGD(0.1), sgd),
        (optimizers.Adam(0.1), adam),
        (optimizers.AdamD2Sum(0.1), adam_d2sum),
        (optimizers.DecayedSum(0.9), lambda w, g, _: 0.9 * w + g),
    ],
)
def test_each_optimiser_follows_its_formula(cluster, optimizer, formula):
    table = DenseTable("tower", SHAPES, optimizer=optimizer)
    table.assign(arrays(0))
    expected, state = flat(arrays(0)), {}
    for step in range(1, 8):
        table.push(arrays(step))
        expected = formula(expected, flat(arrays(step)), state)
    assert [value.shape for value in table.read()] == SHAPES
    np.testing.assert_allclose(flat(table.read()), expected, rtol=1e-5, atol=1e-5)


def test_a_decayed_sum_keeps_what_float32_would_round_off():
    table = DenseTable("size", [()], optimizer=optimizers.DecayedSum(0.9999999))
    table.assign([2.0**26])
    expected = 2.0**26
    for _ in range(2000):
        table.push([1.0])
        expected = expected * 0.9999999 + 1
    assert table.read()[0] == np.float32(expected)
    table.push([-8.0], decay=False)
    assert table.read()[0] == np.float32(expected - 8)


def test_save_load_and_copy_carry_the_optimisers_state(on_servers, tmp_path):
    on_servers(2)
    table = DenseTable("tower", SHAPES)
    table.assign(arrays(0))
    table.push(arrays(1))
    table.save(tmp_path)
    loaded = DenseTable("loaded", SHAPES, cluster=tf_ps.embedded())
    loaded.load(tmp_path)
    copy = DenseTable("copy", SHAPES)
    table.copy_to(copy)
    for each in (table, loaded, copy):
        each.push(arrays(2))
    assert np.array_equal(flat(loaded.read()), flat(table.read()))
    assert np.array_equal(flat(copy.read()), flat(table.read()))

    table.clear()
    with pytest.raises(tf_ps.TableError, match="has no values"):
        table.read()


def test_other_shapes_of_the_same_size_are_refused(on_servers, tmp_path):
    on_servers(2)
    table = DenseTable("tower", [(2, 3)])
    table.assign([np.ones((2, 3))])
    table.save(tmp_path)
    other = DenseTable("other", [(3, 2)])
    with pytest.raises(ValueError, match=r"does not hold arrays of the shapes \(\(3, 2\),\)"):
        DenseTable("tower", [(3, 2)])
    for weights_only in (False, True):
        with pytest.raises(ValueError, match="does not hold arrays"):
            other.load(tmp_path, weights_only=weights_only)
    with pytest.raises(ValueError, match="does not fit"):
        table.copy_to(other)
    with pytest.raises(ValueError, match="must have the shapes"):
        table.push([np.ones((3, 2))])


def test_a_small_table_is_on_one_server_and_a_large_one_is_spread_evenly(on_servers):
    on_servers(3)
    small, large = DenseTable("small", SHAPES), DenseTable("large", [(30 * 256, 256)])
    small.assign(arrays(0))
    large.assign([np.zeros(large.shapes[0])])
    assert sorted(small._blocks.stats()["rows_by_server"]) == [0, 0, 6]
    assert set(large._blocks.stats()["rows_by_server"]) <= {9 * 256, 10 * 256, 11 * 256}


def test_assigning_can_keep_the_optimisers_state(cluster):
    kept, untouched = DenseTable("kept", SHAPES), DenseTable("untouched", SHAPES)
    for table in (kept, untouched):
        table.assign(arrays(0))
        table.push(arrays(1))
    kept.assign([value + 1 for value in kept.read()], keep_state=True)
    for table in (kept, untouched):
        table.push(arrays(2))
    np.testing.assert_allclose(flat(kept.read()), flat(untouched.read()) + 1, atol=1e-6)


def test_a_checkpoint_of_the_first_layout_still_loads():
    table = DenseTable("tower", [(300, 256), (3,)], optimizer=optimizers.DecayedSum())
    table.load(Path(__file__).parents[1] / "formats" / "dense_v1")
    kernel, bias = table.read()
    assert (kernel == np.arange(300)[:, None]).all() and bias.tolist() == [-1, -2, -3]
