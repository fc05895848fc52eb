"""Work that a background thread repeats."""

import threading
from collections.abc import Callable


class Periodic:
    """Calls `work` after each pause of `seconds`, or of as many as its last call returned."""

    def __init__(self, name: str, seconds: float, work: Callable[[], float | None]) -> None:
        self._stopped = threading.Event()
        self._thread = threading.Thread(None, self._run, name, (seconds, work), daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """No further call begins. `work` itself may stop it."""
        self._stopped.set()

    def close(self) -> None:
        """Stops it, and waits for a call that is under way."""
        self.stop()
        if self._thread.is_alive():
            self._thread.join()

    def _run(self, seconds: float, work: Callable[[], float | None]) -> None:
        pause = seconds
        while not self._stopped.wait(pause):
            pause = work() or seconds
