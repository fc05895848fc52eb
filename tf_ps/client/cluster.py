"""Clusters, and which one new tables go to."""

import atexit
import os
import threading
from collections.abc import Sequence
from contextlib import ExitStack

from tf_ps.client import maintenance
from tf_ps.client.connection import Connection
from tf_ps.client.embedded import EmbeddedConnection
from tf_ps.client.local_replicas import LocalReplicas
from tf_ps.client.processes import ServerProcesses
from tf_ps.config.checks import integer, number
from tf_ps.errors import TableError, UnknownCallError
from tf_ps.placement.admin import MOST_PARTITIONS, MOST_REPLICAS
from tf_ps.protos.replication_pb2 import ClusterMap
from tf_ps.rpc.credentials import Credentials, token_of_environment
from tf_ps.rpc.protocol import staging_name

DEFAULT_TIMEOUT = 30.0
_FOR_EVER = 1e8  # gRPC takes a deadline much further off for one that has passed

_open_clusters: list["Cluster"] = []  # the last is the default
_side_clusters: list["Cluster"] = []  # opened for a graph that another process traced
_embedded_connection = EmbeddedConnection()
_default_lock = threading.Lock()


class Cluster:
    """A place where tables live: a set of servers, or this process.

    `connect`, `local_cluster` and `embedded` return one. Leaving its `with` block closes it.

    Args:
        connection: Internal. Use the functions above to make a cluster.
        processes: Internal.

    Examples:
        >>> with tf_ps.local_cluster(servers=1) as cluster:
        ...     table = tf_ps.Table("ads", dim=4)
        ...     cluster.tables()
        ['ads']
    """

    def __init__(self, connection: Connection, processes: ServerProcesses | None = None) -> None:
        self._connection, self._processes = connection, processes
        self._replicas: LocalReplicas | None = None

    @property
    def addresses(self) -> tuple[str, ...]:
        """The servers, in order. Empty when tables are embedded."""
        return tuple(self._connection.processes())

    @property
    def pids(self) -> tuple[int, ...]:
        """The process ids of the servers that `local_cluster` started."""
        return tuple(p.pid for p in self._processes.processes) if self._processes else ()

    def tables(self) -> list[str]:
        """Lists the cluster's tables.

        Returns:
            Their names.
        """
        return sorted(table.name for table in self._connection.tables())

    def clear(self) -> None:
        """Removes every row of every table."""
        tables = self._connection.tables()
        staging = {staging_name(table.id) for table in tables}  # each belongs to an `apply`
        tables = [table for table in tables if table.name not in staging]
        with maintenance.locked("clear", *tables):
            present = {table.id for table in self._connection.tables()}
            for table in tables:
                if table.id in present:
                    maintenance.clear(table)

    def drop(self, name: str) -> None:
        """Deletes a table with its rows and its schema, so that the name can be used afresh.

        Args:
            name: The table's name.

        Raises:
            TableError: There is no such table.
        """
        found = [table for table in self._connection.tables() if table.name == name]
        if not found:
            raise TableError(f"There is no table '{name}'. The tables are {self.tables()}.")
        for table in found:
            maintenance.drop(table)

    def purge(self) -> None:
        """Erases the bytes of removed rows from the servers' data directories.

        Each server writes a snapshot of all its tables, and deletes its older files. Training goes
        on meanwhile.

        Raises:
            TableError: A server's disk has no room for the snapshot, or the server is too old.

        Examples:
            >>> tf_ps.embedded().purge()
        """
        try:
            self._connection.purge()
        except UnknownCallError as error:
            raise UnknownCallError(
                f"{error} Upgrade tf_ps on that server, start it on the same --data-dir, and purge "
                "again."
            ) from None

    def add_server(self) -> None:
        """Starts one more server, and returns when it has its share of the keys.

        Training goes on meanwhile. It is the last of `addresses` and of `pids`.

        Raises:
            TableError: This is not a `local_cluster` with `replicas` or `partitions`.
        """
        self._follow(self._local_replicas("add_server").add_server())

    def remove_server(self, index: int) -> None:
        """Moves a server's keys to the others, and then stops it. Training goes on meanwhile.

        Args:
            index: Its place in `addresses` and in `pids`. Those after it move up.

        Raises:
            TableError: This is not a `local_cluster` with `replicas` or `partitions`, or fewer
                servers than `replicas` would be left.
        """
        replicas = self._local_replicas("remove_server")
        self._follow(replicas.remove_server(integer("index", index, 0, len(self.pids) - 1)))

    def close(self) -> None:
        """Waits for queued pushes, disconnects, and stops the servers that it started."""
        if self in _open_clusters:
            _open_clusters.remove(self)
        try:
            self._connection.close()
        finally:
            if own := self._replicas or self._processes:
                own.stop()

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self.close()
        except TableError:
            if error is None:  # otherwise the block's own error is the news
                raise

    def __repr__(self) -> str:
        return f"<tf_ps.Cluster {','.join(self.addresses) or 'embedded'}>"

    def _local_replicas(self, method: str) -> LocalReplicas:
        if self._replicas is None or self not in _open_clusters:
            raise TableError(
                f"`{method}` needs an open `local_cluster` with `replicas` or `partitions`. For "
                "other clusters under etcd, use `tf-ps cluster`."
            )
        return self._replicas

    def _follow(self, found: ClusterMap) -> None:
        assert self._connection.routes
        self._connection.routes.merge(found)


def connect(
    servers: str | Sequence[str],
    *,
    timeout: float | None = None,
    token: str | None = None,
    tls_ca: str | os.PathLike[str] | None = None,
) -> Cluster:
    """Connects to running servers, and makes them the default for new tables.

    Args:
        servers: "host:port,host:port", or a list. Every client must give the same order. For a
            cluster under etcd, "etcd://host:port,host:port/name", or any of its servers.
        timeout: The seconds for which a request is retried before its server counts as down. By
            default TF_PS_TIMEOUT, or 30.
        token: By default TF_PS_TOKEN, or the first line of the file TF_PS_TOKEN_FILE.
        tls_ca: A PEM file of the authorities that may sign the servers' certificates. It turns TLS
            on. By default TF_PS_TLS_CA.

    Returns:
        The cluster. Closing it leaves the servers running.

    Raises:
        ServerUnavailableError: A server does not answer in time.
        TableError: The token is refused, or the servers are not in their cluster's order.

    Examples:
        >>> with tf_ps.local_cluster(1) as running, tf_ps.connect(running.addresses) as cluster:
        ...     tf_ps.Table("ads", dim=4).cluster is cluster
        True
    """
    listed = servers.split(",") if isinstance(servers, str) else servers
    addresses = [address.strip() for address in listed if address.strip()]
    return _make_default(Cluster(_dial(addresses, timeout, Credentials.find(token, tls_ca))))


def local_cluster(
    servers: int = 2,
    replicas: int = 1,
    *,
    partitions: int | None = None,
    root: str | os.PathLike[str] | None = None,
    timeout: float | None = None,
    data_dir: str | os.PathLike[str] | None = None,
) -> Cluster:
    """Starts servers on this machine, and makes them the default for new tables.

    They stop when the cluster is closed or this process ends.

    Args:
        servers: How many to start.
        replicas: With 2 or 3, each row is on that many servers, and one that dies is started again
            and catches up. This starts etcd, and allows `add_server` and `remove_server`. It needs
            the program `etcd` and the extra `tf-ps[etcd]`.
        partitions: Into how many parts the keys are divided. Giving it also starts etcd.
        root: A folder under which the servers write and read checkpoints themselves.
        timeout: As for `connect`.
        data_dir: A folder for the servers' journals. Their rows then outlast them, and one that
            dies is started again.

    Returns:
        The cluster.

    Raises:
        ValueError: There are fewer servers than replicas.
        TableError: A server does not start.

    Examples:
        >>> with tf_ps.local_cluster(servers=2):
        ...     table = tf_ps.Table("ads", dim=4)
        ...     table.assign(np.arange(1, 101), np.ones((100, 4)))
        ...     len(table.stats()["rows_by_server"]), len(table)
        (2, 100)
    """
    arguments = [] if root is None else [f"--root={os.fspath(root)}"]
    credentials = Credentials(token_of_environment())
    count = integer("servers", servers, 1, 256)
    if integer("replicas", replicas, 1, MOST_REPLICAS) > count:
        raise ValueError(f"{replicas} replicas need as many servers, but `servers` is {count}.")
    if partitions is not None:
        integer("partitions", partitions, 1, MOST_PARTITIONS)
    has_etcd = replicas > 1 or partitions is not None
    local = LocalReplicas(count, arguments, data_dir, replicas, partitions) if has_etcd else None
    processes = local.servers if local else ServerProcesses(count, arguments, data_dir)
    try:
        cluster = Cluster(_dial(processes.addresses, timeout, credentials), processes)
        cluster._replicas = local
        if local:
            cluster._follow(local.await_settled())
        return _make_default(cluster)
    except BaseException:
        (local or processes).stop()
        raise


def embedded() -> Cluster:
    """Names this process as a place for tables, also while servers are the default.

    Returns:
        The cluster to give to `Table(cluster=...)`.

    Examples:
        >>> tf_ps.Table("ads", dim=4, cluster=tf_ps.embedded()).cluster.addresses
        ()
    """
    return Cluster(_embedded_connection)


def default_cluster() -> Cluster:
    with _default_lock:
        if not _open_clusters and (servers := os.environ.get("TF_PS_SERVERS", "").strip()):
            connect(servers)
        return _open_clusters[-1] if _open_clusters else embedded()


def cluster_at(addresses: Sequence[str], token: str | None = None) -> Cluster:
    """An open cluster with these addresses, or a new one that does not become the default."""
    with _default_lock:
        for cluster in (*_open_clusters, *_side_clusters):
            if tuple(addresses) in (cluster._connection.addresses, cluster.addresses):
                return cluster
        _side_clusters.append(Cluster(_dial(addresses, None, Credentials.find(token))))
        return _side_clusters[-1]


def _dial(addresses: Sequence[str], timeout: float | None, credentials: Credentials) -> Connection:
    # Here, so that a process with embedded tables never loads gRPC.
    from tf_ps.client.remote import dial

    seconds = number("timeout", _default_timeout() if timeout is None else timeout, 0, open_="(")
    return dial(addresses, min(seconds, _FOR_EVER), credentials)


def _default_timeout() -> float:
    text = os.environ.get("TF_PS_TIMEOUT", "").strip()
    try:
        return float(text or DEFAULT_TIMEOUT)
    except ValueError:
        raise ValueError(f"TF_PS_TIMEOUT must be a number of seconds, but is {text!r}.") from None


def _make_default(cluster: Cluster) -> Cluster:
    _open_clusters.append(cluster)
    return cluster


@atexit.register
def _close_all() -> None:
    with ExitStack() as steps:  # each runs, last first, whatever the others raise
        for cluster in (embedded(), *_open_clusters, *_side_clusters):
            steps.callback(cluster.close)


def connection_of(cluster: Cluster) -> Connection:
    return cluster._connection
