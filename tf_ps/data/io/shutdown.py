"""Gets TensorFlow's threads out of our generators before the interpreter ends.

A thread that asks for the GIL after that never returns, and an iterator's destructor would wait
for it for ever.
"""

import atexit
import threading
import time
import weakref
from collections.abc import Generator, Iterable, Iterator
from typing import Protocol, TypeVar

T = TypeVar("T")

# TensorFlow returns to a generator at once unless its buffer is full, so this much rest is final.
_REST_SECONDS = 0.2
_LONGEST_WAIT_SECONDS = 30


class Process(Protocol):
    def kill(self) -> None: ...


_exiting = threading.Event()
_processes: "weakref.WeakSet[Process]" = weakref.WeakSet()
_working: set[object] = set()
_last_work = -_REST_SECONDS


def kill_at_exit(process: Process) -> None:
    """For a process that a generator may be waiting on."""
    _processes.add(process)


def until_exit(items: Iterable[T]) -> Generator[T, None, None]:
    """`items`, cut short when the program ends, which waits while one is being made."""
    global _last_work
    iterator: Iterator[T] = iter(items)
    token = object()
    while True:
        _working.add(token)
        try:
            if _exiting.is_set():
                return
            item = next(iterator)
        except StopIteration:
            return
        finally:
            _last_work = time.monotonic()
            _working.discard(token)
        yield item


@atexit.register
def _stop_reading() -> None:
    _exiting.set()
    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    while True:
        for process in list(_processes):
            process.kill()
        now = time.monotonic()
        if now > deadline or not (_working or now < _last_work + _REST_SECONDS):
            return
        time.sleep(0.01)
