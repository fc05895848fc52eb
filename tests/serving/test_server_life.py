"""Who may ask `tf-ps serve`, how much, and how it ends."""

import json
import os
import socket
import ssl

import grpc
import keras
import numpy as np
import pytest
from click.testing import CliRunner

import tf_ps
from tests import jobs
from tests.jobs import wait_until
from tests.servers import certify
from tests.serving.served import PREDICT, Served
from tf_ps.cli.main import commands
from tf_ps.protos import open_inference_pb2 as pb

TOKEN = "0123456789abcdef0123"
BODY = json.dumps({"instances": [[7], [2**64 - 1]]}).encode()


@pytest.mark.slow
def test_tokens_and_tls_guard_it_overload_is_refused_and_sigterm_finishes_requests(tmp_path):
    table = tf_ps.Table("t", 1)
    table.assign([7, 2**64 - 1], [[0.5], [2.0]])
    ids = keras.Input((1,), dtype="int64")
    keras.Model(ids, tf_ps.layers.SparseEmbedding(table, "sum")(ids)).save(tmp_path / "m.keras")
    (tmp_path / "tokens").write_text(TOKEN)
    certificate = certify(tmp_path, "server")
    tls = ssl.create_default_context(cafile=certificate)
    flags = ["--tls-cert", certificate, "--tls-key", tmp_path / "server.key", "--max-requests=2"]
    flags += ["--read-token-file", tmp_path / "tokens"]

    def half_sent():
        plain = socket.create_connection(served.address.split(":"))
        connection = tls.wrap_socket(plain, server_hostname="127.0.0.1")
        head = f"POST {PREDICT} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {TOKEN}\r\n"
        head += f"Expect: 100-continue\r\nContent-Length: {len(BODY)}\r\n\r\n"
        connection.sendall(head.encode() + BODY[:5])
        assert b"100 Continue" in connection.recv(100)
        return connection

    def is_closed():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", int(served.address.split(":")[1]))) != 0

    with Served(tmp_path / "m.keras", *flags, tls=tls, token=TOKEN) as served:
        assert served.ask(PREDICT, BODY).json["predictions"] == [[0.5], [2.0]]
        stranger = {"Authorization": "Bearer wrong"}
        asked = [(PREDICT, BODY), ("/metrics", None), ("/v2/health/ready", None)]
        assert [served.ask(*each, stranger).status for each in asked] == [401, 401, 200]

        credentials = grpc.ssl_channel_credentials(certificate.read_bytes())
        with grpc.secure_channel(served.grpc_address, credentials) as channel:
            infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
            name = served.ask("/v2/models/model").json["inputs"][0]["name"]
            given = {"name": name, "datatype": "UINT64", "shape": [1, 1]}
            given["contents"] = {"uint64s": [2**64 - 1]}
            request = pb.InferRequest(model_name="model", inputs=[given]).SerializeToString()
            with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
                infer(request)
            answer = infer(request, metadata=[("authorization", f"Bearer {TOKEN}")])
            assert pb.InferResponse.FromString(answer).outputs[0].contents.floats == [2.0]

        under_way = [half_sent(), half_sent()]
        refused = served.ask(PREDICT, BODY)
        assert (refused.status, refused.headers["Retry-After"]) == (503, "1")
        served.process.terminate()
        wait_until(is_closed)
        for connection in under_way:
            connection.sendall(BODY[5:])
            with connection, connection.makefile("rb") as reply:
                answer = json.loads(reply.read().partition(b"\r\n\r\n")[2])
            assert np.ravel(answer["predictions"]).tolist() == [0.5, 2.0]
        served.process.wait(60)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--listen=0.0.0.0:0", "--insecure"),
        ("--name=a/b", "use letters"),
        ("--release=20240501/base", "is for an online job's output"),
    ],
)
def test_bad_flags_are_refused_before_anything_listens(tmp_path, flag, message):
    done = CliRunner().invoke(commands, ["serve", str(tmp_path), flag])
    assert done.exit_code != 0 and message in f"{done.output}{done.exception}"


def serve_with_a_named_grpc_port():
    port = jobs.rig_next_port()
    with Served(os.environ["FOLDER"], f"--grpc-port={port}") as served:
        assert served.grpc_address == f"127.0.0.1:{port}"


@pytest.mark.slow
@pytest.mark.skipif(not jobs.own_network(), reason="needs a network namespace")
def test_http_picks_another_port_than_the_one_named_for_grpc(trained):
    jobs.run(jobs.command_for(serve_with_a_named_grpc_port), env={"FOLDER": str(trained.folder)})
