"""The server's end of the data connections: plain sockets that carry pulls and pushes cheaply.

protos/tf_ps.proto has the format. It all runs on the event loop.
"""

import asyncio
import hmac
import os
import secrets
import socket
import struct
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress

from tf_ps import _native
from tf_ps.errors import ServerUnavailableError
from tf_ps.protos import tf_ps_pb2 as pb
from tf_ps.rpc.credentials import Right

HEADER = struct.Struct("<QII")
PULL, PUSH, ANSWER, DECLINED, BUNDLE = 1, 2, 3, 4, 5
SECRET_BYTES = 16
_METHODS = {PULL: "Pull", PUSH: "Push", BUNDLE: "Bundle"}
_HANDSHAKE_SECONDS, _MOST_HANDSHAKES = 5, 256
# As gRPC's pings do, these notice within 30 s that a worker's machine has gone.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 10, socket.TCP_KEEPINTVL: 5, socket.TCP_KEEPCNT: 4}

# Takes the method, the client's right and the request. None declines it.
Serve = Callable[[str, Right, bytes], Awaitable[bytes | None]]


class DataConnections:
    def __init__(self, host: str, port: int) -> None:
        self._address = host, port
        self._greeting = secrets.token_bytes(SECRET_BYTES)
        self._keys = {r: secrets.token_bytes(SECRET_BYTES) for r in (Right.READ, Right.WRITE)}
        self._handshakes: dict[asyncio.Task[None], None] = {}  # the oldest first
        self._open: set[_DataConnection] = set()
        self._port = self._grpc_port = 0

    def __len__(self) -> int:
        return len(self._open)

    def offer(self, right: Right) -> pb.LineOffer:
        return pb.LineOffer(
            port=self._port,
            grpc_port=self._grpc_port,
            greeting=self._greeting,
            key=self._keys[right],
        )

    def listen(self, serve: Serve, grpc_port: int) -> "asyncio.Task[None]":
        """Cancelling the task ends the data connections."""
        listener = _listener(*self._address)
        self._port, self._grpc_port = listener.getsockname()[1], grpc_port
        return asyncio.create_task(self._accept(listener, serve))

    async def _accept(self, listener: socket.socket, serve: Serve) -> None:
        loop = asyncio.get_running_loop()
        try:
            while True:
                try:
                    connection, _ = await loop.sock_accept(listener)
                except OSError:  # out of descriptors, say. Meanwhile gRPC serves.
                    await asyncio.sleep(0.1)
                    continue
                self._begin(connection, serve)
                await asyncio.sleep(0)  # or a stream of connections would keep all else waiting
        finally:
            listener.close()
            for accepted in list(self._open):
                accepted.close()
            for handshake in self._handshakes:
                handshake.cancel()

    def _begin(self, connection: socket.socket, serve: Serve) -> None:
        if len(self._handshakes) >= _MOST_HANDSHAKES:
            del self._handshakes[oldest := next(iter(self._handshakes))]
            oldest.cancel()
        handshake = asyncio.create_task(self._admit(connection, serve))
        self._handshakes[handshake] = None
        handshake.add_done_callback(lambda done: self._handshakes.pop(done, None))

    async def _admit(self, connection: socket.socket, serve: Serve) -> None:
        with connection, suppress(OSError, asyncio.TimeoutError):
            key = await asyncio.wait_for(self._ask_for_key(connection), _HANDSHAKE_SECONDS)
            for right, known in self._keys.items():
                if hmac.compare_digest(key, known):
                    _DataConnection(connection.dup(), right, serve, self._open)

    async def _ask_for_key(self, connection: socket.socket) -> bytes:
        loop, key = asyncio.get_running_loop(), b""
        await loop.sock_sendall(connection, self._greeting)
        while len(key) < SECRET_BYTES:
            if not (more := await loop.sock_recv(connection, SECRET_BYTES - len(key))):
                break
            key += more
        return key


def _listener(host: str, port: int) -> socket.socket:
    ip = host.strip("[]")
    if everywhere := ip in ("0.0.0.0", "::"):  # for gRPC, either means both kinds of address
        ip = "::" if socket.has_dualstack_ipv6() else "0.0.0.0"
    family = socket.AF_INET6 if ":" in ip else socket.AF_INET
    try:
        listener = socket.create_server(
            (ip, port), family=family, backlog=1024, dualstack_ipv6=everywhere and ":" in ip
        )
    except OSError as error:
        raise OSError(
            f"Cannot listen for data connections on {host}:{port}: "
            f"{os.strerror(error.errno or 0)}. Choose another --line-port."
        ) from None
    listener.setblocking(False)
    return listener


class _DataConnection:
    def __init__(
        self,
        connection: socket.socket,
        right: Right,
        serve: Serve,
        all_open: set["_DataConnection"],
    ) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEPALIVE.items():
            connection.setsockopt(socket.IPPROTO_TCP, option, value)
        self._socket, self._right, self._serve, self._all = connection, right, serve, all_open
        self._loop, self._reader = asyncio.get_running_loop(), _native.FrameReader()
        self._requests: dict[int, asyncio.Task[None]] = {}
        self._unsent: deque[list[memoryview]] = deque()
        self._all.add(self)
        self._loop.add_reader(connection.fileno(), self._read)

    def close(self) -> None:
        self._all.remove(self)
        self._loop.remove_reader(self._socket.fileno())
        self._loop.remove_writer(self._socket.fileno())
        self._socket.close()
        self._unsent.clear()
        for request in self._requests.values():
            request.cancel()

    def _read(self) -> None:
        try:
            frame = self._reader.read(self._socket.fileno())
        except (ServerUnavailableError, MemoryError):
            return self.close()
        if frame is None:
            return
        number, kind, message = frame
        if kind not in _METHODS or number in self._requests:
            return self.close()
        self._requests[number] = self._loop.create_task(self._answer(number, kind, message))

    async def _answer(self, number: int, kind: int, message: bytes) -> None:
        try:
            answer = await self._serve(_METHODS[kind], self._right, message)
        finally:
            del self._requests[number]
        if self not in self._all:
            return
        header = HEADER.pack(number, DECLINED if answer is None else ANSWER, len(answer or b""))
        self._unsent.append([memoryview(part) for part in (header, answer) if part])
        if len(self._unsent) == 1 and not self._send():
            # A client that does not take its answers is not asked for more requests.
            self._loop.remove_reader(self._socket.fileno())
            self._loop.add_writer(self._socket.fileno(), self._resume)

    def _resume(self) -> None:
        if self._send() and self in self._all:
            self._loop.remove_writer(self._socket.fileno())
            self._loop.add_reader(self._socket.fileno(), self._read)

    def _send(self) -> bool:
        """Whether nothing is left to send."""
        while self._unsent:
            parts = self._unsent[0]
            try:
                sent = self._socket.sendmsg(parts)
            except BlockingIOError:
                return False
            except OSError:
                self.close()
                break
            while parts and sent >= len(parts[0]):
                sent -= len(parts.pop(0))
            if parts:
                parts[0] = parts[0][sent:]
                return False
            self._unsent.popleft()
        return True
