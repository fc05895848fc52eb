"""Spreads partitions evenly over servers, and moves as few copies as it can."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence

# For a partition and a server that has it, the servers to which that may pass.
Moves = Callable[[int, str], Iterable[str]]


def place(present: Sequence[Sequence[str]], servers: Sequence[str], copies: int) -> list[list[str]]:
    """For each partition, `copies` of the `servers`, the primary first.

    `present` has those that have it now, in the same form. Servers then differ by at most one copy,
    and as far as their copies allow by at most one primary.
    """
    known = set(servers)
    plan = [[name for name in held if name in known][:copies] for held in present]
    load = {name: sum(name in held for held in plan) for name in servers}
    for index, held in enumerate(plan):
        # Each partition begins elsewhere, so that a server shares partitions with many others.
        turn = index % len(servers)
        while len(held) < copies:
            others = (name for name in (*servers[turn:], *servers[:turn]) if name not in held)
            held.append(least := min(others, key=load.__getitem__))
            load[least] += 1

    def anywhere(index: int, name: str) -> Iterable[str]:
        return (other for other in servers if other not in plan[index])

    def unless_made(index: int, name: str) -> Iterable[str]:
        return () if name in present[index] else anywhere(index, name)

    while _level(plan, servers, unless_made) or _level(plan, servers, anywhere):
        pass
    primaries = [held[:1] for held in plan]
    while _level(primaries, servers, lambda index, _: plan[index]):
        pass
    return [
        [first, *(name for name in held if name != first)]
        for [first], held in zip(primaries, plan, strict=True)
    ]


def _level(plan: list[list[str]], servers: Sequence[str], moves: Moves) -> bool:
    """Takes one from a server and gives one to a server with two fewer, by the shortest chain."""
    held = defaultdict(list)
    for index, names in enumerate(plan):
        for name in names:
            held[name].append(index)
    reached: dict[str, tuple[str, int] | None] = {}  # from whom, and by which partition
    for source in sorted(servers, key=lambda name: -len(held[name])):
        if source in reached:
            continue
        reached[source], waiting = None, deque([source])
        while waiting:
            giver = waiting.popleft()
            new = {
                taker: (giver, index)
                for index in held[giver]
                for taker in moves(index, giver)
                if taker not in reached
            }
            reached |= new
            waiting += new
            taker = min(new, key=lambda name: len(held[name]), default=source)
            if len(held[taker]) <= len(held[source]) - 2:
                while step := reached[taker]:
                    giver, index = step
                    plan[index][plan[index].index(giver)], taker = taker, giver
                return True
    return False
