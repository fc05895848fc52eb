"""`tf-ps serve` on a model folder, through each protocol."""

import base64
import json
import os
import socket
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.serving.served import INFER, PREDICT, Served
from tf_ps.protos import open_inference_pb2 as pb

ROW = {"user": "ann", "item": 1, "history": [], "price": 1.5}
CLIENTS = Path(__file__).parents[2] / "build/clients/bin/python"


@pytest.fixture(scope="module")
def served(trained):
    with Served(trained.folder, "--max-request-size=200K", "--max-rows=100") as served:
        yield served


def as_text(rows, name):
    values = [row[name] if type(row[name]) is list else [row[name] or ""] for row in rows]
    return ["|".join(map(str, each)) for each in values]


def tensors(rows):
    return [
        {"name": name, "datatype": "BYTES", "shape": [len(rows)], "data": as_text(rows, name)}
        for name in ("user", "item", "history")
    ] + [
        {
            "name": "price",
            "datatype": "FP32",
            "shape": [len(rows), 1],
            "data": [[row["price"]] for row in rows],
        }
    ]


def raw(tensor):
    if tensor["datatype"] == "FP32":
        return np.array(tensor["data"], np.float32).tobytes()
    return b"".join(struct.pack("<I", len(x.encode())) + x.encode() for x in tensor["data"])


def infer_over_grpc(served, request):
    with grpc.insecure_channel(served.grpc_address) as channel:
        call = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        body = request if isinstance(request, bytes) else request.SerializeToString()
        return pb.InferResponse.FromString(call(body))


@pytest.mark.slow
def test_rows_columns_and_ids_in_text_give_what_predict_gives(served, trained):
    rows = trained.rows
    assert_allclose(served.predict(rows), trained.predictions, atol=1e-6)
    columns = {name: [row[name] for row in rows] for name in ROW}
    for item in (columns["item"], as_text(rows, "item")):
        columns |= {"item": item, "history": as_text(rows, "history")}
        outputs = served.ask(PREDICT, {"inputs": columns}).json["outputs"]
        assert_allclose(outputs, trained.predictions, atol=1e-6)
    coded = {"b64": base64.b64encode(rows[0]["user"].encode()).decode()}
    assert served.predict([rows[0] | {"user": coded, "click": 1}]) == served.predict(rows[:1])


def test_the_open_inference_protocol_gives_the_same_in_json_binary_and_grpc(served, trained):
    inputs, shape = tensors(trained.rows), list(trained.predictions.shape)
    reply = served.ask(INFER, {"id": "7", "inputs": inputs}).json
    (output,) = reply["outputs"]
    assert (reply["id"], output["name"], output["shape"]) == ("7", "prediction", shape)
    assert_allclose(output["data"], trained.predictions[:, 0], atol=1e-6)

    bodies = [raw(each) for each in inputs]
    heads = [{key: each[key] for key in ("name", "datatype", "shape")} for each in inputs]
    sized = [
        h | {"parameters": {"binary_data_size": len(b)}} for h, b in zip(heads, bodies, strict=True)
    ]
    text = json.dumps({"inputs": sized, "parameters": {"binary_data_output": True}}).encode()
    length = "Inference-Header-Content-Length"
    binary = served.ask(INFER, text + b"".join(bodies), {length: str(len(text))})
    values = binary.body[int(binary.headers[length]) :]
    assert np.frombuffer(values, np.float32).tolist() == output["data"]

    request = pb.InferRequest(model_name="model", inputs=heads, raw_inputs=bodies)
    response = infer_over_grpc(served, request)
    assert (response.raw_outputs, response.model_version) == ([values], reply["model_version"])


def test_metadata_names_the_features_and_the_release(served):
    model = served.ask("/v2/models/model").json
    assert [(x["name"], x["datatype"]) for x in model["inputs"]] == [
        *((name, "BYTES") for name in ("user", "item", "history")),
        ("price", "FP32"),
    ]
    assert model["versions"] == [served.ask(PREDICT, {"instances": [ROW]}).json["release"]]
    paths = "/v2", "/v2/health/live", "/v2/health/ready", "/v1/models/model"
    paths += (f"/v2/models/model/versions/{model['versions'][0]}/ready",)
    assert {served.ask(path).status for path in paths} == {200}
    absent = "/v2/models/other", "/v2/models/model/versions/1", "/"
    assert {served.ask(path).status for path in absent} == {404}


def test_a_context_stands_for_every_candidate(served, trained):
    user = next(row for row in trained.rows if len(row["history"] or ()) > 2)
    context = {name: user[name] for name in ("user", "history")}
    candidates = [{name: row[name] for name in ("item", "price")} for row in trained.rows]
    expected = served.predict([context | row for row in candidates])
    assert served.predict(candidates, context=context) == expected
    shared = [x | {"name": f"context.{x['name']}"} for x in tensors([user]) if x["name"] in context]
    inputs = shared + [each for each in tensors(trained.rows) if each["name"] not in context]
    assert_allclose(
        served.ask(INFER, {"inputs": inputs}).json["outputs"][0]["data"], np.ravel(expected)
    )


def changed(place, **changes):
    inputs = tensors([ROW])
    inputs[place] |= changes
    return {"inputs": inputs}


BAD = [
    (PREDICT, {"instances": [{"user": "ann"}]}, 400, "lacks the features item, history, price"),
    (PREDICT, {"instances": [ROW | {"prize": 1}]}, 400, "'prize' is unknown"),
    (PREDICT, {"instances": [ROW, {"user": "ann"}]}, 400, "Row 2 lacks the feature 'history'"),
    (PREDICT, {"instances": [ROW, ROW | {"price": "cheap"}]}, 400, "row 2, column 'price'"),
    (PREDICT, {"instances": [ROW | {"price": 1e39}]}, 400, "'price'"),
    (PREDICT, {"instances": [ROW | {"item": [1, 2]}]}, 400, "'item' has 2 values"),
    (PREDICT, {"instances": [ROW | {"item": 1.2e19}]}, 400, "'item'"),
    (PREDICT, {"instances": [ROW | {"user": {"a": 1}}]}, 400, "'user' holds an object"),
    (PREDICT, {"instances": [ROW | {"user": {"b64": "?"}}]}, 400, "not base64"),
    (PREDICT, {"instances": [ROW], "context": {"user": "bob"}}, 400, "both in the context"),
    (PREDICT, {"instances": [ROW], "context": []}, 400, 'an object "context"'),
    (PREDICT, {"instances": []}, 400, "no rows"),
    (PREDICT, {"instances": [1]}, 400, "must be in objects"),
    (PREDICT, {"inputs": {"user": ["a"], "item": [1, 2]}}, 400, "but 'item' has 2"),
    (PREDICT, {"rows": [ROW]}, 400, 'either "instances"'),
    (PREDICT, b'{"instances": [', 400, "not valid JSON"),
    (PREDICT, b'{"instances": "\xff"}', 400, "not valid JSON"),
    (PREDICT, b"[" * 100_000, 400, "nested too deeply"),
    (PREDICT, {"instances": [ROW] * 101}, 413, "--max-rows is 100"),
    (PREDICT, b" " * 300_000, 413, "--max-request-size"),
    (INFER, {"inputs": [{"name": "user"}]}, 400, "inputs.0.datatype"),
    (INFER, changed(0, shape=[2]), 400, "do not fill its shape"),
    (INFER, changed(0, shape=[10**15, 0], data=[]), 413, "--max-rows"),
    (INFER, changed(0, datatype="TEXT"), 400, "the datatype 'TEXT'"),
    (INFER, changed(1, datatype="FP32", data=[1.0]), 400, "rounds large ids"),
    (INFER, changed(1, datatype="INT64", data=[1.5]), 400, "is INT64, but has 1.5"),
    (INFER, changed(1, parameters={"binary_data_size": 9}), 400, "but the body"),
    (INFER, changed(0) | {"outputs": [{"name": "odds"}]}, 400, "'odds' is unknown"),
]


def test_bad_requests_are_told_why_and_harm_none_of_their_batch(served, trained):
    def good(i):
        assert_allclose(served.predict([trained.rows[i]]), trained.predictions[[i]], atol=1e-6)

    def bad(path, body, status, message):
        reply = served.ask(path, body)
        assert reply.status == status and message in reply.json["error"], (message, reply.body)

    batches = served.metric("batch_requests_count"), served.metric("batch_requests_sum")
    with ThreadPoolExecutor(16) as clients:
        calls = [
            call
            for i, case in enumerate(BAD * 5)
            for call in (clients.submit(bad, *case), clients.submit(good, i % 40))
        ]
    for call in calls:
        call.result()
    count, requests = served.metric("batch_requests_count"), served.metric("batch_requests_sum")
    assert requests - batches[1] > count - batches[0]
    assert served.metric("request_seconds_count", status="413") >= 15


@pytest.mark.parametrize(
    ("request_", "code", "message"),
    [
        (b"\xff\xff", "INVALID_ARGUMENT", "damaged"),
        (pb.InferRequest(model_name="other"), "NOT_FOUND", "no model 'other'"),
        (pb.InferRequest(model_name="model", raw_inputs=[b""]), "INVALID_ARGUMENT", "0 inputs"),
        (pb.InferRequest(raw_inputs=[bytes(300_000)]), "RESOURCE_EXHAUSTED", "larger than max"),
    ],
    ids=["damaged", "model", "contents", "large"],
)
def test_bad_calls_over_grpc_are_told_why(served, request_, code, message):
    with pytest.raises(grpc.RpcError) as caught:
        infer_over_grpc(served, request_)
    assert caught.value.code().name == code and message in caught.value.details()


def test_unknown_keys_are_counted_for_each_feature(served):
    def counts():
        features = "user", "item", "history"
        return np.array(
            [
                [served.metric(f"{n}_total", feature=f) for n in ("keys", "unknown_keys")]
                for f in features
            ]
        )

    before = counts()
    served.predict([ROW | {"item": 2**64 - 1, "history": [2**64 - 2, 5]}, ROW | {"user": None}])
    assert (counts() - before).tolist() == [[1, 1], [2, 1], [2, 1]]
    assert 0 < served.metric("unknown_key_share", feature="item") < 1
    assert served.metric("release_age_seconds") > 0 and served.metric("row_bytes") > 0


def test_garbage_on_the_port_gets_a_400(served):
    with socket.create_connection(served.address.split(":")) as connection:
        connection.sendall(b"\x00\x01 garbage\r\n\r\n")
        assert b" 400 " in connection.recv(100)


@pytest.mark.slow
@pytest.mark.skipif(not CLIENTS.exists(), reason="`make build/clients` installs them")
def test_triton_kserve_and_curl_get_what_predict_gives(served, trained):
    script = Path(__file__).with_name("real_clients.py")
    options = {"check": True, "stdout": subprocess.PIPE, "env": os.environ | {"no_proxy": "*"}}
    arguments = served.address, served.grpc_address, json.dumps(tensors(trained.rows))
    found = {}
    for client in ("triton", "kserve"):
        found |= json.loads(subprocess.run([CLIENTS, script, client, *arguments], **options).stdout)
    curl = ["curl", "-sf", served.address + PREDICT, "-d", json.dumps({"instances": trained.rows})]
    found["curl"] = json.loads(subprocess.run(curl, **options).stdout)["predictions"]
    assert len(found) == 7
    for client, predictions in found.items():
        assert_allclose(predictions, trained.predictions, atol=1e-5, err_msg=client)
