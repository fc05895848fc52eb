"""Carries the native client's pulls, pushes and bundles over grpcio."""

import threading
from collections.abc import Sequence

from tf_ps import _native
from tf_ps.client.peer import Peer, fail
from tf_ps.client.routes import Routes
from tf_ps.client.waiting import Watch
from tf_ps.errors import ServerUnavailableError, UnknownCallError
from tf_ps.rpc.credentials import Credentials

_THREADS_PER_SERVER = 24


class RpcThreads:
    """Threads that each block on one gRPC call.

    One more starts whenever none is idle. Blocking calls cost grpcio less than futures do,
    for which it starts a thread each time.
    """

    def __init__(
        self,
        addresses: Sequence[str],
        timeout: float,
        credentials: Credentials,
        routes: Routes | None,
    ) -> None:
        self.channel = channel = _native.Channel(len(addresses))
        self.peers = peers = [
            Peer(address, timeout, credentials, channel, server, routes)
            for server, address in enumerate(addresses)
        ]
        self._lock = threading.Lock()
        self._threads: list[threading.Thread] = []
        self._idle = 0
        self._closed = False
        self._watch = Watch([peer.waits for peer in peers], self.channel.interrupt)
        if routes:
            routes.follow(
                lambda partition, address: peers[partition].move_to(address),
                lambda: any(peer.waits.is_refused or peer.waits.is_stalled for peer in peers),
            )
        with self._lock:
            self._start_thread()

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self._watch.close()
        self.channel.close()
        for peer in self.peers:
            peer.close()
        for thread in self._threads:
            thread.join()

    def _start_thread(self) -> None:
        thread = threading.Thread(target=self._work, name="tf_ps_rpc", daemon=True)
        try:
            thread.start()
        except RuntimeError:  # the interpreter is exiting; the threads that exist finish the queue
            return
        self._threads.append(thread)
        self._idle += 1

    def _work(self) -> None:
        while (rpc := self.channel.take()) is not None:
            with self._lock:
                self._idle -= 1
                room = len(self._threads) < _THREADS_PER_SERVER * len(self.peers)
                if self._idle == 0 and room and not self._closed:
                    self._start_thread()
            _make_call(self.peers[rpc.server], rpc)
            del rpc  # or its megabytes stay while this thread waits
            with self._lock:
                self._idle += 1


def _make_call(peer: Peer, rpc: _native.Rpc) -> None:
    try:
        if rpc.method == "Bundle":
            _send_bundle(peer, rpc)
        else:
            peer.carry(rpc)
    except Exception as error:
        fail(rpc, error)
    else:
        peer.open_data_connection_if_due()


def _send_bundle(peer: Peer, bundle: _native.Rpc) -> None:
    try:
        return peer.carry(bundle)
    except UnknownCallError:
        pass
    # An older server has taken its place. In the queue these could be left without a thread, by
    # later requests that wait for them.
    for item, *_ in bundle.items():
        try:
            peer.carry(item)
        except ServerUnavailableError:  # the others need not time out too
            raise
        except Exception as error:
            fail(item, error)
        bundle.remove(item)
