"""`tf-ps cluster`."""

import json
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from tf_ps.cli.output.tables_output import as_text

if TYPE_CHECKING:
    from tf_ps.placement.store import Store
    from tf_ps.protos.replication_pb2 import ClusterMap

_SAY_EVERY = 2.0

_etcd = click.argument("etcd", metavar="ETCD")
_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_wait = click.option(
    "--wait/--no-wait", default=True, help="Until every partition is where it belongs.  [default]"
)


@click.group()
def cluster() -> None:
    """Create, show, grow and drain a cluster with replicas.

    ETCD is etcd://HOST:PORT,HOST:PORT/NAME, or etcds:// with TLS. Its credentials come from
    TF_PS_ETCD_CA, TF_PS_ETCD_CERT and TF_PS_ETCD_KEY, and TF_PS_ETCD_USER with TF_PS_ETCD_PASSWORD
    or TF_PS_ETCD_PASSWORD_FILE.
    """


@cluster.command()
@_etcd
@click.option(
    "--replicas",
    type=click.IntRange(1, 3),
    default=2,
    show_default=True,
    help="Copies of each row.",
)
@click.option(
    "--partitions",
    type=click.IntRange(1, 1024),
    help="The pieces in which keys move. This cannot be changed later.  [default: 4 for each "
    "server, and at least 12]",
)
@click.option(
    "--replace-after",
    type=click.IntRange(2, 7 * 24 * 3600),
    default=60,
    show_default=True,
    metavar="SECONDS",
    help="A server that is away for so long has its copies made elsewhere.",
)
@_wait
@_json
def create(
    etcd: str, replicas: int, partitions: int | None, replace_after: int, wait: bool, as_json: bool
) -> None:
    """Make a cluster of the servers that run with --etcd.

    If their data directories are those of a cluster without etcd, it keeps their tables.
    """
    from tf_ps.placement import admin

    admin.create(store := _store(etcd), replicas, partitions, replace_after)
    _show(store, wait, as_json)


@cluster.command()
@_etcd
@click.option("--wait", is_flag=True, help="Until every partition is where it belongs.")
@_json
def show(etcd: str, wait: bool, as_json: bool) -> None:
    """List the servers, and what is under way."""
    _show(_store(etcd), wait, as_json)


@cluster.command()
@_etcd
@click.argument("names", nargs=-1, metavar="[SERVER]...")
@click.option("--replicas", type=click.IntRange(1, 3), help="Change the number of copies.")
@_wait
@_json
def grow(etcd: str, names: Sequence[str], replicas: int | None, wait: bool, as_json: bool) -> None:
    """Give new servers their share.

    A server joins when it starts. Name those that were drained, to take them back.
    """
    from tf_ps.placement import admin

    admin.grow(store := _store(etcd), names, replicas)
    _show(store, wait, as_json)


@cluster.command()
@_etcd
@click.argument("names", nargs=-1, required=True, metavar="SERVER...")
@_wait
@_json
def drain(etcd: str, names: Sequence[str], wait: bool, as_json: bool) -> None:
    """Move every partition off these servers, which can then be stopped."""
    from tf_ps.placement import admin

    admin.drain(store := _store(etcd), names)
    _show(store, wait, as_json)


def _store(address: str) -> "Store":
    from tf_ps.placement.store import Store

    return Store(address)


def _show(store: "Store", wait: bool, as_json: bool) -> None:
    from tf_ps.placement import admin

    next_news = time.monotonic() + _SAY_EVERY

    def say(found: "ClusterMap") -> None:
        nonlocal next_news
        if time.monotonic() > next_news:
            next_news = time.monotonic() + _SAY_EVERY
            click.echo(f"Waiting: {_state_of(found)}", err=True)

    found = admin.await_settled(store, say) if wait else admin.read_cluster(store)
    servers = [_server(found, name) for name in sorted(found.servers, key=lambda n: (len(n), n))]
    summary = {
        "cluster": store.address.cluster,
        "replicas": found.cluster.replicas,
        "partitions": len(found.cluster.plan),
        "state": _state_of(found),
    }
    if as_json:
        click.echo(json.dumps({**summary, "servers": servers}))
    else:
        click.echo(f"{as_text(summary)}\n\n{as_text(servers)}")


def _server(found: "ClusterMap", name: str) -> dict[str, Any]:
    groups, server = found.groups.values(), found.servers[name]
    copies = sum(name in group.in_sync for group in groups)
    drained = ("draining" if copies else "drained") if name in found.cluster.drained else ""
    return {
        "server": name,
        "address": server.address,
        "state": drained or ("member" if server.is_alive else "away"),
        "copies": copies,
        "planned": sum(name in placement.servers for placement in found.cluster.plan),
        "primaries": sum(group.primary == name and not group.is_electing for group in groups),
    }


def _state_of(found: "ClusterMap") -> str:
    from tf_ps.placement import cluster_map

    if not (left := cluster_map.partitions_to_settle(found)):
        return "settled"
    groups, replicas = found.groups.values(), found.cluster.replicas
    counts = {
        "lost": sum(group.is_lost for group in groups),
        "without a primary": len(found.cluster.plan) - sum(not g.is_electing for g in groups),
        "short of copies": sum(len(group.in_sync) < replicas for group in groups),
    }
    news = [f"{left} partitions to settle", *(f"{n} {what}" for what, n in counts.items() if n)]
    if behind := cluster_map.servers_behind(found):
        seconds = found.cluster.replace_after
        news.append(f"copies due on {' and '.join(behind)} (replaced after {seconds} s away)")
    if len(cluster_map.usable_servers(found)) < replicas:
        news.append(f"fewer than {replicas} servers running")
    return ", ".join(news)
