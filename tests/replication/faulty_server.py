"""`tf-ps`, but a server kills itself at the phase of a move that the file DIE_AT names.

With NO_FENCE, a primary that no longer hears its backup goes on without asking etcd.
"""

import os
import signal
import threading
from contextlib import suppress
from pathlib import Path

from tests.jobs import wait_until
from tf_ps.cli.main import main
from tf_ps.server.replicas import primary as primaries
from tf_ps.server.replicas.copies import Copy
from tf_ps.server.replicas.election import Election
from tf_ps.server.replicas.primary import Primary
from tf_ps.server.wal.snapshot import Snapshot, SnapshotReader

PHASES = (
    *("sending", "receiving", "before adding", "after adding", "election opened", "fenced"),
    *("elected", "before dropping", "discarding"),
)


def reach(phase):
    trigger = Path(os.environ["DIE_AT"], phase)
    with suppress(FileNotFoundError):
        trigger.rename(trigger.with_name(f"died-{os.getpid()}"))  # so only one server does
        os.kill(os.getpid(), signal.SIGKILL)


def around(owner, name, before=lambda *_: None, after=lambda *_: None):
    original = getattr(owner, name)

    def patched(*arguments):
        before(*arguments)
        result = original(*arguments)
        after(*arguments)
        return result

    setattr(owner, name, patched)


def midway(phase, thread):
    def check(_, number):
        if threading.current_thread().name == thread and number == 30:
            reach(phase)

    return check


def hang_disk(primary, _):
    """Its journal becomes a pipe that nobody reads."""
    with suppress(FileNotFoundError):
        Path(os.environ["DIE_AT"], "disk hangs").unlink()
        primaries.MOST_SILENCE, journal = 0.5, primary._copy.journal.native
        with journal.write_lock:
            journal.switch_to(os.pipe()[1], journal.position)
            threading.Thread(target=journal.write, args=[[b"", bytes(1 << 20)]]).start()
            wait_until(lambda: journal.seconds_in_write > 0.5)


def install():
    def is_adding(group, in_sync):
        return len(in_sync) > len(group.in_sync)

    def before_swap(_, group, in_sync):
        reach("before adding" if is_adding(group, in_sync) else "before dropping")

    def taken(reader, *_):
        reader.count = getattr(reader, "count", 0) + 1
        midway("receiving", "tf_ps_backup")(reader, reader.count)

    sending = midway("sending", "tf_ps_copying")
    around(Snapshot, "_piece", lambda snapshot, copy, table, shard: sending(snapshot, shard))
    around(SnapshotReader, "take", taken)
    around(Primary, "_swap", before_swap, lambda _, *a: is_adding(*a) and reach("after adding"))
    around(Election, "_fence", lambda *_: reach("election opened"), lambda *_: reach("fenced"))
    around(Primary, "__init__", lambda *_: reach("elected"))
    around(Copy, "discard", lambda *_: reach("discarding"))
    around(Primary, "maintain", hang_disk)
    if os.environ.get("NO_FENCE"):
        swap = Primary._swap
        Primary._swap = lambda self, *a: swap(self, *a) if is_adding(*a) else True


if __name__ == "__main__":
    install()
    main()
