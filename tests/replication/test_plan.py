from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from tf_ps.placement.plan import place


def loads(plan, servers):
    counts = Counter(name for held in plan for name in held)
    return [counts[name] for name in servers]


def fewest_moves(present, servers, copies):
    """A bound: the fullest servers keep the larger shares, and each gets what it lacks."""
    share, larger = divmod(len(present) * copies, len(servers))
    now = sorted(loads(present, servers), reverse=True)
    return sum(max(share + (place < larger) - load, 0) for place, load in enumerate(now))


def moves(present, plan):
    return sum(len(set(new) - set(old)) for old, new in zip(present, plan, strict=True))


@given(
    st.integers(1, 60),
    st.integers(1, 3),
    st.lists(st.sets(st.sampled_from("abcdefghi"), min_size=3), min_size=1, max_size=5),
)
def test_any_series_of_memberships_leaves_the_servers_even(partitions, copies, memberships):
    present = [[]] * partitions
    for servers in map(sorted, memberships):
        plan = place(present, servers, copies)
        assert all(len(set(held) & set(servers)) == len(held) == copies for held in plan)
        assert max(loads(plan, servers)) - min(loads(plan, servers)) <= 1
        primaries = loads([held[:1] for held in plan], servers)
        assert max(primaries) - min(primaries) <= 1
        assert place(plan, servers, copies) == plan
        present = plan


@given(st.integers(2, 12), st.integers(1, 3), st.lists(st.integers(3, 24), min_size=1, max_size=4))
def test_growing_and_shrinking_move_hardly_more_than_they_must(share, copies, counts):
    present = place([[]] * (12 * share), ["0", "1", "2"], copies)
    for count in counts:
        servers = [str(number) for number in range(count)]
        plan = place(present, servers, copies)
        assert moves(present, plan) <= 1.1 * fewest_moves(present, servers, copies)
        present = plan
