"""Tokens, TLS and the metrics behind them, on real servers."""

import os
import pickle
import ssl
import subprocess
import sys
import urllib.error
import urllib.request
import zipfile
from pathlib import Path

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

import tf_ps
from tests import jobs
from tests.server.raw import push_request, start
from tests.servers import KEYS, ONES, Server, certify, counting_table
from tests.support import everything, run_cli
from tf_ps.protos import tf_ps_pb2 as pb
from tf_ps.rpc.credentials import Tokens, find_tokens
from tf_ps.rpc.protocol import COORDINATOR, SERVICE
from tf_ps.server.roots import Roots

WRITE, NEXT, READ = "write-5f1c09a7e3", "next-77b2d0c4a1", "read-c3a98e1b64"
Code = grpc.StatusCode


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    certify(folder, "server")
    (folder / "tokens").write_text(f"\ufeff{WRITE}\r\n\r\n{NEXT}\r\n")  # as Notepad saves it
    return folder


def guard_flags(home):
    tls = f"--tls-cert={home}/server.pem", f"--tls-key={home}/server.key"
    return *tls, f"--token-file={home}/tokens"


@pytest.fixture(scope="module")
def server(home):
    flags = *guard_flags(home), f"--root={home}", f"--data-dir={home}/data", "--metrics=127.0.0.1:0"
    with Server(*flags, environment={"TF_PS_READ_TOKEN": READ}) as server:
        yield server
        logged = "".join(server.lines)
        assert "Traceback" not in logged
        assert not any(token in logged for token in (WRITE, NEXT, READ, "guess"))


@pytest.fixture
def connect(server, home):
    return lambda token: tf_ps.connect(server.address, token=token, tls_ca=home / "server.pem")


@pytest.fixture
def table(connect):
    with connect(WRITE) as cluster:
        table = counting_table()
        table.push(KEYS, -ONES)
        table.flush()
        yield table
        cluster.drop("t")


@pytest.fixture
def channel(server, home):
    trust = grpc.ssl_channel_credentials((home / "server.pem").read_bytes())
    with grpc.secure_channel(server.address, trust) as channel:
        yield channel


def every_call(table, home):
    """A request of each kind that the right token would get carried out."""
    ref, identity = table._placed.ref(0), table._placed.connection.identity(0)
    scan = pb.ReadRowsRequest(table=ref, end=2**38)
    special = {
        "Pull": pb.PullRequest(table_id=ref.id, keys=KEYS.tobytes()),
        "Push": push_request(table, 1),
        "Claim": identity,
        "OpenTable": pb.OpenTableRequest(
            identity=identity, name="new", id=5, create=True, settings='{"dim": 1}'
        ),
        "ListTables": pb.ListTablesRequest(identity=identity),
        "DropTable": ref,
        "Unlock": ref,
        "Reset": pb.ResetRequest(table=ref, epoch=1),
        "EraseRows": pb.EraseRowsRequest(table=ref, keys=KEYS.tobytes()),
        "ReadRows": scan,
        "SavePart": pb.SavePartRequest(scan=scan, path=f"{home}/stolen"),
    }
    for method in SERVICE.methods:
        fields = {"table": ref} if "table" in method.input_type.fields_by_name else {}
        plain = getattr(pb, method.input_type.name)(**fields)
        yield "TableService", method.name, special.get(method.name, plain)
    for method in COORDINATOR.methods:
        yield "Meeting", method.name, b""


@pytest.mark.parametrize(
    "authorization",
    [None, "Bearer guess", "Bearer ", WRITE, f"Bearer {WRITE[:-1]}", f"Basic {WRITE}"],
)
def test_without_a_valid_token_every_call_is_refused(table, channel, home, authorization):
    before, metadata = everything(table), authorization and {"authorization": authorization}
    for service, method, request in every_call(table, home):
        error = start(channel, method, request, metadata, service=service).exception()
        assert error.code() == Code.UNAUTHENTICATED, method
    assert (everything(table), table.cluster.tables()) == (before, ["t"])
    assert not (home / "stolen").exists()
    answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert answer.status == answer.SERVING


def test_a_read_only_token_makes_the_reading_calls_and_no_other(table, channel, home):
    before, metadata = everything(table), {"authorization": f"Bearer {READ}"}
    codes = {
        method: start(channel, method, request, metadata, service=service).code()
        for service, method, request in every_call(table, home)
    }
    reads = {"Pull", "Identify", "ListTables", "DescribeTable", "ReadRows", "ReadDeletions"}
    reads.add("OpenLine")
    assert codes == {m: Code.OK if m in reads else Code.PERMISSION_DENIED for m in codes}
    marking = pb.ReadRowsRequest(table=table._placed.ref(0), selection={"kind": "BASE"})
    assert start(channel, "ReadRows", marking, metadata).code() == Code.PERMISSION_DENIED
    assert (everything(table), table.cluster.tables()) == (before, ["t"])
    assert not (home / "stolen").exists()


def test_a_reader_looks_up_but_cannot_train_save_or_load(table, connect, tmp_path):
    table.save(tmp_path / "saved")
    with connect(READ):
        mine = counting_table()
        for call in (
            lambda: (mine.push(KEYS, ONES), mine.flush()),
            lambda: mine.remove(KEYS),
            mine.cluster.purge,
            lambda: mine.assign(KEYS, ONES),
            lambda: mine.save(tmp_path / "again"),
            lambda: mine.load(tmp_path / "saved"),
            lambda: counting_table("other"),
            mine.shrink,
            mine.clear,
        ):
            with pytest.raises(tf_ps.TableError, match="token is read-only"):
                call()
        assert (len(mine), mine.lookup(KEYS).sum()) == (100, 100)


def test_clients_take_their_credentials_from_the_environment(table, server, home, monkeypatch):
    monkeypatch.setenv("TF_PS_TLS_CA", str(home / "server.pem"))
    with pytest.raises(tf_ps.TableError, match=f"{server.address}.*needs a valid token"):
        tf_ps.connect(server.address)
    with pytest.raises(tf_ps.TableError, match="does not know this client's"):
        tf_ps.connect(server.address, token="guess")
    for variable, value in (("TF_PS_TOKEN_FILE", home / "tokens"), ("TF_PS_TOKEN", NEXT)):
        monkeypatch.setenv(variable, str(value))
        with tf_ps.connect(server.address):
            counting_table().push(KEYS, -ONES)
    assert (table.lookup(KEYS) == 3).all()
    assert jobs.wait_until(lambda: server.events("denied"))


def test_a_client_trusts_only_its_authority_and_the_right_host(server, home, tmp_path):
    by_name = server.address.replace("127.0.0.1", "localhost")
    old, key = certify(tmp_path, "old"), tmp_path / "old.key"
    expire = "openssl", "x509", "-in", old, "-signkey", key, "-days", "-1", "-out", old
    subprocess.run(expire, check=True, capture_output=True)
    with Server() as plain, Server(f"--tls-cert={old}", f"--tls-key={key}") as expired:
        for address, authority, advice in (
            (server.address, certify(tmp_path, "other"), "signed by an authority"),
            (by_name, home / "server.pem", "subjectAltName"),
            (plain.address, home / "server.pem", "The server has no TLS"),
            (expired.address, old, "Renew it"),
        ):
            with pytest.raises(tf_ps.TableError, match=f"TLS with {address} failed.*{advice}"):
                tf_ps.connect(address, token=WRITE, tls_ca=authority, timeout=60)
    with pytest.raises(tf_ps.ServerUnavailableError, match=f"{server.address} uses TLS"):
        tf_ps.connect(server.address, token=WRITE, timeout=60)
    with pytest.raises(ValueError, match="holds no PEM certificate"):
        tf_ps.connect(server.address, tls_ca=home / "tokens")


@pytest.mark.parametrize(
    ("given", "said"),
    [(("CERT", "KEY"), "uses TLS. Name the authority"), (("CA",), "The server has no TLS")],
)
def test_a_job_with_half_of_its_tls_settings_ends_with_what_is_missing(
    home, monkeypatch, capfd, given, said
):
    for name in given:
        file = "server.key" if name == "KEY" else "server.pem"
        monkeypatch.setenv(f"TF_PS_TLS_{name}", str(home / file))
    script = "import tf_ps; tf_ps.distribute.join(timeout=10**6)"
    assert tf_ps.distribute.launch([sys.executable, "-c", script]) == 1
    assert said in capfd.readouterr().err


def test_no_token_is_in_a_graph_a_saved_file_or_the_data_directory(table, home, tmp_path):
    import keras
    import tensorflow as tf

    ids = keras.Input((1,), dtype="int64")
    model = keras.Model(ids, tf_ps.layers.SparseEmbedding(table)(ids))
    graph = tf.function(model).get_concrete_function(tf.ones([1, 1], tf.int64)).graph
    model.save(tmp_path / "model.keras")
    zipfile.ZipFile(tmp_path / "model.keras").extractall(tmp_path / "unpacked")
    tf_ps.export(model, tmp_path / "export")
    table.save(tmp_path / "checkpoint")
    files = [path for top in (tmp_path, home / "data") for path in top.rglob("*") if path.is_file()]
    texts = [graph.as_graph_def().SerializeToString(), pickle.dumps(model), repr(table).encode()]
    assert table.cluster.addresses[0].encode() in texts[0]
    assert not any(WRITE.encode() in text for text in (*texts, *map(Path.read_bytes, files)))


def test_a_server_with_tls_offers_no_plain_data_connection(channel):
    call = start(channel, "OpenLine", b"", {"authorization": f"Bearer {WRITE}"})
    assert pb.LineOffer.FromString(call.result()).port == 0


def test_metrics_count_what_happened_and_need_a_token(table, server, home):
    def scrape(token):
        request = urllib.request.Request(server.events("metrics")[0]["url"])
        request.add_header("Authorization", f"Bearer {token}")
        context = ssl.create_default_context(cafile=home / "server.pem")
        handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
        with urllib.request.build_opener(*handlers).open(request) as answer:
            families = text_string_to_metric_families(answer.read().decode())
            return {
                (s.name, *sorted(s.labels.values())): s.value for f in families for s in f.samples
            }

    with pytest.raises(urllib.error.HTTPError, match="401"):
        scrape("guess")
    before = scrape(READ)
    assert (before["tf_ps_rows", "t"], before["tf_ps_row_bytes", "t"]) == (100, 4000)
    table.push(KEYS[:50], ONES[:50])
    table.retention = tf_ps.Retention(min_score=0.15)
    assert table.shrink() == 50
    table.retention = tf_ps.Retention(max_bytes=1000)
    after, left = scrape(READ), len(table)
    assert after["tf_ps_rows", "t"] == left <= 25
    assert after["tf_ps_shrink_evictions_total", "t"] == 50
    assert after["tf_ps_budget_evictions_total", "t"] == 50 - left
    for counter in (
        ("tf_ps_requests_total", "OK", "Push"),
        ("tf_ps_request_seconds_count", "Push"),
    ):
        assert after[counter] == before[counter] + 1
    size = sum(file.stat().st_size for file in (home / "data").glob("journal-*"))
    assert before["tf_ps_journal_bytes",] < after["tf_ps_journal_bytes",] == size


def test_a_servers_own_files_are_closed_even_under_its_root(table, channel, home):
    scan = pb.ReadRowsRequest(table=table._placed.ref(0), end=2**38)
    for name in ("tokens", "server.key", "data/format.json", "data/new", "./data//new"):
        request = pb.SavePartRequest(scan=scan, path=f"{home}/{name}")
        error = start(
            channel, "SavePart", request, {"authorization": f"Bearer {WRITE}"}
        ).exception()
        assert "outside this server's --root" in error.details()


def test_no_spelling_of_a_path_leads_out_of_a_root(tmp_path):
    (root := tmp_path / "root").mkdir()
    for name in ("link", "link:"):
        (root / name).symlink_to(tmp_path)
    (root / "dangling").symlink_to(tmp_path / "absent")
    roots = Roots([str(root), "s3://bucket/mine"])
    inside = [f"{root}/a", f"{root}/a://b", f"{root}/link/root/a", "s3://bucket/mine/a"]
    outside = [f"{root}/{rest}" for rest in ("link/a", "link://a", "dangling", "../a", "a\0")]
    outside += [f"{root}2/a", "root/a", "", "s3://bucket/mine2/a", "s3://bucket/mine/../a"]
    assert list(filter(roots.contain, inside + outside)) == inside


@pytest.mark.parametrize("name", ["../t", "/t", "a/b", ".", "t\n", "t\0", "", "t" * 129])
def test_a_tables_name_is_never_a_path(table, channel, name):
    identity = table._placed.connection.identity(0)
    request = pb.OpenTableRequest(
        identity=identity, name=name, id=5, create=True, settings='{"dim": 1}'
    )
    call = start(channel, "OpenTable", request, {"authorization": f"Bearer {WRITE}"})
    assert call.code() == Code.INVALID_ARGUMENT


@pytest.mark.slow
def test_beyond_loopback_a_server_needs_both_tls_and_a_token(home):
    if not jobs.own_network():
        pytest.skip("this system gives no network namespace")
    *tls, token = guard_flags(home)
    everywhere = "--listen=0.0.0.0:0"
    for flags in ([everywhere, *tls], [everywhere, token], ["--listen=:0", "--metrics=0.0.0.0:0"]):
        done = jobs.run([*jobs.TF_PS, "server", *flags], check=False, timeout=60)
        assert (done.returncode, done.stdout) == (1, "")
        assert "needs both TLS" in done.stderr
    for flags in ([*tls, token], ["--insecure"]):
        with Server(*flags, address="0.0.0.0:0", wrapper=jobs.own_network()) as server:
            assert server.address.startswith("0.0.0.0:")


def test_credentials_that_would_protect_nothing_are_errors_that_show_no_secret(home, tmp_path):
    (tmp_path / "empty").write_text("\n")
    for environment in (
        {"T": ""},
        {"T": "top secret"},
        {"T": "sécret"},
        {"T_FILE": str(tmp_path / "empty")},
        {"T_FILE": "secret"},
        {"T_FILE": ""},
    ):
        with pytest.raises((ValueError, OSError), match="token") as caught:
            find_tokens("T", environment=environment)
        assert "cret" not in str(caught.value).replace(os.fspath(tmp_path), "")
    with pytest.raises(ValueError, match="both as read-only and as read-write"):
        Tokens(["a"], ["a"])
    wrong_key = f"--tls-cert={certify(tmp_path, 'other')}", f"--tls-key={home}/server.key"
    done = run_cli("server", "--listen=:0", *wrong_key, check=False)
    assert "must be a PEM certificate and its unencrypted private key" in done.stderr


def test_a_key_that_is_named_with_a_tilde_stays_private(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    roots = Roots(["~"], private=["~/key.pem"])
    assert roots.contain(f"{tmp_path}/saved") and not roots.contain(f"{tmp_path}/key.pem")
