"""Server processes on this machine that end with the process that started them."""

import logging
import os
import select
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from tf_ps.errors import TableError

if TYPE_CHECKING:
    from tf_ps.placement.local_etcd import LocalEtcd

logger = logging.getLogger("tf_ps")

_START_SECONDS, _STOP_SECONDS, _GLANCE = 120, 10, 0.05
FAILED_STARTS = 3  # in a row, after which a server that ends by itself is given up
# They are on loopback, and their client expects no TLS.
_NOT_INHERITED = ("TF_PS_TLS_CERT", "TF_PS_TLS_KEY", "TF_PS_READ_TOKEN", "TF_PS_READ_TOKEN_FILE")

Process = subprocess.Popen[str]


def data_dir_of(parent: str | os.PathLike[str], server: int) -> str:
    return os.path.join(parent, f"server-{server}")


class ServerProcesses:
    """With `data_dir` they keep journals under it. With that or `etcd`, one that dies is restarted.

    Each has a number, which names it and its folder, and which outlasts the removal of others.
    """

    def __init__(
        self,
        servers: int | Sequence[int],
        arguments: Sequence[str] = (),
        data_dir: str | os.PathLike[str] | None = None,
        etcd: "LocalEtcd | None" = None,
    ) -> None:
        """`servers` is how many, or their numbers."""
        self._owner, self._arguments, self._etcd = os.getpid(), arguments, etcd
        self._data_dir = None if data_dir is None else os.path.abspath(os.path.expanduser(data_dir))
        self._lock, self._stopped = threading.Lock(), threading.Event()
        self._processes: dict[int, Process] = {}
        self._addresses: dict[int, str] = {}
        self.given_up = False
        self.add(*(range(servers) if isinstance(servers, int) else servers))

    @property
    def numbers(self) -> list[int]:
        return list(self._processes)

    @property
    def processes(self) -> list[Process]:
        return list(self._processes.values())

    @property
    def addresses(self) -> list[str]:
        return list(self._addresses.values())

    def add(self, *numbers: int) -> None:
        try:
            for number in numbers:
                self._processes[number] = self._start(number, "127.0.0.1:0")
            for number in numbers:
                self._addresses[number] = self._await_address(self._processes[number])
        except BaseException:
            self.remove(*numbers)
            raise
        for number in numbers if self._data_dir or self._etcd else ():
            threading.Thread(
                target=self._keep, args=[number], name="tf_ps_keep", daemon=True
            ).start()

    def remove(self, *numbers: int) -> None:
        with self._lock:
            going = [self._processes.pop(number) for number in numbers if number in self._processes]
            self._addresses = {n: each for n, each in self._addresses.items() if n not in numbers}
        _end(going)

    def stop(self) -> None:
        if os.getpid() == self._owner:
            with self._lock:
                self._stopped.set()
            _end(self.processes)

    def _start(self, number: int, address: str) -> Process:
        flags = [f"--listen={address}", "--quiet", f"--parent-pid={self._owner}"]
        environment = {name: v for name, v in os.environ.items() if name not in _NOT_INHERITED}
        if self._data_dir:
            flags.append(f"--data-dir={data_dir_of(self._data_dir, number)}")
        if self._etcd:
            flags += self._etcd.flags_of(number)
            environment |= self._etcd.environment
        return subprocess.Popen(
            [sys.executable, "-m", "tf_ps", "server", *flags, *self._arguments],
            env=environment,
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

    def _keep(self, number: int) -> None:
        failures, address = 0, self._addresses[number]
        while not self._stopped.wait(_GLANCE) and failures < FAILED_STARTS:
            with self._lock:
                if (ended := self._processes.get(number)) is None:
                    return
                if (status := ended.poll()) is None or self._stopped.is_set():
                    continue
                logger.warning("The table server at %s ended (%d). Restarting it.", address, status)
                process = self._processes[number] = self._start(number, address)
            assert ended.stdout
            ended.stdout.close()
            with suppress(TableError, ValueError):  # ValueError: `stop` has closed the pipe
                self._await_address(process)
                failures = 0
                continue
            failures += process.wait() > 0
        self.given_up = True


def _end(processes: Sequence[Process]) -> None:
    for process in processes:
        process.terminate()
    for process in processes:
        try:
            process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
        if process.stdout:
            process.stdout.close()
