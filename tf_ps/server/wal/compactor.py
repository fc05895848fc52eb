"""Decides when the journal is folded into a snapshot, on a thread of its own."""

import logging
import threading
from collections.abc import Callable

from tf_ps._periodic import Periodic
from tf_ps.errors import ServerUnavailableError

logger = logging.getLogger("tf_ps")

_GLANCE, _FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0, 60.0
# A longer journal takes less of the machine for snapshots, but more disk and a longer recovery.
JOURNAL_TO_ROWS = 2


class Compactor(Periodic):
    """It compacts when the journal has outgrown a multiple of the rows, or when most have gone.

    So a byte of journal costs a bounded share of a snapshot, and the directory follows the rows.
    """

    def __init__(
        self,
        compact: Callable[[], None],
        work: Callable[[], int],
        live_bytes: Callable[[], int],
        floor: int,
    ) -> None:
        """`work` gives that of a replay of the journal, in bytes or their worth."""
        super().__init__("tf_ps_compactor", _GLANCE, self._compact_if_due)
        self.state_bytes = 0  # of the snapshot: what is not rows, and so did not go with them
        self.snapshot_bytes = self.done = self.failed = 0
        self._compact, self._live_bytes, self._floor = compact, live_bytes, floor
        self._work, self._pause = work, 0.0
        self._compacting = threading.Lock()

    def compact_now(self) -> None:
        """Not content with one that is under way, which may have copied rows that have now gone."""
        with self._compacting:
            self._compact()
            self.done += 1

    def close(self) -> None:
        super().close()
        with self._compacting:  # waits for a client's purge
            pass

    def _is_due(self) -> bool:
        work, live = self._work(), self._live_bytes()
        shrunk = self.snapshot_bytes - self.state_bytes > 2 * live + self._floor
        return work > max(self._floor, JOURNAL_TO_ROWS * live) or (shrunk and work > 0)

    def _compact_if_due(self) -> float | None:
        """Returns a longer pause after each failure."""
        if not self._is_due():
            return None
        try:
            self.compact_now()
            self._pause = 0
        except ServerUnavailableError:  # the server is stopping
            self.stop()
        except Exception as error:
            self.failed += 1
            logger.warning(
                "No snapshot could be written, so the journal keeps growing: %s",
                error,
                exc_info=not isinstance(error, OSError),
                extra={"event": "snapshot_failed"},
            )
            self._pause = min(2 * self._pause or _FIRST_PAUSE, _LONGEST_PAUSE)
        return self._pause
