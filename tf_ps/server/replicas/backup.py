"""A copy that follows its primary."""

import logging
import threading
from collections.abc import Iterator

from tf_ps import _native
from tf_ps.errors import ServerUnavailableError, TableError
from tf_ps.protos import replication_pb2 as rb
from tf_ps.server.replicas.copies import Copy

logger = logging.getLogger("tf_ps")


class Backup:
    """It lasts as long as one stream does."""

    def __init__(self, copy: Copy, follower: _native.Follower, hello: rb.Hello) -> None:
        self._copy, self._follower, self._hello = copy, follower, hello
        self._thread = threading.Thread(target=self._run, name="tf_ps_backup", daemon=True)
        self._thread.start()

    @property
    def has_ended(self) -> bool:
        return not self._thread.is_alive()

    def close(self) -> float:
        """Returns the seconds for which the primary may still rely on it."""
        self._follower.close()
        self._thread.join()
        return self._follower.lease_left

    def _run(self) -> None:
        try:
            frames = self._snapshot_frames()
            if not self._copy.is_whole:
                with self._copy.journal.receiving() as take:
                    while not take(*next(frames)):
                        pass
                self._copy.keep(self._hello.copy.id)
            next(frames)
            raise ValueError("A snapshot has come for a copy that is whole.")
        except ServerUnavailableError:
            pass
        # RuntimeError: the thread that writes the snapshot could not start.
        except (TableError, OSError, ValueError, RuntimeError) as error:
            fields = {"event": "backup_failed", "partition": self._hello.partition}
            logger.error(
                "Cannot back up partition %d: %s", self._hello.partition, error, extra=fields
            )
        finally:
            self._follower.close()

    def _snapshot_frames(self) -> Iterator[tuple[int, list[bytes]]]:
        """Makes the changes that come between them."""
        copy, journal = self._copy, self._copy.journal
        while shipment := self._follower.next(journal.native, copy.is_whole):
            is_of_snapshot, position, parts = shipment
            if is_of_snapshot:
                yield position, parts
            else:
                journal.follow(position, parts)
        raise ServerUnavailableError("The stream has ended.")
