"""Where a launcher runs its processes."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from tf_ps.distribute.process_group import Line, ProcessGroup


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


class Machines(Protocol):
    def place(self, role: str) -> Place: ...
    def close(self) -> None: ...


class ThisMachine:
    host = "127.0.0.1"

    def place(self, role: str) -> Place:
        return self

    def start(
        self, command: Sequence[str], environment: Mapping[str, str], capture: bool
    ) -> Process:
        return ProcessGroup(command, environment, capture)

    def close(self) -> None:
        """It holds nothing."""
