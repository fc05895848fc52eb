"""Makes a list of servers a cluster, or checks that it still is the one that it was."""

from collections.abc import Sequence

from tf_ps.client.connection import in_parallel, new_id
from tf_ps.client.peer import Peer
from tf_ps.errors import TableError
from tf_ps.protos.tf_ps_pb2 import Empty, Identity


def establish(peers: Sequence[Peer]) -> int:
    """Returns the cluster's id. Many clients may do this at once: server 0 decides."""
    while True:
        first = peers[0].call("Identify", Empty())
        found = [first, *in_parallel(lambda peer: peer.call("Identify", Empty()), peers[1:])]
        if peers[0].call("Identify", Empty()) == first:  # else another client is claiming them
            break
    claimed = [(index, identity) for index, identity in enumerate(found) if identity.cluster_id]
    for index, identity in claimed:
        _check(peers, index, identity, claimed[0][1].cluster_id)
    fresh = [peer.address for peer, one in zip(peers, found, strict=True) if not one.cluster_id]
    if fresh and claimed and (first.complete or not first.cluster_id):
        raise TableError(
            f"The server at {', '.join(fresh)} is fresh, while the others already belong to a "
            "cluster. If it was restarted, its rows are gone: restart all of them, and load a "
            "checkpoint."
        )
    return first.cluster_id if first.complete else _claim(peers, first.cluster_id or new_id())


def _claim(peers: Sequence[Peer], proposed_id: int) -> int:
    def claim(index: int, cluster_id: int, complete: bool = False) -> Identity:
        wanted = Identity(cluster_id=cluster_id, index=index, count=len(peers), complete=complete)
        return peers[index].call("Claim", wanted)

    first = claim(0, proposed_id)
    cluster_id = first.cluster_id
    others = in_parallel(lambda index: claim(index, cluster_id), range(1, len(peers)))
    for index, identity in enumerate([first, *others]):
        _check(peers, index, identity, cluster_id)
    claim(0, cluster_id, complete=True)
    return cluster_id


def _check(peers: Sequence[Peer], index: int, identity: Identity, cluster_id: int) -> None:
    address = peers[index].address
    if identity.cluster_id != cluster_id:
        raise TableError(f"The server at {address} belongs to another cluster than the others.")
    if (identity.index, identity.count) != (index, len(peers)):
        raise TableError(
            f"The server at {address} is number {identity.index} of {identity.count} in its "
            f"cluster, but is listed as number {index} of {len(peers)}. Keys are routed by that "
            "order: list all the servers, in the order of the first connection."
        )
