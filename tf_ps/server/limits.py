"""What a server takes on. docs/servers.md lists all of its limits."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

MAX_MESSAGE_BYTES = 65 << 20
MAX_SESSIONS = 1 << 15
REMEMBERED_CALLS = 1 << 14

K = TypeVar("K")
V = TypeVar("V")


@dataclass(frozen=True)
class Limits:
    tables: int = 1024
    requests: int = 4096


def default_memory() -> int:
    """Four fifths of the machine's memory, or of its container's."""
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for file in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            sizes.append(int(Path("/sys/fs/cgroup", file).read_text()))
    return min(sizes) * 4 // 5


def keep_newest(items: dict[K, V], key: K, value: V, most: int) -> None:
    items.pop(key, None)
    items[key] = value
    if len(items) > most:
        del items[next(iter(items))]
