"""Where the tasks of an `srun` step are, from the variables that Slurm gives each."""

import itertools
import re
import zlib
from collections.abc import Iterator

MOST_TASKS = 8192
# Below the ports that Linux hands out by itself.
_FIRST_PORT, _PORTS = 20_000, 12_000


def tasks_per_node(text: str) -> list[int]:
    """[2, 2, 2, 1] for "2(x3),1"."""
    counts: list[int] = []
    for part in text.split(","):
        found = re.fullmatch(r"([0-9]{1,5})(?:\(x([0-9]{1,5})\))?", part)
        if not found or len(counts) > MOST_TASKS:
            raise ValueError(f"SLURM_STEP_TASKS_PER_NODE must be like 2(x3),1, but is {text!r}.")
        counts += [int(found[1])] * int(found[2] or 1)
    return counts


def hosts(text: str) -> list[str]:
    """["a08", "a09", "a11", "b"] for "a[08-09,11],b"."""
    number = "[0-9]{1,18}(?:-[0-9]{1,18})?"
    group = rf"(?:[^,\[\]]|\[{number}(?:,{number})*\])+"
    if not re.fullmatch(rf"{group}(?:,{group})*", text):
        raise ValueError(f"SLURM_STEP_NODELIST must be like a[01-04,07],b, but is {text!r}.")
    names = itertools.chain.from_iterable(map(_expand, re.findall(group, text)))
    return list(itertools.islice(names, MOST_TASKS + 1))


def _expand(group: str) -> Iterator[str]:
    prefix, bracket, rest = group.partition("[")
    if not bracket:
        yield group
        return
    ranges, _, rest = rest.partition("]")
    for each in ranges.split(","):
        first, _, last = each.partition("-")
        for number in range(int(first), int(last or first) + 1):
            yield from (f"{prefix}{number:0{len(first)}}{tail}" for tail in _expand(rest))


def addresses(nodes: list[str], counts: list[int], step: str) -> tuple[str, ...]:
    """One for each task, node by node. The tasks cannot talk yet, so the step's id picks ports."""
    start = zlib.crc32(step.encode())
    tasks = (node for node, count in zip(nodes, counts, strict=True) for _ in range(count))
    return tuple(f"{node}:{_FIRST_PORT + port % _PORTS}" for port, node in enumerate(tasks, start))
