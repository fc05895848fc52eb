"""The Open Inference protocol over gRPC."""

from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Any, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from tf_ps.protos import open_inference_pb2 as pb
from tf_ps.serving.server import tensors
from tf_ps.serving.server.query import Answer, Refusal
from tf_ps.serving.server.service import Service
from tf_ps.serving.server.tensors import Tensor

M = TypeVar("M", bound=Message)

_CODES = {
    HTTPStatus.BAD_REQUEST: grpc.StatusCode.INVALID_ARGUMENT,
    HTTPStatus.UNAUTHORIZED: grpc.StatusCode.UNAUTHENTICATED,
    HTTPStatus.NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    HTTPStatus.REQUEST_TIMEOUT: grpc.StatusCode.DEADLINE_EXCEEDED,
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: grpc.StatusCode.RESOURCE_EXHAUSTED,
    HTTPStatus.INTERNAL_SERVER_ERROR: grpc.StatusCode.INTERNAL,
    HTTPStatus.SERVICE_UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
}
_CONTENTS = {
    "BOOL": "bools",
    **dict.fromkeys(["INT8", "INT16", "INT32"], "ints"),
    "INT64": "int64s",
    **dict.fromkeys(["UINT8", "UINT16", "UINT32"], "uints"),
    "UINT64": "uint64s",
    **dict.fromkeys(["FP16", "FP32"], "floats"),
    "FP64": "doubles",
    "BYTES": "strings",
}


class GrpcRoutes:
    def __init__(self, service: Service) -> None:
        self._service = service

    def handler(self) -> grpc.GenericRpcHandler:
        routes = {
            "ServerLive": self._guard(self._live, needs_token=False),
            "ServerReady": self._guard(self._ready, needs_token=False),
            "ModelReady": self._guard(self._model_ready, needs_token=False),
            "ServerMetadata": self._guard(self._server_metadata),
            "ModelMetadata": self._guard(self._model_metadata),
            "ModelInfer": self._guard(self._infer),
        }
        return grpc.method_handlers_generic_handler("inference.GRPCInferenceService", routes)

    def _guard(
        self, handler: Callable[[Any], Awaitable[Message]], needs_token: bool = True
    ) -> grpc.RpcMethodHandler:
        async def guarded(_: object, context: grpc.aio.ServicerContext) -> bytes:
            try:
                if needs_token:
                    metadata = dict(context.invocation_metadata())
                    self._service.check_token(metadata.get("authorization", ""))
                return (await handler(context)).SerializeToString()
            except Refusal as refusal:
                code, details = _CODES[refusal.status], str(refusal)
            return await context.abort(code, details)

        # Taken for a stream, a request can be refused before its body is read.
        return grpc.stream_unary_rpc_method_handler(guarded)

    async def _live(self, context: grpc.aio.ServicerContext) -> Message:
        return pb.Health(ok=True)

    async def _ready(self, context: grpc.aio.ServicerContext) -> Message:
        return pb.Health(ok=self._service.is_ready)

    async def _model_ready(self, context: grpc.aio.ServicerContext) -> Message:
        model = await _read(context, pb.Model)
        self._service.check_model(model.name, model.version)
        return await self._ready(context)

    async def _server_metadata(self, context: grpc.aio.ServicerContext) -> Message:
        return pb.ServerMetadata(**self._service.server_metadata())

    async def _model_metadata(self, context: grpc.aio.ServicerContext) -> Message:
        model = await _read(context, pb.Model)
        self._service.check_model(model.name, model.version)
        return pb.ModelMetadata(**self._service.model_metadata())

    async def _infer(self, context: grpc.aio.ServicerContext) -> Message:
        service = self._service
        with service.admitted("grpc"):
            request = await _read(context, pb.InferRequest)
            service.check_model(request.model_name, request.model_version)
            features = service.release().network.inputs.features
            query = tensors.query_of(_tensors_of(request), features, service.limits)
            return _response(request, await service.predict(query, request.model_version))


async def _read(context: grpc.aio.ServicerContext, kind: type[M]) -> M:
    if (message := await context.read()) is grpc.aio.EOF:
        raise Refusal("The call has no request, or one beyond --max-request-size.")
    try:
        return kind.FromString(message)
    except DecodeError as error:
        raise Refusal(f"The request is damaged: {error}.") from None


def _tensors_of(request: pb.InferRequest) -> list[Tensor]:
    raw, found = request.raw_inputs, []
    if raw and len(raw) != len(request.inputs):
        raise Refusal(f"The request has {len(request.inputs)} inputs, but {len(raw)} raw contents.")
    for place, each in enumerate(request.inputs):
        name, datatype = each.name, each.datatype
        if raw:
            values = tensors.from_bytes(name, datatype, raw[place])
        elif tensors.dtype_of(name, datatype).kind == "O":
            values = list(map(tensors.as_text, each.contents.strings))
        else:
            values = list(getattr(each.contents, _CONTENTS[datatype]))
        found.append(Tensor(name, datatype, list(each.shape), values))
    return found


def _response(request: pb.InferRequest, answer: Answer) -> pb.InferResponse:
    """Raw if the request is."""
    response = pb.InferResponse(
        model_name=request.model_name, model_version=answer.release, id=request.id
    )
    for name, array in tensors.chosen(answer, [each.name for each in request.outputs]).items():
        datatype = tensors.datatype_of(array.dtype)
        output = response.outputs.add(name=name, datatype=datatype, shape=array.shape)
        if request.raw_inputs:
            response.raw_outputs.append(tensors.to_bytes(array))
        else:
            getattr(output.contents, _CONTENTS[datatype]).extend(array.ravel().tolist())
    return response
