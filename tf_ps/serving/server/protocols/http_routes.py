"""The prediction server's paths over HTTP."""

import asyncio
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Any

import prometheus_client as prometheus
from aiohttp import http, web

from tf_ps.serving.server import tensors
from tf_ps.serving.server.protocols import json_bodies, open_inference_json, tf_serving
from tf_ps.serving.server.protocols.open_inference_json import JSON_LENGTH
from tf_ps.serving.server.query import Refusal
from tf_ps.serving.server.service import Service

_Handler = Callable[[web.Request], Awaitable[web.Response]]

_BODY_SECONDS = 30.0
_FURTHER_HEADERS = {
    HTTPStatus.UNAUTHORIZED: {"WWW-Authenticate": "Bearer"},
    HTTPStatus.SERVICE_UNAVAILABLE: {"Retry-After": "1"},
}


class HttpRoutes:
    def __init__(self, service: Service) -> None:
        self._service = service

    def application(self) -> web.Application:
        models = "/v2/models/{name}/versions/{version:[^/]+(/[^/]+)??}", "/v2/models/{name}"
        public: list[tuple[str, str, _Handler]] = [
            ("GET", "/v2/health/live", self._live),
            ("GET", "/v2/health/ready", self._ready),
            *(("GET", f"{model}/ready", self._ready) for model in models),
        ]
        private: list[tuple[str, str, _Handler]] = [
            ("POST", "/v1/models/{name}:predict", self._predict),
            ("GET", "/v1/models/{name:[^/:]+}", self._status),
            ("GET", "/v2", self._server_metadata),
            *(("POST", f"{model}/infer", self._infer) for model in models),
            *(("GET", model, self._model_metadata) for model in models),
            ("GET", "/metrics", self._metrics),
            ("*", "/{path:.*}", self._unknown),
        ]
        application = web.Application(client_max_size=self._service.limits.request_bytes)
        for routes in (public, private):
            for method, path, handler in routes:
                application.router.add_route(method, path, self._guard(handler, routes is private))
        return application

    def _guard(self, handler: _Handler, needs_token: bool) -> _Handler:
        service = self._service

        async def guarded(request: web.Request) -> web.Response:
            try:
                if needs_token:
                    service.check_token(request.headers.get("Authorization", ""))
                if name := request.match_info.get("name"):
                    service.check_model(name, request.match_info.get("version", ""))
                response = await handler(request)
            except Refusal as refusal:
                response = _json({"error": str(refusal).encode(errors="replace")}, refusal.status)
                response.headers.update(_FURTHER_HEADERS.get(refusal.status, {}))
            if service.is_stopping:
                response.force_close()
            return response

        return guarded

    async def _predict(self, request: web.Request) -> web.Response:
        service = self._service
        with service.admitted("http"):
            body = await self._body(request)
            features = service.release().network.inputs.features
            query, by_row = tf_serving.read(body, features, service.limits)
            text = tf_serving.write(await service.predict(query), by_row)
            return web.Response(body=text, content_type="application/json")

    async def _infer(self, request: web.Request) -> web.Response:
        service = self._service
        with service.admitted("http"):
            body = await self._body(request)
            fields, given = open_inference_json.read(body, request.headers.get(JSON_LENGTH))
            features = service.release().network.inputs.features
            query = tensors.query_of(given, features, service.limits)
            answer = await service.predict(query, request.match_info.get("version", ""))
            body, length = open_inference_json.write(fields, service.name, answer)
            if length is None:
                return web.Response(body=body, content_type="application/json")
            return web.Response(body=body, headers={JSON_LENGTH: str(length)})

    async def _body(self, request: web.Request) -> bytes:
        most = self._service.limits.request_bytes
        try:
            if (request.content_length or 0) > most:
                raise web.HTTPRequestEntityTooLarge(most, 0)
            if request.content.is_eof():
                return await request.read()
            return await asyncio.wait_for(request.read(), _BODY_SECONDS)
        except web.HTTPRequestEntityTooLarge:
            message = f"The request is larger than --max-request-size, {most:,} bytes. Split it."
            raise Refusal(message, HTTPStatus.REQUEST_ENTITY_TOO_LARGE) from None
        except asyncio.TimeoutError:
            message = f"The request's body did not arrive within {_BODY_SECONDS:g} seconds."
            raise Refusal(message, HTTPStatus.REQUEST_TIMEOUT) from None
        except (OSError, web.RequestPayloadError, http.HttpProcessingError) as error:
            raise Refusal(f"Cannot read the request's body: {error}") from None

    async def _live(self, request: web.Request) -> web.Response:
        return _json({"live": True})

    async def _ready(self, request: web.Request) -> web.Response:
        ready = self._service.is_ready
        status = HTTPStatus.OK if ready else HTTPStatus.SERVICE_UNAVAILABLE
        return _json({**request.match_info, "ready": ready}, status)

    async def _status(self, request: web.Request) -> web.Response:
        service = self._service
        state = "AVAILABLE" if service.is_ready else "LOADING"
        version = {"version": service.release().name, "state": state}
        fields = {"name": service.name, "ready": service.is_ready}
        return _json({**fields, "model_version_status": [version]})

    async def _server_metadata(self, request: web.Request) -> web.Response:
        return _json(self._service.server_metadata())

    async def _model_metadata(self, request: web.Request) -> web.Response:
        return _json(self._service.model_metadata())

    async def _metrics(self, request: web.Request) -> web.Response:
        text = prometheus.generate_latest(self._service.metrics.registry)
        return web.Response(body=text, headers={"Content-Type": prometheus.CONTENT_TYPE_LATEST})

    async def _unknown(self, request: web.Request) -> web.Response:
        name = self._service.name
        raise Refusal(
            f"Nothing answers {request.method} at this path. For predictions, POST to "
            f"/v1/models/{name}:predict or /v2/models/{name}/infer.",
            HTTPStatus.NOT_FOUND,
        )


def _json(fields: Any, status: HTTPStatus = HTTPStatus.OK) -> web.Response:
    body = json_bodies.write(fields)
    return web.Response(body=body, status=status.value, content_type="application/json")
