import gc
import logging
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest

import tf_ps
from tests.support import EDGE_KEYS, column, everything, run_python, train_randomly
from tf_ps.optimizers import SGD, Adagrad, Adam


def plain(name="t", dim=2, **options):
    return tf_ps.Table(name, dim, **{"optimizer": SGD(1.0), "initializer": "zeros", **options})


def test_64_bit_keys_stay_apart_from_their_neighbours(cluster):
    table = plain(dim=1)
    table.push(EDGE_KEYS, [[-1], [-2], [-3], [-4]])
    assert table.lookup(EDGE_KEYS).tolist() == [[1], [2], [3], [4]]
    assert not table.lookup([key - 1 for key in EDGE_KEYS]).any()
    assert table.lookup(np.array([-1, -(2**63)])).tolist() == [[4], [3]]
    assert table.rows().schema.field("key").type == pa.uint64()
    assert table.rows()["key"].to_pylist() == EDGE_KEYS


def test_a_lookup_changes_nothing_and_first_values_depend_on_seed_and_key_alone(on_servers):
    keys = np.arange(1, 2000)
    tables = [tf_ps.Table("t", 5, seed=3, cluster=on_servers(n)) for n in (0, 1, 3)]
    first = tables[0].lookup(keys, training=True)
    for table in tables:
        assert np.array_equal(table.lookup(keys[::-1], training=True)[::-1], first)
        assert not table.lookup(keys).any()
        assert len(table) == 0
    other_seed = tf_ps.Table("t", 5, seed=4, cluster=tf_ps.embedded()).lookup(keys, training=True)
    assert abs(np.corrcoef(first.ravel(), other_seed.ravel())[0, 1]) < 0.03


def test_first_values_never_change_between_releases():
    values = [
        tf_ps.Table("t", 3, initializer=name, seed=5).lookup([7], training=True)[0].tolist()
        for name in ("uniform", "normal")
    ]
    assert values == [
        [-0.01045873761177063, 0.03852522745728493, 0.044425759464502335],
        [0.03767824545502663, -0.03311186283826828, -0.11978212743997574],
    ]


@pytest.mark.parametrize(("name", "deviation"), [("uniform", 0.05 / 3**0.5), ("normal", 0.05)])
def test_initialisers_have_keras_distributions(name, deviation):
    values = tf_ps.Table("t", 9, initializer=name).lookup(np.arange(1, 40_000), training=True)
    np.testing.assert_allclose(values.mean(0), 0, atol=1e-3)
    np.testing.assert_allclose(values.std(0), deviation, rtol=0.02)
    np.testing.assert_allclose(np.corrcoef(values.T), np.eye(9), atol=0.03)


@pytest.mark.parametrize("stride", [1, 3, 1024, 2**40])
def test_patterned_ids_spread_evenly(on_servers, stride):
    table = plain(dim=1, cluster=on_servers(3))
    table.push(np.arange(1, 30_001) * stride, np.ones((30_000, 1)))
    np.testing.assert_allclose(table.stats()["rows_by_server"], 10_000, rtol=0.04)


def test_any_number_of_servers_gives_the_same_bits(on_servers):
    results = set()
    for servers in (0, 1, 2, 3):
        table = tf_ps.Table(
            "t",
            16,
            wide=True,
            optimizer="adam",
            precision="bfloat16",
            admission=tf_ps.admission.Probability(0.5),
            cluster=on_servers(servers),
        )
        train_randomly(table, keys=20_000)
        results.add(everything(table))
    assert len(results) == 1


@pytest.mark.slow
def test_portable_and_vector_instructions_and_any_thread_count_give_the_same_bits(monkeypatch):
    code = """
        import hashlib, itertools, tf_ps
        from tests.support import everything, train_randomly
        digest = hashlib.sha256()
        optimizers = ("sgd", "adagrad", "adam", "ftrl", "showadagrad")
        precisions = ("float32", "float16")
        for optimizer, dim, precision in itertools.product(optimizers, (16, 21), precisions):
            table = tf_ps.Table("t", dim, wide=True, optimizer=optimizer, precision=precision)
            train_randomly(table, steps=3, keys=20_000)
            digest.update(everything(table))
        print(tf_ps._native.uses_avx2(), digest.hexdigest())
    """
    usual = run_python(code).stdout.split()
    monkeypatch.setenv("TF_PS_SIMD", "portable")
    monkeypatch.setenv("TF_PS_THREADS", "5")
    assert run_python(code).stdout.split() == ["False", usual[1]]


def test_counts_keep_growing_past_2_to_the_24():
    table = plain()
    table.push([1], [[0, 0]], show=2**24, click=2**24)
    table.push([1], [[0, 0]], click=1)
    assert column(table, "show") == column(table, "click") == {1: 2**24 + 1}


@pytest.mark.slow
def test_requests_beyond_the_message_limit_are_split(on_servers):
    table = plain(dim=2048, cluster=on_servers(1))
    keys = np.arange(1, 10_001)
    values = np.broadcast_to(keys[:, None], (len(keys), 2048)).astype(np.float32)
    assert values.nbytes > 65 << 20
    table.push(keys, -values)
    assert np.array_equal(table.lookup(keys), values)
    table.assign(keys, 2 * values)
    assert np.array_equal(np.stack(table.rows(keys)["weights"].to_numpy()), 2 * values)


def test_concurrent_pushes_lose_nothing_while_rows_are_swept(cluster):
    table = plain(dim=4, retention=tf_ps.Retention(min_score=0))
    keys = np.arange(1, 6001)

    def work(worker):
        for _ in range(15):
            table.shrink() if worker == 0 else table.push(keys, -np.ones((len(keys), 4)))
            rows = table.lookup(keys)
            assert (rows == rows[:, :1]).all()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert (table.lookup(keys) == 45).all()
    assert table.stats()["show"] == 45 * len(keys)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda t: t.lookup([1.0]), TypeError, "integers.*float"),
        (lambda t: t.lookup(["a"]), TypeError, "FeatureKeys"),
        (lambda t: t.lookup([2**64]), ValueError, "64 bits"),
        (lambda t: t.push(np.array([2.0]), [[1, 1]]), TypeError, "round large ids"),
        (lambda t: t.push([1, 2], [[1, 1, 1]] * 2), ValueError, r"shape \(2, 2\).*\(2, 3\)"),
        (lambda t: t.push([1, 2], [[1, 1], [1, np.nan]]), ValueError, "'t' is NaN"),
        (lambda t: t.push([1, 2], [[1, 1], [1, 1e39]]), ValueError, "infinite"),
        (lambda t: t.push([1, 2], [[1, 1]] * 2, show=[1, -1]), ValueError, "not negative"),
        (lambda t: t.push([1, 2], [[1, 1]] * 2, click=[1, 0, 1]), ValueError, "`click`.*shape"),
        (lambda t: t.assign([1, 2], [[1, 1], [np.inf, 1]]), ValueError, "key 2"),
        (lambda t: setattr(t, "learning_rate", -1), ValueError, "learning_rate"),
        (lambda t: setattr(t, "optimizer", "adam"), ValueError, "optimizer is SGD, not Adam"),
    ],
)
def test_bad_input_is_named_and_changes_no_row(cluster, call, error, message):
    table = plain()
    table.push([1], [[1, 2]])
    before = everything(table)
    with pytest.raises(error, match=message):
        call(table)
    assert everything(table) == before


def test_empty_batches_and_padding_make_no_row(cluster):
    table = plain(initializer="ones")
    table.push([], [])
    table.push([0, 0], [[1, 1], [1, 1]])
    table.assign([0], [[5, 5]])
    assert table.lookup([]).shape == (0, 2)
    assert table.lookup([[0], [3]], training=True).tolist() == [[[0, 0]], [[1, 1]]]
    assert len(table) == len(table.rows()) == len(table.rows([])) == 0


def test_an_embedded_name_can_be_used_again_and_rows_go_with_their_handle():
    old = plain("again")
    old.push([1], [[1, 1]])
    new = tf_ps.Table("again", 7)
    assert (len(old), len(new)) == (1, 0)
    del old, new
    gc.collect()
    assert "again" not in tf_ps.embedded().tables()


def test_on_servers_the_name_is_the_identity(on_servers, caplog):
    on_servers(2)
    first = plain(admission=tf_ps.admission.Count(1))
    first.push([1, 2, 3], np.ones((3, 2)))
    first.flush()
    on_servers(2)
    with caplog.at_level(logging.INFO, "tf_ps"):
        second = plain()
    assert "3 rows" in caplog.text
    assert second.lookup([2]).tolist() == [[-1, -1]]
    assert second.admission == tf_ps.Table.attach("t").admission == tf_ps.admission.Count(1)
    with pytest.raises(ValueError, match="dim is 2, not 3; optimizer is SGD, not Adagrad"):
        plain(dim=3, optimizer=Adagrad())
    with pytest.raises(tf_ps.TableError, match=r"no table 'nope'.*Its tables: t"):
        tf_ps.Table.attach("nope")


def test_a_failed_queued_push_is_raised_once_at_the_next_call(on_servers):
    worker = plain(cluster=on_servers(1))
    tf_ps.Table.attach("t", cluster=on_servers(1)).clear()
    worker.push([1], [[1, 1]])
    with pytest.raises(tf_ps.TableError, match=r"queued update.*cleared or loaded"):
        worker.flush()
    assert len(worker) == 0
    worker.push([1], [[1, 1]])
    assert worker.lookup([1]).tolist() == [[-1, -1]]


def test_a_dropped_table_is_an_error_and_not_zeros(on_servers):
    table = plain(cluster=on_servers(2))
    on_servers(2).drop("t")
    plain()
    with pytest.raises(tf_ps.TableError, match="dropped"):
        table.lookup([1, 2, 3])


def test_the_learning_rate_can_be_set_between_steps(cluster):
    table = plain(dim=1, wide=True)
    table.push([1], [[1, 1]])
    table.learning_rate = 0.25
    table.push([1], [[1, 1]])
    table.learning_rate = lambda step: 10.0 * step
    table.push([1], [[1, 1]])
    assert table.lookup([1]).tolist() == [[-21.25, -21.25]]
    assert table.learning_rate == 30


def test_the_default_optimiser_moves_a_key_that_is_seen_once():
    table = tf_ps.Table("t", 4, initializer="zeros")
    table.push([1], [[0.5] * 4])
    assert (table.lookup([1]) < -0.01).all()


def test_copy_to_overwrites_the_chosen_rows_with_their_state(on_servers):
    source = tf_ps.Table("a", 3, wide=True, optimizer=Adam(), cluster=on_servers(2))
    train_randomly(source)
    whole = tf_ps.Table("b", 3, wide=True, optimizer=Adam(), cluster=on_servers(3))
    some = plain("c", 3, wide=True, cluster=on_servers(0))
    some.assign([5, 1000], np.ones((2, 4)))
    source.copy_to(whole)
    source.copy_to(some, keys=[5, 6, 6, 9999])
    assert some.rows([5, 6]).equals(source.rows([5, 6]))
    assert some.rows()["key"].to_pylist() == [5, 6, 1000]
    for table in (source, whole):
        train_randomly(table, seed=1)
    assert whole.rows().equals(source.rows())
    with pytest.raises(ValueError, match="dim is 3, not 2"):
        source.copy_to(plain("d", wide=True))


def test_a_cluster_clears_all_of_its_tables(cluster):
    tables = [plain("a"), plain("b")]
    for table in tables:
        train_randomly(table)
    cluster.clear()
    tables[0].push([1], [[1, 1]])
    assert [len(table) for table in tables] == [1, 0]


def test_a_read_only_handle_changes_nothing(on_servers):
    on_servers(1)
    writer, reader = plain(), plain(read_only=True, retention=tf_ps.Retention(min_score=9))
    writer.push([1], [[1, 1]])
    one_row = [1], [[1, 1]]
    for method, arguments in (
        ("push", one_row),
        ("assign", one_row),
        ("shrink", ()),
        ("clear", ()),
    ):
        with pytest.raises(tf_ps.TableError, match="read-only"):
            getattr(reader, method)(*arguments)
    assert writer.shrink() == 0
    assert reader.lookup([1]).tolist() == [[-1, -1]]


def test_top_gives_the_most_shown_rows(cluster):
    table = plain()
    shows = np.random.default_rng(0).permutation(5000)
    table.push(np.arange(1, 5001), np.zeros((5000, 2)), show=shows)
    assert table.top(7)["key"].to_pylist() == list(np.argsort(-shows)[:7] + 1)


@pytest.mark.parametrize(("precision", "saved"), [("float16", 32), ("bfloat16", 32)])
def test_16_bit_vectors_take_half_the_room_and_keep_small_steps(precision, saved):
    keys = np.arange(1, 501)
    full, half = (plain(dim=16, initializer="ones", precision=p) for p in ("float32", precision))
    for table in (full, half):
        for _ in range(200):
            table.push(keys, np.full((500, 16), -1e-4))  # under half of the spacing at 1.0
    assert full.stats()["row_bytes"] - half.stats()["row_bytes"] == saved * len(keys)
    assert half.lookup(keys).mean() == pytest.approx(1.02, abs=5e-4)


def test_changing_one_policy_keeps_what_another_client_set(on_servers, tmp_path):
    first, second = plain(cluster=on_servers(2)), plain(cluster=on_servers(2))
    first.retention = tf_ps.Retention(max_bytes=10**6)
    second.admission = tf_ps.admission.Count(2)
    first.save(tmp_path)
    saved = tf_ps.Table.open(tmp_path, cluster=tf_ps.embedded())
    assert (saved.retention.max_bytes, saved.admission.shows) == (10**6, 2)


def test_a_client_that_only_pushes_goes_on_after_anothers_clear(on_servers):
    worker, chief = plain(cluster=on_servers(2)), plain(cluster=on_servers(2))
    chief.clear()
    worker.push([1], [[1, 1]])
    with pytest.raises(tf_ps.TableError, match="cleared"):
        worker.flush()
    worker.push([1], [[1, 1]])
    worker.flush()
    assert chief.stats()["steps"] == len(chief) == 1


@pytest.mark.parametrize("slot", [2**31, -(2**31) - 1, 1.5, np.nan])
def test_a_slot_that_a_row_cannot_record_is_refused(slot):
    table = tf_ps.Table("t", 1)
    with pytest.raises(ValueError, match="`slot` must be whole numbers that fit an int32"):
        table.push([1, 2], [[1], [1]], slot=[3, slot])
    assert len(table) == 0


@pytest.mark.parametrize(("padding_id", "warnings"), [(0, 3), (None, 0)])
def test_a_row_that_becomes_the_padding_is_warned_of(tmp_path, caplog, padding_id, warnings):
    source, target = (
        tf_ps.Table("s", 1, padding_id=None),
        tf_ps.Table("t", 1, padding_id=padding_id),
    )
    source.assign([0], [[1]])
    source.save(tmp_path / "checkpoint")
    source.save_base(tmp_path / "base")
    source.copy_to(target)
    target.load(tmp_path / "checkpoint", weights_only=True)
    target.apply(tmp_path / "base")
    assert caplog.text.count("Key 0 is the padding of table 't'") == warnings
