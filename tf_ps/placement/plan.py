"""Spreads partitions evenly over servers, and moves as few copies as it can."""

from collections import Counter, deque
from collections.abc import Callable, Sequence

# Whether a partition may pass from one server to another.
MayMove = Callable[[int, str, str], bool]


def place(present: Sequence[Sequence[str]], servers: Sequence[str], copies: int) -> list[list[str]]:
    """For each partition, `copies` of the `servers`, the primary first.

    `present` has those that have it now, in the same form. Servers then differ by at most one copy,
    and as far as their copies allow by at most one primary.
    """
    known = set(servers)
    plan = [[name for name in held if name in known][:copies] for held in present]
    load = Counter(name for held in plan for name in held)
    for index, held in enumerate(plan):
        # Each partition begins elsewhere, so that a server shares partitions with many others.
        turn = index % len(servers)
        while len(held) < copies:
            others = (name for name in (*servers[turn:], *servers[:turn]) if name not in held)
            held.append(least := min(others, key=load.__getitem__))
            load[least] += 1

    # Copies that have yet to be made can go elsewhere for nothing.
    _level(plan, servers, lambda index, giver, _: giver not in present[index])
    _level(plan, servers, lambda *_: True)
    primaries = [held[:1] for held in plan]
    _level(primaries, servers, lambda index, _, taker: taker in plan[index])
    return [
        [first, *(name for name in held if name != first)]
        for [first], held in zip(primaries, plan, strict=True)
    ]


def _level(plan: list[list[str]], servers: Sequence[str], may_move: MayMove) -> None:
    held: dict[str, list[int]] = {name: [] for name in servers}
    for index, names in enumerate(plan):
        for name in names:
            held[name].append(index)

    def can_move(index: int, giver: str, taker: str) -> bool:
        return taker not in plan[index] and may_move(index, giver, taker)

    while chain := _shortest_chain(held, can_move):
        for index, giver, taker in chain:
            plan[index][plan[index].index(giver)] = taker
            held[giver].remove(index)
            held[taker].append(index)


def _shortest_chain(held: dict[str, list[int]], can_move: MayMove) -> list[tuple[int, str, str]]:
    """Moves that take one from a server and give one to a server with at least two fewer."""
    by_load = sorted(held, key=lambda name: len(held[name]))
    chains: dict[str, list[tuple[int, str, str]]] = {}
    for source in reversed(by_load):
        few_enough = len(held[source]) - 2
        if source in chains or len(held[by_load[0]]) > few_enough:
            continue
        chains[source], waiting = [], deque([source])
        while waiting:
            giver = waiting.popleft()
            for taker in (name for name in by_load if name not in chains):
                index = next((i for i in held[giver] if can_move(i, giver, taker)), None)
                if index is not None:
                    chains[taker] = [*chains[giver], (index, giver, taker)]
                    if len(held[taker]) <= few_enough:
                        return chains[taker]
                    waiting.append(taker)
    return []
