"""What docs/replicas.md promises an operator."""

import json
import os
import shutil
import signal
import urllib.request
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import tf_ps
from tests.jobs import wait_until
from tests.replication.clusters import Cluster, EtcdProcess, needs_etcd
from tests.servers import KEYS, ONES, Server, certify, counting_table, newest
from tests.support import everything, run_cli, train_randomly
from tf_ps.client.cluster import connection_of
from tf_ps.client.maintenance import locked
from tf_ps.jobs.membership import look_in
from tf_ps.placement import admin
from tf_ps.placement.etcd import Etcd, EtcdAddress
from tf_ps.protos import replication_pb2 as rb
from tf_ps.rpc.credentials import Credentials
from tf_ps.rpc.servers import Servers
from tf_ps.storage.records import servers_of

pytestmark = [pytest.mark.slow, needs_etcd]

SAMPLE = Path(__file__).parents[1] / "formats" / "replicas_v1"


def show(*arguments, **options):
    return json.loads(run_cli("cluster", *arguments, "--json", **options).stdout)


def metrics(server):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(wait_until(lambda: server.events("metrics"))[-1]["url"]) as answer:
        families = text_string_to_metric_families(answer.read().decode())
    found = {}
    for sample in (sample for family in families for sample in family.samples):
        found.setdefault(sample.name.removeprefix("tf_ps_"), []).append(sample.value)
    return found


def add_one(table):
    table.push(KEYS, -ONES)
    (value,) = np.unique(table.lookup(KEYS))
    return value


def test_an_operator_creates_grows_and_drains_and_a_lost_server_is_replaced(tmp_path):
    with Cluster(tmp_path, 3, flags=["--metrics=127.0.0.1:0"]) as cluster:
        cluster.signal("s2", signal.SIGTERM)
        assert cluster.servers["s2"].process.wait(60) == 0
        cluster.servers.pop("s2").kill()
        refused = run_cli("cluster", "create", cluster.address, "--replicas=3", check=False)
        assert "need 3 running servers, and the cluster would have s0, s1" in refused.stderr
        shown = show("create", cluster.address, "--partitions=6", "--replace-after=2")
        assert (shown["state"], [s["copies"] for s in shown["servers"]]) == ("settled", [6, 6])
        with cluster.connect():
            table = counting_table()
            add_one(table)
            cluster.add("s2")
            shown = show("grow", cluster.address)
            assert [(s["copies"], s["primaries"]) for s in shown["servers"]] == [(4, 2)] * 3
            figures = [metrics(server) for server in cluster.servers.values()]
            moved = sum(each["copied_rows_total"][0] for each in figures)
            gained = [
                index for index, group in cluster.read().groups.items() if "s2" in group.in_sync
            ]
            assert moved == np.isin(servers_of(KEYS.astype(np.uint64), 6), gained).sum()
            assert sum(each["rows"][0] for each in figures) == len(KEYS)
            assert [(each["copies"], each["lag_changes"]) for each in figures] == [
                ([2, 2], [0, 0])
            ] * 3

            shown = show("drain", cluster.address, "s0")
            assert (shown["servers"][0]["state"], add_one(table)) == ("drained", 2)
            wait_until(lambda: not list((tmp_path / "s0").glob("partition-*")))
            assert (
                "would have s2"
                in run_cli("cluster", "drain", cluster.address, "s1", check=False).stderr
            )
            show("grow", cluster.address, "s0")

            cluster.servers["s1"].kill()
            assert add_one(table) == 3
            wait_until(lambda: not cluster.read().servers["s1"].is_alive)
            shown = show("show", cluster.address, "--wait")
            assert [(s["state"], s["copies"]) for s in shown["servers"]] == [
                ("member", 6),
                ("away", 0),
                ("member", 6),
            ]
            assert sum(metrics(cluster.servers[n])["failovers_total"][0] for n in ("s0", "s2")) >= 2
            cluster.servers["s0"].kill()
            assert add_one(table) == 4


def test_without_etcd_training_goes_on_and_without_any_copy_it_is_told_so(tmp_path):
    with Cluster(tmp_path, 2) as cluster, cluster.create(2).connect():
        table = counting_table()
        cluster.etcd.kill()
        wait_until(lambda: len(cluster.events("etcd_away")) == 2)
        assert add_one(table) == 1
        with tf_ps.connect(cluster.servers["s1"].address):
            assert add_one(counting_table()) == 2
        cluster.etcd.start()
        cluster.settle()

        with cluster.connect(timeout=1):
            impatient = counting_table()
            cluster.etcd.kill()  # so that both stay in sync
            for server in cluster.servers.values():
                server.kill()
            with pytest.raises(tf_ps.ServerUnavailableError, match=r"No copy of .* is on s\d, s\d"):
                impatient.lookup(KEYS)
        cluster.etcd.start()
        for name, server in cluster.servers.items():
            (tmp_path / name).rename(tmp_path / f"{name}-unmounted")
            server.start()
        with pytest.raises(tf_ps.TableError, match=r"Every copy of partition \d of 4 is gone"):
            table.lookup(KEYS)
        wait_until(lambda: all(group.is_lost for group in cluster.read().groups.values()))
        assert "4 lost" in show("show", cluster.address)["state"]

        cluster.servers["s0"].kill()
        cluster.wipe("s0")
        (tmp_path / "s0-unmounted").rename(tmp_path / "s0")
        cluster.servers["s0"].start()
        cluster.settle()
        with cluster.connect():
            assert add_one(counting_table()) == 3


def test_a_copy_that_may_have_lost_its_tail_or_is_damaged_is_not_believed(tmp_path):
    with Cluster(tmp_path, 2) as cluster, cluster.create(2, partitions=2).connect():
        table, folder = counting_table(), tmp_path / "s0"
        add_one(table)
        journal = newest(folder / "partition-0", "journal")
        size = journal.stat().st_size
        add_one(table)
        cluster.etcd.kill()
        for server in cluster.servers.values():
            server.kill()
        with journal.open("r+b") as file:
            file.truncate(size)
        label = folder / "partition-0" / "copy.json"
        label.write_text(json.dumps(json.loads(label.read_text()) | {"unflushed_in_boot": "old"}))
        with newest(folder / "partition-1", "journal").open("r+b") as file:
            file.seek(60)
            file.write(b"\xff")

        cluster.etcd.start()
        cluster.servers["s0"].start()
        assert [event["partition"] for event in wait_until(lambda: cluster.events("damaged"))] == [
            1
        ]
        with (
            pytest.raises(tf_ps.ServerUnavailableError, match="No copy of partition 0 can serve"),
            cluster.connect(timeout=6.5),
        ):
            pass
        cluster.servers["s1"].start()
        assert add_one(table) == 3
        assert cluster.stop_and_compare_copies() == 4


def test_a_save_outlasts_a_primary_that_hangs_while_writing_and_then_wakes(tmp_path):
    root = tmp_path / "root"
    root.mkdir()
    with Cluster(tmp_path, 2, on_disk=False, flags=[f"--root={root}"]) as cluster:
        with cluster.create(2, partitions=1).connect(), ThreadPoolExecutor(1) as pool:
            table, name = tf_ps.Table("t", 32), cluster.read().groups[0].primary
            train_randomly(table, steps=1, keys=800_000)
            saving = pool.submit(table.save, root / "saved")
            wait_until(lambda: list(root.glob("saved/.part-*")), pause=0.001)
            cluster.signal(name, signal.SIGSTOP)
            saving.result()
            cluster.signal(name, signal.SIGCONT)
            cluster.settle()
            expected = everything(table)
        assert cluster.events("failover")
    copy = tf_ps.Table("t", 32)
    copy.load(root / "saved")
    assert everything(copy) == expected
    assert [path.name[-13:] for path in root.glob("saved/*part-*")] == ["00001.parquet"]


def test_a_tables_lock_stays_with_its_holder_through_a_move(tmp_path):
    with Cluster(tmp_path, 2, on_disk=False) as cluster, cluster.create(1, partitions=1).connect():
        table = counting_table()
        add_one(table)
        with cluster.connect(), ThreadPoolExecutor(1) as pool:
            with locked("save", table._placed):
                clearing = pool.submit(counting_table().clear)
                admin.drain(cluster.store, [cluster.read().groups[0].primary])
                cluster.settle()
                assert not wait([clearing], 0.5).done
                table.save(tmp_path / "saved")
            clearing.result()
        assert (len(table), len(tf_ps.Table.open(tmp_path / "saved"))) == (0, len(KEYS))


def test_a_full_server_holds_up_no_other_copy_and_a_hanging_disk_ends_a_primary(tmp_path):
    with Cluster(tmp_path, 1) as cluster, cluster.create(1, partitions=1).connect():
        table = counting_table()
        table.push(np.arange(1, 50_000), -np.ones((49_999, 1)))
        cluster.add("s1", flags=["--max-memory=1M"])
        cluster.add("s2")
        admin.grow(cluster.store, [], replicas=3)
        wait_until(lambda: set(cluster.read().groups[0].in_sync) == {"s0", "s2"})
        assert "no room" in wait_until(lambda: cluster.events("backup_failed"))[0]["message"]
        (cluster.triggers / "disk hangs").touch()
        assert cluster.servers["s0"].process.wait(60) == os.EX_IOERR
        assert add_one(table) == 2


def test_a_server_refuses_what_would_mix_up_or_destroy_rows(tmp_path):
    def refusal(*flags):
        done = run_cli("server", "--listen=127.0.0.1:0", *flags, check=False)
        assert done.returncode
        return done.stderr

    assert "Use etcds://" in refusal("--etcd=etcd://etcd.invalid:2379")
    with Cluster(tmp_path, 1) as cluster:
        with cluster.create(1).connect():
            add_one(counting_table())
        assert "exists already" in run_cli("cluster", "create", cluster.address, check=False).stderr
        cluster.servers["s0"].kill()
        own, etcd = f"--data-dir={tmp_path / 's0'}", f"--etcd={cluster.address}"
        assert "Start its server with --etcd" in refusal(own)
        assert "not 'testing' in this etcd" in refusal(own, f"{etcd}ing")
        assert "belongs to the server 's0'" in refusal(own, etcd, "--name=other")
        foreign = shutil.copytree(SAMPLE.with_name("journal_v1") / "data", tmp_path / "foreign")
        assert "is not waiting for" in refusal(f"--data-dir={foreign}", etcd)
        with Server(etcd, "--name=s0") as twin:
            assert "'s0' is running already" in refusal(own, etcd, "--name=s0")
            twin.process.send_signal(signal.SIGSTOP)
            cluster.servers["s0"].start()
            twin.process.send_signal(signal.SIGCONT)
            assert twin.process.wait(60) == 1
        assert "under the name 's0'" in twin.lines[-1]
        news = rb.Announcement(cluster_id=1, server="s0", group=rb.Group(term=99, revision=99))
        with (
            closing(Servers(Credentials())) as servers,
            pytest.raises(tf_ps.TableError, match="meant"),
        ):
            servers.call(cluster.servers["s0"].address, "Announce", news, rb.Copy, 60)
        cluster.settle()
        with cluster.connect():
            assert add_one(counting_table()) == 2


def test_all_traffic_has_tls_and_credentials(tmp_path, monkeypatch):
    own, of_etcd, visitor = (certify(tmp_path, name) for name in ("server", "etcd", "visitor"))
    flags = [f"--cert-file={of_etcd}", f"--key-file={tmp_path / 'etcd.key'}", "--client-cert-auth"]
    (trusted := tmp_path / "trusted.pem").write_text(of_etcd.read_text() + visitor.read_text())
    variables = {"CA": of_etcd, "CERT": visitor, "KEY": tmp_path / "visitor.key"}
    with ExitStack() as stack:
        etcd = EtcdProcess(tmp_path, flags=[*flags, f"--trusted-ca-file={trusted}"], scheme="https")
        stack.callback(etcd.kill)
        address = f"etcds://127.0.0.1:1,{etcd.endpoint}/secure"
        for name, value in variables.items():
            monkeypatch.setenv(f"TF_PS_ETCD_{name}", str(value))
        tokens = {"TF_PS_TOKEN": "write", "TF_PS_READ_TOKEN": "read"}
        flags = f"--etcd={address}", f"--tls-cert={own}", f"--tls-key={tmp_path / 'server.key'}"
        servers = [stack.enter_context(Server(*flags, environment=tokens)) for _ in range(2)]
        show("create", address, "--partitions=2")
        with tf_ps.connect(address, token="write", tls_ca=own):
            table = counting_table()
            assert add_one(table) == 1
        with tf_ps.connect(
            [server.address for server in servers], token="read", tls_ca=own
        ) as read:
            assert (tf_ps.Table.attach("t").lookup(KEYS) == 1).all()
            with pytest.raises(tf_ps.TableError, match="read-only"):
                read.purge()
        servers[0].kill()
        with tf_ps.connect(address, token="write", tls_ca=own):
            assert add_one(counting_table()) == 2
        with pytest.raises(tf_ps.TableError, match="valid token"):
            tf_ps.connect(address, token="guess", tls_ca=own)
        with pytest.raises(tf_ps.ServerUnavailableError, match="etcd does not answer"):
            Etcd(EtcdAddress.parse(address), {"TF_PS_ETCD_CA": str(of_etcd)}).post("/kv/range", {})


def test_a_cluster_of_version_1_opens(tmp_path):
    shutil.copytree(SAMPLE / "servers", tmp_path, dirs_exist_ok=True)
    expected = json.loads((SAMPLE / "expected.json").read_text())
    with Cluster(tmp_path, 0) as cluster:
        cluster.read()
        for key, value in json.loads((SAMPLE / "etcd.json").read_text()).items():
            packed = {"key": key.encode(), "value": json.dumps(value).encode()}
            cluster.store._etcd.post(
                "/kv/put", {k: b64encode(v).decode() for k, v in packed.items()}
            )
        cluster.add("s0", "s1")
        with cluster.connect() as connected:
            assert tf_ps.Table.attach("t").rows().to_pydict() == expected["rows"]
            said = look_in(connection_of(connected), "job", ["said/it"])
            assert dict(said.values) == {"said/it": b"so"}
        assert cluster.stop_and_compare_copies() == 4
