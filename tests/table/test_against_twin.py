import itertools
from dataclasses import replace

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import tf_ps
from tests.support import EDGE_KEYS, column
from tests.twin import Twin
from tf_ps.admission import Count, ScoreThreshold
from tf_ps.optimizers import SGD, Adagrad, Adam, Ftrl, ShowAdagrad

KEYS = [*range(12), *EDGE_KEYS]
OPTIMIZERS = st.sampled_from(
    [
        SGD(0.1),
        SGD(0.1, 0.9, weight_decay=0.1),
        SGD(0.1, 0.5, nesterov=True, clipnorm=1.5),
        Adagrad(0.1, bounds=(-0.15, 0.2)),
        Adam(0.05),
        Adam(0.05, beta_2=0.9, amsgrad=True, clipvalue=0.7),
        Ftrl(0.1),
        Ftrl(0.1, -0.7, 0.2, 0.3, 0.1, 0.05, beta=0.5),
        ShowAdagrad(),
        SGD(0.1, dense_decay=0.7),
        SGD(0.1, 0.9, weight_decay=0.1, dense_decay=3),
        Adam(0.05, dense_decay=1, bounds=(-0.15, 0.2)),
        ShowAdagrad(dense_decay=2),
        ShowAdagrad(per_weight=True, clipvalue=0.5),
        ShowAdagrad(per_show=False),
    ]
)
ADMISSIONS = st.sampled_from([None, Count(3), ScoreThreshold(1.5)])
ACTIONS = ["push"] * 6 + ["assign", "shrink", "shrink", "clear", "reload", "policy", "decay"]
names = (f"twin{i}" for i in itertools.count())


@settings(max_examples=70)
@given(
    dim=st.sampled_from([1, 3, 8, 9, 11, 16, 257]),
    wide_optimizer=st.none() | OPTIMIZERS,
    optimizer=OPTIMIZERS,
    admission=ADMISSIONS,
    padding_id=st.sampled_from([0, None, 2**64 - 1]),
    script=st.lists(
        st.tuples(
            st.sampled_from(ACTIONS), st.lists(st.sampled_from(KEYS), max_size=20), ADMISSIONS
        ),
        min_size=4,
        max_size=16,
    ),
)
def test_table_does_what_its_twin_does(
    cluster, tmp_path, dim, wide_optimizer, optimizer, admission, padding_id, script
):
    wide = wide_optimizer is not None
    start = {"wide": wide, "initializer": "normal", "wide_initializer": "uniform" if wide else None}
    table = tf_ps.Table(
        next(names),
        dim,
        optimizer=optimizer,
        wide_optimizer=wide_optimizer,
        admission=admission,
        padding_id=padding_id,
        retention=tf_ps.Retention(decay=0.5, min_score=0.07, max_unseen_days=2),
        **start,
    )
    untouched = tf_ps.Table("start", dim, padding_id=None, cluster=tf_ps.embedded(), **start)
    twin = Twin(table, lambda key: untouched.lookup([key], training=True)[0].astype(float))
    random = np.random.default_rng(len(script))

    for action, keys, policy in script:
        values = random.integers(-16, 17, (len(keys), wide + dim)) / 8
        if action == "push":
            shows = random.integers(0, 4, len(keys))
            clicks = random.integers(0, shows + 1)
            table.push(keys, values, shows, clicks)
            twin.push(keys, values, shows, clicks)
        elif action == "assign":
            table.assign(keys, values)
            twin.assign(keys, values)
        elif action == "shrink":
            table.shrink()
            twin.shrink()
        elif action == "clear":
            table.clear()
            twin.clear()
        elif action == "reload":
            table.save(tmp_path / table.name)
            table.load(tmp_path / table.name)
        elif action == "decay":
            if not isinstance(optimizer, Ftrl):
                table.optimizer = replace(optimizer, dense_decay=len(keys) % 3)
        else:
            table.admission = policy
        for training in (False, True):
            expected = [twin.read(key, training) for key in KEYS]
            np.testing.assert_allclose(table.lookup(KEYS, training), expected, 1e-5, 1e-5)

    assert len(table) == len(twin.rows)
    for name in ("show", "click", "unseen_days"):
        assert column(table, name) == {key: getattr(row, name) for key, row in twin.rows.items()}
    if cluster.addresses:
        cluster.drop(table.name)
