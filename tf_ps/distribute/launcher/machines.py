"""Where a launcher runs its processes."""

import os
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from typing import Protocol

from tf_ps.distribute import gpus
from tf_ps.distribute.launcher.process_group import Line, ProcessGroup

# Its input closes when the launcher closes it or dies. A dying server may still add a file.
_SWEEPER = 'read _; rm -rf -- "$1" || { sleep 1; rm -rf -- "$1"; }'
_THREADS_FOR_AN_OP = "TF_NUM_INTRAOP_THREADS"


class Process(Protocol):
    def poll(self) -> tuple[list[Line], int | None]: ...
    def terminate(self) -> None: ...
    def kill(self) -> None: ...


class Place(Protocol):
    """Room for one process at a time."""

    @property
    def host(self) -> str: ...
    def start(
        self, command: Sequence[str], environment: Mapping[str, str], capture: bool
    ) -> Process: ...
    def scratch(self) -> str:
        """A new folder there, which lasts until the machines are closed."""


class Machines(Protocol):
    def place(self, role: str, gpu_users: int = 0) -> Place:
        """If `gpu_users` processes are to divide the GPUs among them, this is for one of those."""

    def divide_gpus(self, count: int) -> list[dict[str, str]]:
        """For each of those, the variables that its place does not set itself."""

    def divide_cores(self, count: int) -> dict[str, str]:
        """The variables for each of `count` processes that run a tower."""

    def close(self) -> None: ...


class ThisMachine:
    host = "127.0.0.1"

    def __init__(self) -> None:
        self._sweepers: list[subprocess.Popen[bytes]] = []

    def scratch(self) -> str:
        folder = tempfile.mkdtemp(prefix="tf_ps-")
        self._sweepers.append(
            subprocess.Popen(
                ["sh", "-c", _SWEEPER, "sweeper", folder],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        )
        return folder

    def place(self, role: str, gpu_users: int = 0) -> Place:
        return self

    def divide_gpus(self, count: int) -> list[dict[str, str]]:
        names = gpus.visible()
        return [
            {gpus.VISIBLE: ",".join(gpus.share(names, index, count))} if names else {}
            for index in range(count)
        ]

    def divide_cores(self, count: int) -> dict[str, str]:
        """Each would otherwise have a thread for every core, and they spin while they wait."""
        if count == 1 or _THREADS_FOR_AN_OP in os.environ:
            return {}
        return {_THREADS_FOR_AN_OP: str(max(1, len(os.sched_getaffinity(0)) // count))}

    def start(
        self, command: Sequence[str], environment: Mapping[str, str], capture: bool
    ) -> Process:
        return ProcessGroup(command, environment, capture)

    def close(self) -> None:
        for sweeper in self._sweepers:
            sweeper.communicate()
