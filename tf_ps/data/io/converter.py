"""Streams a file through the user's own command."""

import contextlib
import os
import queue
import shutil
import signal
import subprocess
import threading
from collections.abc import Callable, Generator

from tf_ps.data.io.shutdown import kill_at_exit

_CHUNK = 1 << 20
_CHUNKS_AHEAD = 8
_STDERR_KEPT = 2000
# What a shell reports when a later command of a pipeline, such as `head`, has had enough.
_PIPE_CLOSED = 128 + signal.SIGPIPE


class Converter:
    """A running `command`, which gets `chunks` on its standard input and never the file's name."""

    def __init__(self, command: str, chunks: Generator[bytes, None, None], file: str) -> None:
        self._command, self._file = command, file
        # Without pipefail, `broken | cat` would look like an empty file.
        bash = shutil.which("bash")
        self._process = subprocess.Popen(
            [bash, "-o", "pipefail", "-c", command] if bash else ["/bin/sh", "-c", command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        self._output: queue.Queue[bytes] = queue.Queue(_CHUNKS_AHEAD)
        self._stderr = b""
        self._input_error: Exception | None = None
        self._closed = False
        self._feeder = _start(lambda: self._feed(chunks))
        self._stderr_reader = _start(self._keep_end_of_stderr)
        _start(self._collect_output)
        kill_at_exit(self)

    def output(self) -> Generator[bytes, None, None]:
        while chunk := self._output.get():
            yield chunk
        status = self._process.wait()
        self._feeder.join()
        if self._input_error is not None:
            raise self._input_error
        if status not in (0, _PIPE_CLOSED):
            self._stderr_reader.join(timeout=5)
            ending = f"status {status}" if status > 0 else f"signal {-status}"
            said = self._stderr.decode(errors="replace").strip()
            raise OSError(
                f"{self._file}: the pipe command `{self._command}` failed with {ending}."
                + (f" Its standard error ends:\n{said}" if said else "")
            )

    def kill(self) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        self._closed = True
        self.kill()
        self._process.wait()
        with contextlib.suppress(queue.Empty):
            while True:
                self._output.get_nowait()

    def _feed(self, chunks: Generator[bytes, None, None]) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError), self._process.stdin as stdin:
            try:
                with contextlib.closing(chunks):
                    for chunk in chunks:
                        stdin.write(chunk)
            except BrokenPipeError:
                raise
            except Exception as error:
                self._input_error = error

    def _collect_output(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as stdout:
            while not self._closed and (chunk := stdout.read(_CHUNK)):
                self._output.put(chunk)
        self._output.put(b"")

    def _keep_end_of_stderr(self) -> None:
        assert self._process.stderr is not None
        with self._process.stderr as stderr:
            while chunk := os.read(stderr.fileno(), 1 << 16):
                self._stderr = (self._stderr + chunk)[-_STDERR_KEPT:]


def _start(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, name="tf_ps converter", daemon=True)
    thread.start()
    return thread
