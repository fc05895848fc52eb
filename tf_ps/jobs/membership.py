"""One process's membership of a job, at the coordinator on the job's servers."""

import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from tf_ps.client.connection import Connection, in_parallel, new_id
from tf_ps.errors import TableError
from tf_ps.protos import meeting_pb2 as pb


class Membership:
    def __init__(
        self, connection: Connection, job: str, index: int, count: int, unique: bool
    ) -> None:
        self._connection = connection
        self._member = pb.Member(job=job, index=index, count=count, instance=new_id())
        request = pb.JoinRequest(member=self._member, unique=unique)
        # One server first, or two processes with one index could each get in at some of them.
        self.rejoined: bool = connection.call(0, "Join", request).rejoined
        in_parallel(lambda i: connection.call(i, "Join", request), range(1, connection.servers))
        # For each server, to post again should it restart before the others have read them.
        self._posted: list[dict[str, bytes]] = [{} for _ in range(connection.servers)]
        self._left = threading.Event()
        for server in range(connection.servers):
            threading.Thread(
                target=self._stay, args=[server], name="tf_ps_job", daemon=True
            ).start()

    def post(
        self, values: Mapping[str, bytes], withdrawn: Sequence[str] = (), server: int = 0
    ) -> None:
        request = pb.PostRequest(member=self._member, values=values, withdrawn=withdrawn)
        for key in withdrawn:
            self._posted[server].pop(key, None)
        self._posted[server].update(values)
        self._connection.call(server, "Post", request)

    def forget(self, keys: Sequence[str]) -> None:
        """For values that their readers withdraw. They are not posted again."""
        for posted in self._posted:
            for key in keys:
                posted.pop(key, None)

    def look(
        self,
        keys: Sequence[str],
        seconds: float = 0,
        partial: bool = False,
        server: int = 0,
        rests: bool = False,
    ) -> pb.AwaitResponse:
        request = pb.AwaitRequest(
            member=self._member, keys=keys, seconds=seconds, partial=partial, rests=rests
        )
        return self._connection.call(server, "Await", request)

    def tick(
        self, name: str, kind: pb.TickRequest.Kind, clock: int = 0, max_staleness: int = 0
    ) -> pb.TickResponse:
        request = pb.TickRequest(
            member=self._member, name=name, kind=kind, clock=clock, lead=max_staleness
        )
        return self._connection.call(0, "Tick", request)

    def leave(self, failed: bool) -> None:
        self._left.set()
        request = pb.LeaveRequest(member=self._member, failed=failed)
        # Not in parallel: no thread can start while the interpreter exits.
        for server in range(self._connection.servers):
            self._connection.call(server, "Leave", request)

    def _stay(self, server: int) -> None:
        while not self._left.is_set():
            # ValueError: the channel was closed. Whatever else is wrong, the next call says so.
            with suppress(TableError, ValueError):
                for key, value in self._posted[server].copy().items():
                    request = pb.PostRequest(member=self._member, values={key: value})
                    self._connection.call(server, "Post", request)
                self._connection.call(server, "Stay", self._member)
            time.sleep(0.2)


def look_in(connection: Connection, job: str, keys: Sequence[str] = ()) -> pb.AwaitResponse:
    """What one who is no member can see of a job."""
    return connection.call(0, "Await", pb.AwaitRequest(member=pb.Member(job=job), keys=keys))
