"""Makes a call once, however often a client that missed the answer sends it again."""

import asyncio
from collections.abc import Callable

from tf_ps.server.limits import REMEMBERED_CALLS, keep_newest

# Larger answers are of calls that can safely be made again once the first has ended.
_LARGEST_KEPT = 1 << 10


class Repeats:
    def __init__(self) -> None:
        self.answers: dict[str, bytes] = {}
        self._under_way: dict[str, asyncio.Future[bytes]] = {}

    async def once(self, call_id: str, start: Callable[[], "asyncio.Future[bytes]"]) -> bytes:
        if not call_id:
            return await start()
        if call_id in self.answers:
            return self.answers[call_id]
        if call_id not in self._under_way:
            self._under_way[call_id] = start()
            self._under_way[call_id].add_done_callback(lambda _: self._end(call_id))
        return await asyncio.shield(self._under_way[call_id])

    def _end(self, call_id: str) -> None:
        call = self._under_way.pop(call_id)
        if not (call.cancelled() or call.exception()) and len(call.result()) <= _LARGEST_KEPT:
            keep_newest(self.answers, call_id, call.result(), REMEMBERED_CALLS)
