"""Hands gRPC's pulls, pushes and bundles to cc/server, and their answers back to the event loop."""

import asyncio
import itertools

from tf_ps import _native
from tf_ps.errors import PostponedError
from tf_ps.protos.tf_ps_pb2 import NOT_PRIMARY
from tf_ps.rpc.credentials import Right
from tf_ps.rpc.status import error_of

_Answer = tuple[int, str, int, bytes]  # its status code, message and reason, and the response


class Steps:
    """Make it, use it and close it on one event loop."""

    def __init__(self, native: _native.Server) -> None:
        self.native, self._loop = native, asyncio.get_running_loop()
        self._is_closed = False
        self._numbers = itertools.count()
        self._waiting: dict[int, asyncio.Future[_Answer]] = {}
        self._loop.add_reader(native.descriptor, self._take_answers)

    async def serve(self, method: str, right: Right, message: bytes) -> bytes:
        if self._is_closed:
            raise _closed()
        number = next(self._numbers)
        answer = self._waiting[number] = self._loop.create_future()
        submitted = self.native.submit(number, method, int(right), message)
        try:
            code, details, reason, response = await answer
        finally:
            del self._waiting[number]
            submitted.abandon()
        if code:
            raise error_of(code, details, reason)
        return response

    def close(self) -> None:
        self._loop.remove_reader(self.native.descriptor)
        self.native.stop()
        self._is_closed = True
        for answer in self._waiting.values():
            if not answer.done():
                answer.set_exception(_closed())

    def _take_answers(self) -> None:
        for number, code, details, reason, response in self.native.take_answers():
            if (answer := self._waiting.get(number)) and not answer.done():
                answer.set_result((code, details, reason, response))


def _closed() -> Exception:
    return PostponedError("This server has stopped serving these keys", NOT_PRIMARY)
