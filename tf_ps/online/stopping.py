"""SIGTERM as a request to stop where the job can resume."""

import logging
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

logger = logging.getLogger("tf_ps")


@contextmanager
def on_sigterm(stopping: threading.Event) -> Iterator[None]:
    """The first sets `stopping`, and a second exits at once."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    signals: list[int] = []

    def handle(number: int, _: object) -> None:
        if signals:
            sys.exit(128 + number)
        signals.append(number)
        # In a thread: the interrupted code may hold the locks that these two need.
        threading.Thread(target=stop).start()

    def stop() -> None:
        stopping.set()
        logger.warning("Stopping at the end of this pass. Another SIGTERM stops at once.")

    before = signal.signal(signal.SIGTERM, handle)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL if before is None else before)
