"""Saved tables as rows for prediction: small, and never changed. See cc/serving."""

import hashlib
import itertools
import threading
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tf_ps import _native
from tf_ps.client.cluster import Cluster, connection_of
from tf_ps.client.connection import in_parallel, new_id
from tf_ps.errors import TableError, UnknownCallError
from tf_ps.protos import tf_ps_pb2 as pb
from tf_ps.storage import files, parts, records
from tf_ps.storage.folder import Folder
from tf_ps.storage.manifest import Manifest


class SavedTable(NamedTuple):
    folder: Folder
    manifest: Manifest


class RowOptions(NamedTuple):
    counts: bool  # whether show and click are kept
    int8: bool


@dataclass(eq=False)
class ServingRows:
    """The servers keep them while this lives."""

    id: int
    bytes: int = 0  # on all servers, or 0 if one of them lacks its share


class DamagedTableError(TableError):
    def __init__(self, cause: Exception, saved: SavedTable) -> None:
        super().__init__(str(cause))
        self.saved = saved


class ServingRowStore:
    """Call `renew` every few seconds. Only one thread at a time may `load`.

    Rows are named by their content, so several stores on one cluster share them.
    """

    def __init__(self, cluster: Cluster) -> None:
        self._connection, self._holder = connection_of(cluster), new_id()
        self._held: weakref.WeakValueDictionary[int, ServingRows] = weakref.WeakValueDictionary()
        self._lock, self._is_interrupted = threading.RLock(), False

    def load(self, chain: Sequence[SavedTable], options: RowOptions) -> ServingRows:
        """The rows after the last of `chain`, which is a whole table and then its deltas.

        It reads only what comes after the last that the servers have.
        """
        with self._lock:
            wanted = [self._held.setdefault(id, ServingRows(id)) for id in _ids(chain, options)]
            self.renew()
        present = max((i + 1 for i, rows in enumerate(wanted) if rows.bytes), default=0)
        parent = wanted[present - 1] if present else None
        del wanted[:present]
        for saved in chain[present:]:
            self._write(wanted[0].id, parent.id if parent else 0, saved, options)
            parent = wanted.pop(0)
            self.renew()
        assert parent
        return parent

    def renew(self) -> None:
        """Also frees the rows that nothing refers to, and finds those that a server has lost."""

        def request(server: int) -> pb.HoldServingRowsRequest:
            identity = self._connection.identity(server)
            return pb.HoldServingRowsRequest(identity=identity, holder=self._holder, ids=held)

        with self._lock:
            held = dict(self._held)
            try:
                answers = self._connection.each("HoldServingRows", request)
            except UnknownCallError:
                raise TableError("A server is too old for `tf-ps serve`. Upgrade it.") from None
            for id, rows in held.items():
                sizes = [answer.bytes.get(id, 0) for answer in answers]
                rows.bytes = sum(sizes) if all(sizes) else 0

    def interrupt(self) -> None:
        """Makes `load` raise, also one that is under way in another thread."""
        self._is_interrupted = True

    def client(self, rows: ServingRows, manifest: Manifest) -> _native.TableClient:
        name, settings = manifest.table, manifest.settings
        transport = self._connection.serving_transport(rows.id, name, settings.width)
        return _native.TableClient(name, settings.to_native(), transport)

    def _write(self, id: int, parent: int, saved: SavedTable, options: RowOptions) -> None:
        connection, settings = self._connection, saved.manifest.settings
        clock = saved.manifest.halvings
        header: dict[str, Any] = {"holder": self._holder, "id": id, "parent": parent}
        header |= {"dim": settings.dim, "wide": settings.wide, **options._asdict()}
        header["halvings"] = clock and pb.Halvings(**asdict(clock))

        def send(piece: int, keys: records.Keys, values: NDArray[np.float32], last: bool) -> None:
            if self._is_interrupted:
                raise InterruptedError
            routes = records.servers_of(keys, connection.servers)

            def send_share(server: int) -> None:
                request = pb.WriteServingRowsRequest(
                    identity=connection.identity(server), piece=piece, last=last, **header
                )
                request.keys = keys[routes == server].tobytes()
                request.values = values[routes == server].tobytes()
                connection.call(server, "WriteServingRows", request)

            in_parallel(send_share, range(connection.servers))

        pieces = itertools.count()
        for keys, values in _blocks(saved, options.counts):
            send(next(pieces), keys, values, last=False)
        send(next(pieces), np.zeros(0, np.uint64), np.zeros(0, np.float32), last=True)


def _ids(chain: Sequence[SavedTable], options: RowOptions) -> list[int]:
    digest, ids = hashlib.sha256(repr(tuple(options)).encode()), []
    for place, (folder, manifest) in enumerate(chain):
        follows = chain[place - 1].manifest.id if place else None
        if manifest.kind == "delta" and manifest.parent != follows:
            cause = TableError(f"The delta {folder.path} does not follow the release before it.")
            raise DamagedTableError(cause, chain[place])
        content = [file.sha256 for file in (*manifest.parts, manifest.deletions) if file]
        shape = manifest.settings.dim, manifest.settings.wide
        digest.update(repr((content, shape, manifest.halvings)).encode())
        ids.append(int.from_bytes(digest.digest()[:8], "little") | 1)
    return ids


def _blocks(saved: SavedTable, counts: bool) -> Iterator[tuple[records.Keys, NDArray[np.float32]]]:
    """Keys and their values. The deletions come first, and have none."""
    folder, manifest = saved
    try:
        if manifest.kind == "delta" and (file := manifest.deletions):
            files.verify(folder.file(file.name), file.bytes, file.sha256, folder.options)
            deleted = records.unpack_keys(files.read(folder.file(file.name), folder.options))
            for keys in np.array_split(deleted, deleted.nbytes // records.BLOCK_BYTES + 1):
                yield keys, np.zeros((len(keys), 0), np.float32)
        for block in parts.read_all(folder, manifest):
            columns = [block["show"], block["click"]] if counts else []
            values = np.column_stack([*columns, block["weights"]]).astype(np.float32, copy=False)
            if not np.isfinite(values).all():
                raise ValueError(f"{folder.path} has rows that are not finite.")
            yield np.ascontiguousarray(block["key"]), values
    except (OSError, TableError, ValueError) as error:
        raise DamagedTableError(error, saved) from None
