"""What a request meets on either protocol: tokens, limits, the model's name, and metadata."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any

import tf_ps
from tf_ps.data.progress import quote
from tf_ps.rpc.credentials import Tokens
from tf_ps.serving.server.batcher import Batcher
from tf_ps.serving.server.loader import Loader
from tf_ps.serving.server.metrics import Metrics
from tf_ps.serving.server.query import Answer, Limits, Query, Refusal
from tf_ps.serving.server.release import Release

_UNAVAILABLE = HTTPStatus.SERVICE_UNAVAILABLE


class Service:
    """Only for the event loop's thread, apart from `release`."""

    def __init__(self, name: str, loader: Loader, limits: Limits, tokens: Tokens) -> None:
        self.name, self.loader, self.limits, self._tokens = name, loader, limits, tokens
        self.metrics = Metrics(loader)
        self._batcher = Batcher(self.release, limits.lenient, self.metrics)
        self.under_way, self.is_stopping = 0, False

    @property
    def is_ready(self) -> bool:
        release = self.loader.current
        return release is not None and release.is_whole and not self.is_stopping

    def release(self) -> Release:
        if not (release := self.loader.current):
            raise Refusal("No release has been loaded yet.", _UNAVAILABLE)
        return release

    def check_token(self, authorization: str) -> None:
        if not self._tokens.right_of(authorization):
            raise Refusal(
                "This server needs a valid token, as `Authorization: Bearer TOKEN`.",
                HTTPStatus.UNAUTHORIZED,
            )

    def check_model(self, name: str, version: str = "", serving: str | None = None) -> None:
        """An empty version is any."""
        if name != self.name:
            raise Refusal(
                f"There is no model {quote(name)} here, only {self.name!r}.", HTTPStatus.NOT_FOUND
            )
        if version and version != (serving := serving or self.release().name):
            raise Refusal(
                f"The release {quote(version)} does not serve; {serving!r} does.",
                HTTPStatus.NOT_FOUND,
            )

    @contextmanager
    def admitted(self, protocol: str) -> Iterator[None]:
        """Around a request for predictions, from before its body is read."""
        began, status = time.perf_counter(), HTTPStatus.REQUEST_TIMEOUT  # if its client goes
        self.under_way += 1
        try:
            if self.under_way > self.limits.requests or self._batcher.is_behind:
                raise Refusal("The server is overloaded. Try again later.", _UNAVAILABLE)
            yield
            status = HTTPStatus.OK
        except Refusal as refusal:
            status = refusal.status
            raise
        except Exception:
            status = HTTPStatus.INTERNAL_SERVER_ERROR
            raise
        finally:
            self.under_way -= 1
            self.metrics.count_request(protocol, status, time.perf_counter() - began)

    async def predict(self, query: Query, version: str = "") -> Answer:
        answer = await self._batcher.predict(query)
        self.check_model(self.name, version, answer.release)
        return answer

    def server_metadata(self) -> dict[str, Any]:
        return {"name": "tf-ps", "version": tf_ps.__version__, "extensions": ["binary_tensor_data"]}

    def model_metadata(self) -> dict[str, Any]:
        release = self.release()
        sides = {"inputs": release.network.inputs.features, "outputs": release.network.outputs}
        return {
            "name": self.name,
            "versions": [release.name],
            "platform": "tf_ps",
            **{
                side: [{"name": name, **info._asdict()} for name, info in infos.items()]
                for side, infos in sides.items()
            },
        }
