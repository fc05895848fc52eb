"""What an operator does to a cluster. Each is a change in etcd, which the servers then act on."""

import math
import secrets
import time
from collections.abc import Callable, Sequence

from tf_ps.config.checks import integer
from tf_ps.errors import TableError
from tf_ps.placement import cluster_map
from tf_ps.placement.store import VERSION, Store
from tf_ps.protos import replication_pb2 as rb

MOST_REPLICAS, MOST_PARTITIONS = 3, 1024
REPLACE_AFTER = 60
# Enough to grow fourfold and stay even. More would cost each step more requests.
_PARTITIONS_A_SERVER, _FEWEST_PARTITIONS = 4, 12
_GLANCE = 0.05


def create(
    store: Store, replicas: int, partitions: int | None = None, replace_after: int = REPLACE_AFTER
) -> None:
    """Of the servers that are running. If they have a cluster's rows, it is made of those."""
    found, name = store.read(), store.address.cluster
    exists = TableError(f"Cluster '{name}' exists already. For a new one, choose another name.")
    if found.HasField("cluster"):
        raise exists
    servers = cluster_map.usable_servers(found)
    _check_enough(servers, integer("replicas", replicas, 1, MOST_REPLICAS))
    adopted = _to_adopt(found, servers)
    count = len(adopted or servers)
    if partitions is None:
        share = max(_PARTITIONS_A_SERVER, math.ceil(_FEWEST_PARTITIONS / count))
        partitions = count * min(share, MOST_PARTITIONS // count)
    if integer("partitions", partitions, 1, MOST_PARTITIONS) % len(adopted or [""]):
        raise ValueError(
            f"The rows are on {count} servers, so `partitions` must be a multiple of that, but is "
            f"{partitions}."
        )
    found.cluster.CopyFrom(
        rb.Cluster(
            version=VERSION,
            id=found.servers[adopted[0]].cluster_id if adopted else secrets.randbits(62) + 1,
            replicas=replicas,
            plan=[rb.Placement()] * partitions,
            replace_after=integer("replace_after", replace_after, 2, 7 * 24 * 3600),
            adopted=adopted,
        )
    )
    planned = cluster_map.replanned(found)
    assert planned
    if not store.swap(planned):
        raise exists


def grow(store: Store, names: Sequence[str], replicas: int | None = None) -> None:
    """Servers join by themselves, unless they were drained. This takes those back."""

    def change(found: rb.ClusterMap) -> None:
        _check_known(found, names)
        found.cluster.drained[:] = sorted(set(found.cluster.drained) - set(names))
        if replicas is not None:
            found.cluster.replicas = integer("replicas", replicas, 1, MOST_REPLICAS)

    _change(store, change)


def drain(store: Store, names: Sequence[str]) -> None:
    def change(found: rb.ClusterMap) -> None:
        _check_known(found, names)
        found.cluster.drained[:] = sorted({*found.cluster.drained, *names})

    _change(store, change)


def await_settled(store: Store, meanwhile: Callable[[rb.ClusterMap], None]) -> rb.ClusterMap:
    """Until every partition is where the plan has it."""
    while True:
        found = read_cluster(store)
        for partition in found.groups:
            if loss := cluster_map.loss_in(found, partition):
                raise TableError(loss)
        if not cluster_map.partitions_to_settle(found):
            return found
        meanwhile(found)
        time.sleep(_GLANCE)


def read_cluster(store: Store) -> rb.ClusterMap:
    if not (found := store.read()).HasField("cluster"):
        waiting = ", ".join(cluster_map.usable_servers(found)) or "none"
        raise TableError(
            f"This etcd has no cluster '{store.address.cluster}'. Start its servers with --etcd, "
            f"and run `tf-ps cluster create`. The servers that wait for that: {waiting}."
        )
    return found


def _change(store: Store, change: Callable[[rb.ClusterMap], None]) -> None:
    while True:
        change(found := read_cluster(store))
        _check_enough(cluster_map.usable_servers(found), found.cluster.replicas)
        if store.swap(cluster_map.replanned(found) or found.cluster):
            return


def _check_enough(servers: Sequence[str], replicas: int) -> None:
    if len(servers) < replicas:
        raise TableError(
            f"The copies of a partition need {replicas} running server{'s' * (replicas > 1)}, and "
            f"the cluster would have {', '.join(servers) or 'none'}. Add a server first."
        )


def _check_known(found: rb.ClusterMap, names: Sequence[str]) -> None:
    if unknown := [name for name in names if name not in found.servers]:
        raise TableError(
            f"No server is named {unknown[0]!r}. The names are {', '.join(sorted(found.servers))}."
        )


def _to_adopt(found: rb.ClusterMap, names: Sequence[str]) -> list[str]:
    """The servers that have the rows of a cluster without etcd, in its order."""
    servers = {name: found.servers[name] for name in names if found.servers[name].cluster_id}
    if not servers:
        return []
    if len({(server.cluster_id, server.count) for server in servers.values()}) > 1:
        raise TableError(f"The servers {', '.join(servers)} have rows of different clusters.")
    in_order = sorted(servers, key=lambda name: servers[name].index)
    places, count = [servers[name].index for name in in_order], servers[in_order[0]].count
    if (wrong := next((n for n in range(count) if places.count(n) != 1), None)) is not None:
        raise TableError(
            f"The rows are from a list of {count} servers, and number {wrong} of those is "
            f"{'here twice' if wrong in places else 'missing'}. Start each once, with --etcd and "
            "its own --data-dir."
        )
    return in_order
