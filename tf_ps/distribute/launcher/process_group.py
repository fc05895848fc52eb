"""A command that runs on this machine, with everything that it starts."""

import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO

PYTHON = "<this Python>"  # in a command, for the interpreter of the machine that runs it

Line = tuple[int, bytes]  # the file descriptor that it was written to, and the text

_LONGEST_LINE, _WAITING_LINES = 1 << 16, 10_000
# Its input closes when its owner closes it or dies, by SIGKILL too.
_GUARD = 'read _; kill -s KILL -- "-$1" 2>/dev/null'


class ProcessGroup:
    def __init__(
        self, command: Sequence[str], environment: Mapping[str, str], capture: bool = True
    ) -> None:
        """Without `capture`, the output goes straight to this process's."""
        pipe = subprocess.PIPE if capture else None
        try:
            self._process = subprocess.Popen(
                [sys.executable if word == PYTHON else word for word in command],
                env={"PYTHONUNBUFFERED": "1", **os.environ, **environment},
                stdin=subprocess.DEVNULL,
                stdout=pipe,
                stderr=pipe,
                start_new_session=True,
            )
        except OSError as error:
            raise OSError(f"Cannot run {command[0]!r}: {error.strerror}.") from None
        self._guard = subprocess.Popen(
            ["sh", "-c", _GUARD, "guard", str(self._process.pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._lines: queue.Queue[Line] = queue.Queue(_WAITING_LINES)
        self._readers = [
            threading.Thread(target=self._read, args=(descriptor, stream), daemon=True)
            for descriptor, stream in ((1, self._process.stdout), (2, self._process.stderr))
            if stream
        ]
        for reader in self._readers:
            reader.start()

    def poll(self) -> tuple[list[Line], int | None]:
        """The new output, and the status as a shell gives it once the command has ended."""
        status, lines = self._process.poll(), []
        if status is not None:
            self.kill()  # what it left running
            deadline = time.monotonic() + 2
            # Not `join`: a reader may be waiting for room in the queue.
            while any(each.is_alive() for each in self._readers) and time.monotonic() < deadline:
                with suppress(queue.Empty):
                    lines.append(self._lines.get(timeout=0.01))
        lines += [self._lines.get() for _ in range(self._lines.qsize())]
        return lines, (128 - status if status and status < 0 else status)

    def terminate(self) -> None:
        if self._process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGTERM)

    def kill(self) -> None:
        assert self._guard.stdin
        self._guard.stdin.close()
        self._guard.wait()
        self._process.wait()

    def _read(self, descriptor: int, stream: IO[bytes]) -> None:
        with stream:
            while line := stream.readline(_LONGEST_LINE):
                self._lines.put((descriptor, line))
