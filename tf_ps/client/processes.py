"""Server processes on this machine that end with the process that started them."""

import logging
import os
import select
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress

from tf_ps.errors import TableError

logger = logging.getLogger("tf_ps")

_START_SECONDS, _STOP_SECONDS, _GLANCE = 120, 10, 0.05
FAILED_STARTS = 3  # in a row, after which a server that ends by itself is given up
# They are on loopback, and their client expects no TLS.
_NOT_INHERITED = ("TF_PS_TLS_CERT", "TF_PS_TLS_KEY", "TF_PS_READ_TOKEN", "TF_PS_READ_TOKEN_FILE")

Process = subprocess.Popen[str]


def data_dir_of(parent: str | os.PathLike[str], server: int) -> str:
    return os.path.join(parent, f"server-{server}")


class ServerProcesses:
    """With `data_dir` they keep journals under it, and one that dies is started again."""

    def __init__(
        self,
        count: int,
        arguments: Sequence[str] = (),
        data_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        self._owner, self._arguments = os.getpid(), arguments
        self._data_dir = None if data_dir is None else os.path.abspath(os.path.expanduser(data_dir))
        self._lock, self._stopped = threading.Lock(), threading.Event()
        self.processes: list[Process] = []
        try:
            for index in range(count):
                self.processes.append(self._start(index, "127.0.0.1:0"))
            self.addresses = [self._await_address(process) for process in self.processes]
        except BaseException:
            self.stop()
            raise
        for index in range(count if self._data_dir else 0):
            threading.Thread(
                target=self._keep, args=[index], name="tf_ps_keep", daemon=True
            ).start()

    def stop(self) -> None:
        if os.getpid() != self._owner:
            return
        with self._lock:
            self._stopped.set()
        for process in self.processes:
            process.terminate()
        for process in self.processes:
            try:
                process.wait(_STOP_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
            if process.stdout:
                process.stdout.close()

    def _start(self, index: int, address: str) -> Process:
        flags = [f"--listen={address}", "--quiet", f"--parent-pid={self._owner}"]
        if self._data_dir:
            flags.append(f"--data-dir={data_dir_of(self._data_dir, index)}")
        return subprocess.Popen(
            [sys.executable, "-m", "tf_ps", "server", *flags, *self._arguments],
            env={name: value for name, value in os.environ.items() if name not in _NOT_INHERITED},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            text=True,
            # Ctrl-C then reaches the trainer alone, which stops its servers in order.
            start_new_session=True,
        )

    def _await_address(self, process: Process) -> str:
        assert process.stdout
        poller = select.poll()
        poller.register(process.stdout, select.POLLIN)
        limit = None if self._data_dir else 1000 * _START_SECONDS  # a recovery takes its time
        line = process.stdout.readline() if poller.poll(limit) else ""
        if not line.startswith("listening on "):
            raise TableError("A local table server did not start. Its message, if any, is above.")
        return line.split()[-1]

    def _keep(self, index: int) -> None:
        failures, address = 0, self.addresses[index]
        while not self._stopped.wait(_GLANCE) and failures < FAILED_STARTS:
            with self._lock:
                ended = self.processes[index]
                if (status := ended.poll()) is None or self._stopped.is_set():
                    continue
                logger.warning("The table server at %s ended (%d). Restarting it.", address, status)
                process = self.processes[index] = self._start(index, address)
            assert ended.stdout
            ended.stdout.close()
            with suppress(TableError, ValueError):  # ValueError: `stop` has closed the pipe
                self._await_address(process)
                failures = 0
                continue
            failures += process.wait() > 0
