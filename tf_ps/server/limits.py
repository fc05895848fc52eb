"""What a server takes on. docs/servers.md lists all of its limits."""

import os
import resource
from dataclasses import dataclass
from typing import TypeVar

from tf_ps import _native

REMEMBERED_CALLS = 1 << 14

K = TypeVar("K")
V = TypeVar("V")


@dataclass(frozen=True)
class Limits:
    tables: int = 1024
    requests: int = 4096
    hold_seconds: float = 3.0  # of a part of a synchronous step, for the other workers'


def default_memory() -> int:
    """Four fifths of the machine's memory, or of what this process's cgroup allows."""
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min(machine, _native.cgroup_memory() or machine) * 4 // 5


def most_connections() -> int:
    """For each of gRPC's port and the data port. That leaves a quarter of the descriptors."""
    return min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], 1 << 20) * 3 // 8


def keep_newest(items: dict[K, V], key: K, value: V, most: int) -> None:
    items.pop(key, None)
    items[key] = value
    if len(items) > most:
        del items[next(iter(items))]
