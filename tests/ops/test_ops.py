import dataclasses
import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import tf_ps
from benchmarks.delayed_server import delayed_server
from tests.paddle_recordings import GOLDEN
from tests.support import EDGE_KEYS, column, everything, run_python
from tf_ps import ops
from tf_ps.ops import library
from tf_ps.ops.stock import frozen
from tf_ps.optimizers import SGD

REPOSITORY = Path(__file__).parents[2]
BAGS = [[[1, 2, 2], [0, 3]], [[], [0]], [[4, 99, 1, 0], [2]]]
WEIGHTS = [[[0.5, 2.0, 1.0], [7.0, 3.0]], [[], [1.0]], [[1.5, 2.0, -0.5, 9.0], [0.25]]]

modes = pytest.mark.parametrize("mode", [lambda f: f, tf.function], ids=["eager", "graph"])


def filled_table(dim=3, wide=True):
    table = tf_ps.Table("t", dim, wide=wide, optimizer=SGD(1.0), initializer="zeros")
    gradients = np.random.default_rng(0).normal(size=(4, wide + dim))
    table.push([1, 2, 3, 4], gradients, show=[5, 7, 1, 100], click=[1, 0, 1, 30])
    return table


def in_form(form, nested, dtype):
    ragged = tf.ragged.constant(nested, dtype)
    if form == "uniform":
        return tf.RaggedTensor.from_uniform_row_length(ragged.values, 2)
    if form == "int32 splits":
        return ragged.with_row_splits_dtype(tf.int32)
    if form == "sparse":  # out of order, which a sparse tensor may be
        sparse = ragged.to_sparse()
        return tf.SparseTensor(sparse.indices[::-1], sparse.values[::-1], sparse.dense_shape)
    return ragged if form == "ragged" else ragged.to_tensor()


def reference(table, bag, weights, combiner):
    """[CVM columns, vector] and [wide] of one bag."""
    weights = np.array([w for key, w in zip(bag, weights, strict=True) if key])
    keys = [key for key in bag if key]
    divisor = {"sum": 1, "mean": weights.sum(), "sqrtn": np.linalg.norm(weights)}[combiner]
    pooled = weights @ table.lookup(keys) / (divisor or 1)
    show, click = (sum(column(table, n).get(key, 0) for key in keys) for n in ("show", "click"))
    return [np.log1p(show), np.log1p(click) - np.log1p(show), *pooled[1:]], pooled[:1]


@modes
@pytest.mark.parametrize("form", ["dense", "ragged", "uniform", "int32 splits", "sparse"])
@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
@pytest.mark.parametrize("weighted", [False, True])
def test_pooling_matches_numpy_natively_and_in_stock_ops(mode, form, combiner, weighted):
    table = filled_table()
    ids = in_form(form, BAGS, tf.int64)
    weights = in_form(form, WEIGHTS, tf.float32) if weighted else None
    expected = [
        reference(table, bag, w if weighted else [1] * len(bag), combiner)
        for bags, ws in zip(BAGS, WEIGHTS, strict=True)
        for bag, w in zip(bags, ws, strict=True)
    ]

    def check(pull):
        run = mode(lambda ids, w: ops.fill_cvm(pull(ids), combiner, cvm=True, weights=w))
        for got, wanted in zip(run(ids, weights), zip(*expected, strict=True), strict=True):
            np.testing.assert_allclose(got, np.reshape(wanted, (3, 2, -1)), atol=1e-5)

    check(lambda ids: ops.pull(table, ids, training=False, counts=True))
    with frozen.using({table: frozen.FrozenTable(table, True)}):
        check(lambda ids: frozen.pull(table, ids))


@modes
@pytest.mark.parametrize("shape", [(), (0,), (5,), (0, 3), (3, 0), (2, 3), (2, 2, 2)])
@pytest.mark.parametrize("dim", [1, 3, 8, 9, 11, 16, 257])
def test_unpooled_ids_of_any_shape_and_width_read_their_rows(mode, shape, dim):
    table = filled_table(dim)
    ids = np.random.default_rng(1).integers(0, 6, shape)
    deep, wide = mode(lambda ids: ops.fill_cvm(ops.pull(table, ids)))(tf.constant(ids, tf.int64))
    assert np.array_equal(np.concatenate([wide, deep], -1), table.lookup(ids))


def test_unpooled_ragged_ids_stay_ragged_and_sparse_ones_become_dense():
    table = filled_table(wide=False)
    ragged, sparse = (
        ops.fill_cvm(ops.pull(table, in_form(form, BAGS, tf.int64)))
        for form in ("ragged", "sparse")
    )
    assert ragged.wide is None
    assert ragged.deep.to_list() == [[table.lookup(bag).tolist() for bag in bags] for bags in BAGS]
    assert np.array_equal(sparse.deep, ragged.deep.to_tensor())


def test_a_large_batch_that_is_shared_among_threads_matches_numpy():
    table = tf_ps.Table("t", 16, optimizer=SGD(1.0))
    ids = np.random.default_rng(0).integers(0, 50_000, (3001, 40))
    pulled = ops.pull(table, ids)
    assert sorted(pulled.keys.numpy()) == sorted(set(ids.flat) - {0})
    rows = table.lookup(ids, training=True)
    assert np.array_equal(ops.fill_cvm(pulled).deep, rows)
    np.testing.assert_allclose(ops.fill_cvm(pulled, "sum").deep, rows.sum(1), atol=1e-6)


@pytest.mark.parametrize("combiner", [None, "sum", "mean", "sqrtn"])
@pytest.mark.parametrize("cvm", [False, True])
def test_fill_gradients_match_finite_differences(combiner, cvm):
    pulled = ops.pull(filled_table(), in_form("ragged", BAGS, tf.int64), counts=True)
    weights = in_form("ragged", WEIGHTS, tf.float32)

    def fill(vectors, flat_weights):
        rows = tf.concat([pulled.rows[:, :2], vectors], 1)
        given = weights.with_flat_values(flat_weights)
        out = ops.fill_cvm(dataclasses.replace(pulled, rows=rows), combiner, cvm=cvm, weights=given)
        return tf.concat([getattr(x, "flat_values", x) for x in out], -1)

    inputs = [pulled.rows[:, 2:], weights.flat_values]
    for exact, numeric in zip(*tf.test.compute_gradient(fill, inputs, 1 / 128), strict=True):
        assert np.abs(exact).max() > 0.1
        np.testing.assert_allclose(exact, numeric, atol=2e-3)


def test_the_cvm_columns_shown_and_hidden_are_paddles():
    for case in json.loads((GOLDEN / "op_cvm.json").read_text())["cases"]:
        x = np.array(case["inputs"]["x"])
        table = tf_ps.Table("t", 3, optimizer=SGD(1.0), initializer="zeros")
        table.push([1, 2, 3, 4], -x[:, 2:], x[:, 0], x[:, 1])
        pulled = ops.pull(table, [1, 2, 3, 4], counts=True)
        y = ops.fill_cvm(pulled, cvm=case["config"]["use_cvm"]).deep
        np.testing.assert_allclose(y, case["outputs"]["y"], atol=1e-5)


@modes
@pytest.mark.parametrize("form", ["dense", "ragged", "uniform", "sparse"])
def test_a_hand_written_step_pushes_summed_gradients_shows_and_clicks(cluster, mode, form):
    table = tf_ps.Table("t", 1, optimizer=SGD(1.0), initializer="zeros")

    @mode
    def step(ids):
        pulled = ops.pull(table, ids, counts=True)
        with tf.GradientTape() as tape:
            tape.watch(pulled.rows)
            loss = -tf.reduce_sum(ops.fill_cvm(pulled, "sum").deep)
        ops.push(pulled, tape.gradient(loss, pulled.rows), show=[1, 5, 10], click=[[1], [1], [0]])

    step(in_form(form, BAGS, tf.int64))
    assert column(table, "weights") == {1: [2], 2: [3], 3: [1], 4: [1], 99: [1]}
    assert column(table, "show") == {1: 11, 2: 12, 3: 1, 4: 10, 99: 10}
    assert column(table, "click") == {1: 1, 2: 2, 3: 1, 4: 0, 99: 0}


def test_64_bit_ids_survive_in_either_integer_type():
    table = tf_ps.Table("t", 1, optimizer=SGD(1.0))
    table.assign(EDGE_KEYS, [[1], [2], [3], [4]])
    unsigned = np.array(EDGE_KEYS, np.uint64)
    for ids in (unsigned, unsigned.view(np.int64)):
        assert ops.fill_cvm(ops.pull(table, ids)).deep.numpy().tolist() == [[1], [2], [3], [4]]


def test_a_pull_sees_the_slow_push_before_it_in_one_graph():
    with delayed_server(0, 0.05) as (address, _), tf_ps.connect(address):
        table = tf_ps.Table("t", 1, optimizer=SGD(1.0), initializer="zeros")

        def add_one(ids):
            pulled = ops.pull(table, ids)
            ops.push(pulled, -tf.ones([1, 1]))
            return pulled.rows[0, 0]

        @tf.function
        def steps(ids):
            seen = [add_one(ids) for _ in range(3)]
            seen.append(tf.cond(ids[0] > 0, lambda: add_one(ids), lambda: 0.0))
            return [*seen, add_one(ids)]

        ids = tf.constant([5], tf.int64)
        assert np.ravel([steps(ids), steps(ids)]).tolist() == list(range(10))


def test_the_ops_of_different_tables_do_not_wait_for_each_other():
    a, b = filled_table(), filled_table()
    both = tf.function(lambda ids: [ops.pull(table, ids).rows for table in (a, b, a)])
    graph = both.get_concrete_function(tf.TensorSpec([None], tf.int64)).graph
    first, second, third = (op for op in graph.get_operations() if op.type == "TfPsPull")
    assert (second.control_inputs, third.control_inputs) == ([], [first])


def test_shapes_are_known_while_tracing():
    table = filled_table()

    @tf.function(input_signature=[tf.RaggedTensorSpec([None, 26, None], tf.int64)])
    def shapes(ids):
        pulled = ops.pull(table, ids, counts=True)
        return pulled.keys, pulled.rows, *ops.fill_cvm(pulled, "sum", cvm=True)

    outputs = shapes.get_concrete_function().outputs
    assert [x.shape.as_list() for x in outputs] == [[None], [None, 6], [None, 26, 5], [None, 26, 1]]


def weights_of_other_bags(pulled):
    ragged = ops.pull(pulled.table, tf.ragged.constant([[1], [2, 3]], tf.int64))
    ops.fill_cvm(ragged, "sum", weights=tf.ragged.constant([[1.0, 1.0], [1.0]]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: ops.pull(p.table, tf.ones([2])), "float32.*keras.Input"),
        (lambda p: ops.pull(p.table, tf.constant(["a"])), "FeatureKeys"),
        (lambda p: ops.fill_cvm(p, cvm=True), "counts=True"),
        (lambda p: ops.fill_cvm(p, "median"), "combiner"),
        (lambda p: ops.fill_cvm(p, weights=tf.ones([2, 2])), r"shape of the ids, \[2, 1\]"),
        (lambda p: ops.fill_cvm(dataclasses.replace(p, index=p.index + 1)), "not one of 2 rows"),
        (weights_of_other_bags, "same places"),
        (lambda p: ops.push(p, None), "tape.watch"),
        (lambda p: ops.push(p, tf.ones([2, 3])), r"\[2, 4\], but have \[2, 3\]"),
        (lambda p: ops.push(p, p.rows / 0), "NaN"),
        (lambda p: ops.push(p, p.rows, click=[1, 0, 1]), r"clicks of shape \[3\]"),
    ],
)
def test_bad_input_is_named_and_changes_no_row(call, message):
    table = filled_table()
    before = everything(table)
    with pytest.raises((TypeError, ValueError, tf.errors.InvalidArgumentError), match=message):
        call(ops.pull(table, [[1], [77]]))
    assert everything(table) == before


def test_gradients_from_before_a_clear_are_turned_away(cluster):
    table = filled_table()
    pulled = ops.pull(table, [1])
    table.clear()
    ops.push(pulled, pulled.rows)
    with pytest.raises(tf_ps.TableError, match="cleared or loaded"):
        table.flush()
    assert len(table) == 0


@pytest.mark.slow
def test_a_graph_finds_its_table_from_another_process(cluster, tmp_path):
    table = filled_table()

    def step(ids):
        pulled = ops.pull(table, ids)
        ops.push(pulled, tf.ones_like(pulled.rows))

    module = tf.Module()
    module.step = tf.function(step, input_signature=[tf.TensorSpec([None], tf.int64)])
    tf.saved_model.save(module, str(tmp_path))
    table.flush()
    code = "import sys, tensorflow as tf, tf_ps.ops; tf.saved_model.load(sys.argv[1]).step([42])"
    done = run_python(code, tmp_path, check=bool(cluster.addresses))
    if cluster.addresses:
        assert table.lookup([42]).tolist() == [[-1] * 4]
    else:
        assert "embedded table 't', which lives in another process" in done.stderr


def test_a_library_that_does_not_load_names_the_versions(tmp_path):
    (tmp_path / "ops.so").write_text("not a library")
    with pytest.raises(ImportError, match=rf"(?s){tf.__version__}.*2\.18 to 2\.22"):
        library.load(tmp_path / "ops.so")


def test_our_declarations_of_the_c_api_agree_with_tensorflows_headers():
    includes = [f"-I{tf.sysconfig.get_include()}", f"-I{REPOSITORY}"]
    command = ["c++", "-std=c++17", "-fsyntax-only", "-DTF_PS_CHECK_C_API", "cc/ops/kernel.cc"]
    done = subprocess.run([*command, *includes], cwd=REPOSITORY, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
