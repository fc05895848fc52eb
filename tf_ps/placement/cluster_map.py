"""What follows from a ClusterMap."""

from tf_ps.placement.plan import place
from tf_ps.protos import replication_pb2 as rb


def usable_servers(found: rb.ClusterMap) -> list[str]:
    drained = set(found.cluster.drained)
    return sorted(n for n, server in found.servers.items() if server.is_alive and n not in drained)


def addresses_of(found: rb.ClusterMap) -> dict[str, str]:
    """By name, the servers that have a copy or are to have one."""
    names = {name for group in found.groups.values() for name in group.in_sync}
    names.update(found.cluster.planned_for)
    # So that server-10 comes after server-9.
    in_order = sorted(names & set(found.servers), key=lambda name: (len(name), name))
    return {name: found.servers[name].address for name in in_order}


def holders_of(found: rb.ClusterMap, partition: int) -> list[str]:
    """The primary first."""
    if partition not in found.groups:
        adopted = found.cluster.adopted
        return [adopted[partition * len(adopted) // len(found.cluster.plan)]] if adopted else []
    group = found.groups[partition]
    return sorted(group.in_sync, key=lambda name: (name != group.primary, name))


def replanned(found: rb.ClusterMap) -> rb.Cluster | None:
    """The cluster with a plan for the servers that are there now, unless it has one.

    While they are too few for all the copies, the old plan stays, and waits for the others.
    """
    old, servers = found.cluster, usable_servers(found)
    is_current = servers == old.planned_for and len(old.plan[0].servers) == old.replicas
    if is_current or len(servers) < old.replicas:
        return None
    present = [holders_of(found, partition) for partition in range(len(old.plan))]
    new = rb.Cluster()
    new.CopyFrom(old)
    new.planned_for[:] = servers
    for placement, names in zip(new.plan, place(present, servers, old.replicas), strict=True):
        placement.servers[:] = names
    return new


def is_in_place(found: rb.ClusterMap, partition: int) -> bool:
    """Whether it is just where the plan has it, in processes that have not been replaced since."""
    if partition not in found.groups:
        return False
    group, planned = found.groups[partition], found.cluster.plan[partition].servers
    copies = {name: copy.instance for name, copy in group.in_sync.items()}
    running = {n: s.instance for n in planned if (s := found.servers.get(n)) and s.is_alive}
    is_whole = copies == running and len(copies) == found.cluster.replicas
    return is_whole and not group.is_electing and group.primary == planned[0]


def partitions_to_settle(found: rb.ClusterMap) -> int:
    partitions = range(len(found.cluster.plan))
    if usable_servers(found) != found.cluster.planned_for:
        return len(partitions)
    return sum(not is_in_place(found, partition) for partition in partitions)


def servers_behind(found: rb.ClusterMap) -> list[str]:
    """Those that lack a copy that the plan gives them."""
    return sorted(
        {
            name
            for partition, placement in enumerate(found.cluster.plan)
            for name in placement.servers
            if name not in holders_of(found, partition)
        }
    )


def loss_in(found: rb.ClusterMap, partition: int) -> str:
    """What to tell a user if every copy of it is gone, or else nothing."""
    if partition not in found.groups or not found.groups[partition].is_lost:
        return ""
    return (
        f"Every copy of partition {partition} of {len(found.cluster.plan)} is gone, and its rows "
        f"with it. The last were on {', '.join(holders_of(found, partition))}. Start such a server "
        "on its old --data-dir, or create a new cluster and load a checkpoint."
    )
