"""One trainer at a time for an output."""

import fcntl
import json
import logging
import math
import os
import secrets
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from tf_ps._periodic import Periodic
from tf_ps.errors import TableError
from tf_ps.jobs.job import Job
from tf_ps.releases.donefiles import FILES, LOCK_FILE, Donefiles
from tf_ps.releases.store import Store
from tf_ps.storage import locks
from tf_ps.storage.json_text import parse_json

logger = logging.getLogger("tf_ps")

LEASE_SECONDS = 30.0
_MAX_BYTES = 4096
_RENEWALS = 10  # within one lease


@contextmanager
def owning(output: Store, job: Job) -> Iterator[Donefiles]:
    """Returns on every worker once the chief holds the output's lock.

    The donefiles' `output` changes nothing once that lock is lost.
    """
    if job.role == "evaluator":
        raise ValueError("An online job has no evaluator: its workers score each pass.")
    if job.rejoined:
        raise ValueError(
            "A worker cannot rejoin an online job in the middle of a pass. Start all of them "
            "again, and they resume from the last checkpoint."
        )
    with ExitStack() as stack:
        job.restart_together()
        if job.is_chief:
            output = output.guarded(stack.enter_context(locked(output)))
        if job.role == "worker":
            job.barrier("online lock", timeout=math.inf)
        yield Donefiles(output)


@contextmanager
def locked(store: Store) -> Iterator[Callable[[], None]]:
    """Gives a check that raises if another trainer has taken over since."""
    claim = _Claim(store)
    with ExitStack() as stack:
        if not (store.is_local and (check := stack.enter_context(_file_lock(store, claim)))):
            stack.enter_context(_Lease(store, claim))
            check = claim.check
        # A trainer that stalled after its last check can then no longer put its draft in place.
        store.guarded(check).delete_drafts("", {LOCK_FILE, *FILES.values()}.__contains__)
        check()
        yield check


class _Claim:
    """What the holder keeps in the file."""

    def __init__(self, store: Store) -> None:
        self._store, self._token = store, secrets.token_hex(8)

    def text(self) -> bytes:
        me = f"process {os.getpid()} on {socket.gethostname()}"
        fields = {"holder": me, "token": self._token, "renewal": secrets.token_hex(4)}
        return json.dumps(fields).encode()

    def check(self) -> None:
        if _field(self._store, "token") != self._token:
            raise _refusal(self._store)


@contextmanager
def _file_lock(store: Store, claim: _Claim) -> Iterator[Callable[[], None] | None]:
    """Gives its check, or None where the file system has no locks."""
    path, text = store.path(LOCK_FILE), claim.text()
    os.makedirs(store.root, exist_ok=True)
    with ExitStack() as stack:
        try:
            held = stack.enter_context(
                locks.holding(path, fcntl.LOCK_EX | fcntl.LOCK_NB, create=True)
            )
        except BlockingIOError:
            raise _refusal(store) from None
        if held is None:
            stack.close()
            yield None
            return

        def check() -> None:
            """The file may have been deleted, or the lock may not reach other hosts."""
            # Opening it refreshes NFS's cache, but SMB lets only the lock's descriptor read.
            with suppress(FileNotFoundError), open(path, "rb") as now:
                is_same = os.path.sameopenfile(now.fileno(), held)
                if is_same and os.pread(held, _MAX_BYTES, 0) == text:
                    return
            raise _refusal(store)

        os.ftruncate(held, 0)
        os.pwrite(held, text, 0)
        os.fsync(held)
        yield check


def _field(store: Store, name: str) -> str | None:
    with suppress(ValueError, AttributeError):
        return parse_json(store.read(LOCK_FILE, _MAX_BYTES)).get(name)
    return None


def _refusal(store: Store) -> TableError:
    return TableError(
        f"Another trainer ({_field(store, 'holder') or 'unknown'}) is writing to {store.root}. "
        "Stop it, or choose another output."
    )


class _Lease:
    """A file that its holder keeps changing. No clocks are compared.

    pyarrow has no conditional write. So of two trainers that start together the later write wins,
    and the other finds that out after a pause, and before each change that it would make.
    """

    def __init__(self, store: Store, claim: _Claim) -> None:
        self._store, self._claim, self._held = store, claim, store.guarded(claim.check)
        self._beat = LEASE_SECONDS / _RENEWALS
        self._renewer = Periodic("tf_ps lease", self._beat, self._renew)

    def __enter__(self) -> None:
        found = self._store.read(LOCK_FILE, _MAX_BYTES)

        def is_still_there() -> bool:
            if (now := self._store.read(LOCK_FILE, _MAX_BYTES)) not in (found, b""):
                raise _refusal(self._store)
            return bool(now)

        if found:
            logger.info("Watching the last trainer's lease for %g s.", LEASE_SECONDS)
            for _ in range(_RENEWALS):
                time.sleep(self._beat)
                if not is_still_there():
                    break
        self._store.guarded(is_still_there).write(LOCK_FILE, self._claim.text())
        time.sleep(self._beat)
        self._claim.check()
        self._renewer.start()

    def __exit__(self, *_: object) -> None:
        self._renewer.close()
        with suppress(OSError, TableError):
            self._held.delete(LOCK_FILE)

    def _renew(self) -> None:
        with suppress(OSError, TableError):  # the claim's check tells the trainer
            self._held.write(LOCK_FILE, self._claim.text())
