"""One trainer at a time for an output."""

import fcntl
import json
import logging
import math
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from tf_ps.cluster.job import Job
from tf_ps.errors import TableError
from tf_ps.online.donefiles import Donefiles
from tf_ps.online.store import Store

logger = logging.getLogger("tf_ps")

LEASE_SECONDS = 30.0
_FILE = ".trainer"
_RENEWALS = 10  # within one lease


@contextmanager
def owning(output: Store, job: Job) -> Iterator[Donefiles]:
    """Returns on every worker once the chief holds the output's lock."""
    if job.role != "worker" or job.heter_workers:
        raise ValueError(
            "An online job has workers and servers only, and no heterogeneous workers."
        )
    if job.rejoined:
        raise ValueError(
            "A worker cannot rejoin an online job in the middle of a pass. Start all of them "
            "again, and they resume from the last checkpoint."
        )
    with ExitStack() as stack:
        job.restart_together()
        done = (
            Donefiles(output, stack.enter_context(locked(output)))
            if job.is_chief
            else Donefiles(output)
        )
        job.barrier("online lock", timeout=math.inf)
        yield done


@contextmanager
def locked(store: Store) -> Iterator[Callable[[], None]]:
    """Gives a check that raises if another trainer has taken over since."""
    me = f"process {os.getpid()} on {socket.gethostname()}"
    if store.is_local:
        os.makedirs(store.root, exist_ok=True)
        with open(store.path(_FILE), "a+") as file:
            if _flock(store, file.fileno()):
                file.truncate(0)
                print(json.dumps({"holder": me}), file=file, flush=True)
                yield lambda: None
                return
    with _Lease(store, me) as lease:
        yield lease.check


def _flock(store: Store, descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise _refusal(store) from None
    except OSError:  # some network file systems have no locks
        return False
    return True


def _field(store: Store, name: str) -> str | None:
    with suppress(ValueError, AttributeError):
        return json.loads(store.read(_FILE)).get(name)
    return None


def _refusal(store: Store) -> TableError:
    return TableError(
        f"Another trainer ({_field(store, 'holder') or 'unknown'}) is writing to {store.root}. "
        "Stop it, or choose another output."
    )


class _Lease:
    """A file that its holder keeps changing. No clocks are compared.

    pyarrow has no conditional write. So of two trainers that start together the later write wins,
    and the other finds that out after a pause, and before each line that it would record.
    """

    def __init__(self, store: Store, me: str) -> None:
        self._store, self._me, self._token = store, me, secrets.token_hex(8)
        self._beat, self._ended = LEASE_SECONDS / _RENEWALS, threading.Event()
        self._renewer = threading.Thread(target=self._renew, name="tf_ps lease", daemon=True)

    def __enter__(self) -> "_Lease":
        if found := self._store.read(_FILE):
            logger.info("Watching the last trainer's lease for %g s.", LEASE_SECONDS)
            for _ in range(_RENEWALS):
                time.sleep(self._beat)
                if not (now := self._store.read(_FILE)):
                    break
                if now != found:
                    raise _refusal(self._store)
        self._write()
        time.sleep(self._beat)
        self.check()
        self._renewer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._renewer.join()
        with suppress(OSError, TableError):
            self.check()
            self._store.delete(_FILE)

    def check(self) -> None:
        if _field(self._store, "token") != self._token:
            raise _refusal(self._store)

    def _write(self) -> None:
        fields = {"holder": self._me, "token": self._token, "renewal": secrets.token_hex(4)}
        self._store.write(_FILE, json.dumps(fields).encode())

    def _renew(self) -> None:
        while not self._ended.wait(self._beat):
            with suppress(OSError, TableError):  # `check` tells the trainer
                self.check()
                self._write()
