"""Server processes on this machine that end with the process that started them."""

import os
import select
import subprocess
import sys
from collections.abc import Sequence

from tf_ps.errors import TableError

_START_SECONDS, _STOP_SECONDS = 120, 10


class ServerProcesses:
    def __init__(self, count: int, arguments: Sequence[str] = ()) -> None:
        self._owner = os.getpid()
        self.processes: list[subprocess.Popen[str]] = []
        command = [sys.executable, "-m", "tf_ps", "server", "--listen=127.0.0.1:0", "--quiet"]
        try:
            for _ in range(count):
                process = subprocess.Popen(
                    [*command, f"--parent-pid={self._owner}", *arguments],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    text=True,
                    # Ctrl-C then reaches the trainer alone, which stops its servers in order.
                    start_new_session=True,
                )
                self.processes.append(process)
            self.addresses = [_await_address(process) for process in self.processes]
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        if os.getpid() != self._owner:
            return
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


def _await_address(process: "subprocess.Popen[str]") -> str:
    assert process.stdout
    poller = select.poll()
    poller.register(process.stdout, select.POLLIN)
    line = process.stdout.readline() if poller.poll(1000 * _START_SECONDS) else ""
    if not line.startswith("listening on "):
        raise TableError("A local table server did not start. Its message, if any, is above.")
    return line.split()[-1]
