"""How a job's processes wait for each other, through values that they post on its servers."""

import itertools
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from tf_ps.errors import TableError
from tf_ps.jobs.membership import Membership
from tf_ps.protos import meeting_pb2 as pb

logger = logging.getLogger("tf_ps")

_EXCHANGED_AT_ONCE = 8 << 20  # by each worker
_SAY_SO_AFTER = 30.0
_STATES = {
    pb.Presence.ABSENT: "has not joined",
    pb.Presence.PRESENT: "is running",
    pb.Presence.LOST: "was lost",
    pb.Presence.FINISHED: "has finished",
    pb.Presence.FAILED: "has failed",
}
_GONE = (pb.Presence.LOST, pb.Presence.FINISHED, pb.Presence.FAILED)


class Meetings:
    """One member's side. `Job` documents the calls. A `limit` is in seconds."""

    def __init__(self, membership: Membership, index: int, workers: int) -> None:
        self._membership, self._index, self._workers = membership, index, workers
        self._rounds: Counter[str] = Counter()
        self._posted: dict[str, list[str]] = {}  # by the name of the thread

    def gather(self, name: str, value: bytes, limit: float, survivors: bool) -> list[bytes]:
        self._rounds[name] += 1
        keys = [f"meet/{name}/{self._rounds[name]}/{index}" for index in range(self._workers)]
        mine = {keys[self._index]: value}
        found = self._await(
            name, dict(zip(keys, range(self._workers), strict=True)), mine, limit, survivors
        )
        # All have come this far, so none still needs what was posted before.
        thread = threading.current_thread().name
        if thread in self._posted:
            self._membership.post({}, withdrawn=self._posted[thread])
        self._posted[thread] = list(mine)
        return [found[key] for key in keys if key in found]

    def exchange(
        self, name: str, values: Sequence[bytes], servers: int, meet: Callable[[bytes], list[bytes]]
    ) -> list[bytes]:
        """`meet` gathers under `name`, so each piece has a round, and a mailbox, of its own."""
        others = [index for index in range(self._workers) if index != self._index]
        size = _EXCHANGED_AT_ONCE // self._workers
        received: dict[int, list[bytes]] = {index: [] for index in others}
        for start in itertools.count(0, size):
            box = f"mail/{name}/{self._rounds[name]}"
            for to in others:
                piece = values[to][start : start + size]
                self._membership.post({f"{box}/{self._index}/{to}": piece}, server=to % servers)
            has_more = any(len(values[to]) > start + size for to in others)
            more = meet(b"more" * has_more)
            self._membership.forget([f"{box}/{self._index}/{to}" for to in others])
            keys = [f"{box}/{sender}/{self._index}" for sender in others]
            seen = self._membership.look(keys, server=self._index % servers)
            if seen.missing:
                raise TableError(
                    f"A server restarted during '{name}', and lost what was on its way."
                )
            self._membership.post({}, withdrawn=keys, server=self._index % servers)
            for sender, key in zip(others, keys, strict=True):
                received[sender].append(seen.values[key])
            if not any(more):
                break
        return [
            values[i] if i == self._index else b"".join(received.pop(i))
            for i in range(self._workers)
        ]

    def announce(self, name: str, value: bytes) -> None:
        self._membership.post({f"said/{name}": value})

    def wait_for(self, name: str, sender: int | None, limit: float) -> bytes:
        key = f"said/{name}"
        return self._await(name, {key: sender}, {}, limit, False)[key]

    def _await(
        self,
        name: str,
        senders: dict[str, Any],
        mine: dict[str, bytes],
        limit: float,
        survivors: bool,
    ) -> dict[str, bytes]:
        """The values of the keys in `senders`, each of which names the member that will post it."""
        start, said = time.monotonic(), False
        while True:
            if mine:  # each time, since a server that restarts forgets it
                self._membership.post(mine)
            seconds = min(1.0, max(start + limit - time.monotonic(), 0.001))
            seen = self._membership.look(list(senders), seconds, survivors, rests=is_main_thread())
            if not (missing := [senders[key] for key in seen.missing]):
                return dict(seen.values)
            known = [index for index in missing if index is not None]
            gone = [index for index in known if seen.roster[index].state in _GONE]
            who = ", ".join(self._describe(index, seen.roster[index]) for index in known)
            if survivors and len(gone) == len(missing):
                logger.warning("Going on from '%s' without %s.", name, who)
                return dict(seen.values)
            waited = time.monotonic() - start
            if (gone and not survivors) or waited >= limit:
                cause = f"Missing: {who}." if who else "It was never announced."
                raise TableError(f"Gave up waiting at '{name}' after {waited:.0f} s. {cause}")
            if waited > _SAY_SO_AFTER and not said:
                logger.warning("Waiting at '%s' for %s.", name, who or "its announcement")
                said = True

    def _describe(self, member: int, presence: pb.Presence) -> str:
        heter = member - self._workers
        who = f"worker {member}" if heter < 0 else f"heterogeneous worker {heter}"
        return f"{who} (which {_STATES[presence.state]})"


def is_main_thread() -> bool:
    """Another thread's barrier must not disturb the main one's training."""
    return threading.current_thread() is threading.main_thread()
