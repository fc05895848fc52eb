"""Asks a server through Triton's and KServe's clients.

They pin protobuf, and each registers the protocol's messages, so each runs in its own process.
"""

import asyncio
import json
import sys

import numpy as np


def triton(module, address, **options):
    client = module.InferenceServerClient(address)
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("model")
    assert "prediction" in str(client.get_model_metadata("model"))
    inputs = [module.InferInput(each["name"], each["shape"], each["datatype"]) for each in tensors]
    for each, array in zip(inputs, arrays, strict=True):
        each.set_data_from_numpy(array, **options)
    outputs = [module.InferRequestedOutput("prediction", **options)]
    return client.infer("model", inputs, outputs=outputs).as_numpy("prediction").tolist()


def through_triton():
    import tritonclient.grpc
    import tritonclient.http

    return {
        "triton json": triton(tritonclient.http, http, binary_data=False),
        "triton binary": triton(tritonclient.http, http, binary_data=True),
        "triton grpc": triton(tritonclient.grpc, grpc),
    }


async def through_kserve():
    import kserve

    def request():
        inputs = [kserve.InferInput(x["name"], x["shape"], x["datatype"]) for x in tensors]
        for each, array in zip(inputs, arrays, strict=True):
            each.set_data_from_numpy(array, binary_data=True)
        return kserve.InferRequest("model", inputs)

    url = f"http://{http}"
    second, first = (
        kserve.InferenceRESTClient(kserve.RESTConfig(protocol=p)) for p in ("v2", "v1")
    )
    over_grpc = kserve.InferenceGRPCClient(grpc)
    assert await second.is_server_ready(url) and await second.is_model_ready(url, "model")
    assert await first.is_model_ready(url, "model") and await over_grpc.is_model_ready("model")
    columns = {"inputs": {each["name"]: each["data"] for each in tensors}}
    answers = await second.infer(url, request(), "model"), await over_grpc.infer(request())
    rest, remote = (answer.outputs[0].as_numpy().tolist() for answer in answers)
    plain = (await first.infer(url, columns, "model"))["outputs"]
    return {"kserve v1": plain, "kserve v2": rest, "kserve grpc": remote}


if __name__ == "__main__":
    client, http, grpc, tensors = *sys.argv[1:4], json.loads(sys.argv[4])
    arrays = [np.array(x["data"], object if x["datatype"] == "BYTES" else "f4") for x in tensors]
    print(json.dumps(through_triton() if client == "triton" else asyncio.run(through_kserve())))
