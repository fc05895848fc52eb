import shutil

import numpy as np
import pytest

import tf_ps
from tests.object_store import object_store  # noqa: F401
from tests.support import everything, train_randomly
from tf_ps.client.processes import ServerProcesses
from tf_ps.storage.folder import Folder

pytestmark = pytest.mark.slow


@pytest.fixture
def store(request):
    return request.getfixturevalue("object_store")


def test_checkpoints_and_deltas_go_through_the_client_to_s3(store, cluster):
    table = tf_ps.Table("t", 4, optimizer="adam", storage_options=store.options)
    top = f"{store.url}/{len(cluster.addresses)}"
    for seed in range(2):
        train_randomly(table, seed=seed)
        table.save(f"{top}/checkpoint")
    assert len(Folder(f"{top}/checkpoint", store.options).names()) == 1 + max(
        1, len(cluster.addresses)
    )
    here = {"storage_options": store.options, "cluster": tf_ps.embedded()}
    assert everything(tf_ps.Table.open(f"{top}/checkpoint", **here)) == everything(table)

    table.save_base(f"{top}/base")
    train_randomly(table, keys=500)
    table.save_delta(f"{top}/delta")
    serving = tf_ps.Table.open(f"{top}/base", **here)
    serving.apply(f"{top}/delta")
    assert serving.rows()["weights"] == table.rows()["weights"]


def test_servers_reach_s3_themselves_under_their_root(store, monkeypatch):
    options = [f"--storage-option={name}={value}" for name, value in store.options.items()]
    servers = ServerProcesses(2, [f"--root={store.url}/own", *options])
    for name in ("write", "read", "verify"):
        monkeypatch.delattr(f"tf_ps.storage.parts.{name}")
    try:
        with tf_ps.connect(servers.addresses):
            table = tf_ps.Table("t", 4, storage_options=store.options)
            train_randomly(table)
            before = everything(table)
            table.save(f"{store.url}/own/checkpoint")
            table.clear()
            table.load(f"{store.url}/own/checkpoint")
            assert everything(table) == before
    finally:
        servers.stop()


def test_keras_snapshots_and_exports_go_to_s3(store, tmp_path):
    snapshots = tf_ps.Snapshots(inline_bytes=0, directory=f"{store.url}/snapshots", keep=1)
    table = tf_ps.Table("t", 4, wide=True, snapshots=snapshots, storage_options=store.options)
    model = tf_ps.models.WideDeep(table, tower=[])
    model(np.ones((1, 2), "int64"))
    for seed in range(2):
        train_randomly(table, seed=seed)
        model.save_weights(tmp_path / "latest.weights.h5")
        shutil.copy(tmp_path / "latest.weights.h5", tmp_path / f"{seed}.weights.h5")
    before = everything(table)
    table.clear()
    model.load_weights(tmp_path / "1.weights.h5")
    assert everything(table) == before
    with pytest.raises(ValueError, match="is gone"):
        model.load_weights(tmp_path / "0.weights.h5")
    tf_ps.export(model, f"{store.url}/exported", storage_options=store.options)
    assert "saved_model.pb" in Folder(f"{store.url}/exported", store.options).names()
