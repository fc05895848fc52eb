"""The Open Inference protocol's bodies over HTTP: JSON, which binary tensors may follow."""

import itertools
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from tf_ps.data.progress import quote
from tf_ps.serving.server import tensors
from tf_ps.serving.server.protocols import json_bodies
from tf_ps.serving.server.query import Answer, Refusal
from tf_ps.serving.server.tensors import Tensor

JSON_LENGTH = "Inference-Header-Content-Length"


class _Parameters(BaseModel, strict=True):
    binary_data_size: int | None = Field(None, ge=0)  # of an input
    binary_data: bool | None = None  # for an output
    binary_data_output: bool = False  # for a request


class _Output(BaseModel, strict=True):
    name: str
    parameters: _Parameters | None = None


class _Input(_Output):
    datatype: str
    shape: list[int] = Field(fail_fast=True)
    data: Any = None


class Request(BaseModel, strict=True):
    id: str | None = None
    parameters: _Parameters | None = None
    inputs: list[_Input] = Field(fail_fast=True)
    outputs: list[_Output] | None = None


def read(body: bytes, json_length: str | None) -> tuple[Request, list[Tensor]]:
    end = len(body) if json_length is None else _length(json_length, body)
    try:
        request = Request.model_validate(json_bodies.parse(body[:end]))
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        raise Refusal(f"In {'.'.join(map(str, first['loc']))}: {first['msg']}.") from None
    found = []
    for each in request.inputs:
        if each.parameters and (size := each.parameters.binary_data_size) is not None:
            start, end = end, end + size
            values = tensors.from_bytes(each.name, each.datatype, body[start:end])
        else:
            values = tensors.from_json(each.name, each.datatype, _flat(each))
        found.append(Tensor(each.name, each.datatype, each.shape, values))
    if end != len(body):
        raise Refusal(f"The JSON and its tensors have {end:,} bytes, but the body {len(body):,}.")
    return request, found


def write(request: Request, model: str, answer: Answer) -> tuple[bytes, int | None]:
    """The body, and the length of its JSON if binary tensors follow."""
    wishes = {each.name: each.parameters for each in request.outputs or ()}
    outputs, binary = [], []
    for name, array in tensors.chosen(answer, list(wishes)).items():
        output = {"name": name, "datatype": tensors.datatype_of(array.dtype), "shape": array.shape}
        is_binary = (wish := wishes.get(name)) and wish.binary_data
        if is_binary is None:
            is_binary = request.parameters and request.parameters.binary_data_output
        if is_binary:
            binary.append(tensors.to_bytes(array))
            outputs.append(output | {"parameters": {"binary_data_size": len(binary[-1])}})
        else:
            outputs.append(output | {"data": array.ravel().tolist()})
    fields = {"model_name": model, "model_version": answer.release, "id": request.id or ""}
    text = json_bodies.write({**fields, "outputs": outputs})
    return b"".join([text, *binary]), len(text) if binary else None


def _length(text: str, body: bytes) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 20 and int(text) <= len(body)):
        raise Refusal(f"{JSON_LENGTH} is {quote(text)}, but the body has {len(body):,} bytes.")
    return int(text)


def _flat(tensor: _Input) -> list[Any]:
    """Its data may be flat already, or nested as its shape says."""
    values = tensor.data
    if type(values) is not list:
        raise Refusal(f'The input {quote(tensor.name)} needs "data", a list of values.')
    for size in tensor.shape[1:] if values and type(values[0]) is list else ():
        if not all(type(each) is list and len(each) == size for each in values):
            raise Refusal(f"The data of {quote(tensor.name)} are not nested as its shape says.")
        values = list(itertools.chain.from_iterable(values))
    return values
