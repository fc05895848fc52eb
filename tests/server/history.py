"""Seeded changes of every kind, as the requests that a server gets."""

import asyncio
import itertools
import json
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
from google.protobuf.message import DecodeError

import tf_ps
from tf_ps import _native
from tf_ps.protos import journal_pb2 as jb
from tf_ps.protos import tf_ps_pb2 as pb
from tf_ps.rpc.credentials import Right
from tf_ps.server.calls.handlers import Handlers
from tf_ps.server.wal.directory import Directory
from tf_ps.server.wal.service import JournaledService
from tf_ps.storage.records import record_type

IDENTITY = pb.Identity(cluster_id=7, count=1, complete=True)
_SESSIONS = itertools.count(1000)
_STAGED = {
    "dim": 3,
    "wide": True,
    "precision": "bfloat16",
    "optimizer": {"type": "Adam"},
    "admission": {"type": "Count", "shows": 2},
}
SCHEMAS = {1: _STAGED, 2: _STAGED, 3: {"dim": 1}}


def recovered(path, **options):
    directory = Directory(path)
    service = JournaledService(directory, **{"compact_after": 1 << 60, **options})
    try:
        service.recover()
    except BaseException:
        directory.close()
        raise
    return service


def perform(service, method, request):
    """The answer in a form that can be compared, or the refusal."""
    try:
        if method != "Push":
            answer = service.call(method, type(request).FromString(request.SerializeToString()))
        else:
            return push(service, request)
    except (ValueError, tf_ps.TableError) as error:
        return str(error)
    if method == "ReadRows":
        table = service.hosted[request.table]
        size = record_type(table.settings, request.with_state, request.with_stamps).itemsize
        return in_order(answer.records, size), in_order(answer.withdrawn, 8), answer.cursor
    if method == "ReadDeletions":
        return in_order(answer.keys, 8)
    if isinstance(answer, pb.TableInfo):
        clear_what_differs_between_copies(answer)
    return answer


def clear_what_differs_between_copies(info):
    for name in ("allocated_bytes", "rows_on_disk", "disk_bytes", "memory_hits", "disk_hits"):
        info.ClearField(name)


def push(service, request):
    """Through the native dispatcher, as the first push of a client of its own."""

    async def serve():
        handlers = Handlers(service)
        handlers.open()
        try:
            await handlers.step("Push", Right.WRITE, message)
        finally:
            handlers.close()

    message = request.SerializeToString()
    message += pb.PushRequest(session=next(_SESSIONS), sequence=1).SerializeToString()
    asyncio.run(serve())


def in_order(packed, size):
    return np.sort(np.frombuffer(packed, f"V{size}")).tobytes()


def contents(service):
    """All that a client can see."""
    seen = [service.hosted.identity]
    for table in service.hosted.tables.values():
        ref, generation = pb.TableRef(id=table.id), table.info().epoch
        scan = pb.ReadRowsRequest(
            table=ref, epoch=generation, with_state=True, with_stamps=True, end=_native.END_OF_SCAN
        )
        seen += [
            perform(service, "DescribeTable", pb.DescribeTableRequest(table=ref)),
            perform(service, "ReadRows", scan),
            perform(service, "ReadDeletions", pb.ReadDeletionsRequest(table=ref)),
            (table.export_under_way, in_order(b"".join(table.deletions), 8)),
        ]
    return seen


def is_piece_before_others(fields):
    with suppress(DecodeError):  # the snapshot's first frame is no Image
        return jb.Image.FromString(fields).more


class History:
    """Looks at `service` to choose a change that mostly makes sense."""

    def __init__(self, service, seed, keys=1500, tiers=False):
        self._service, self._random, self._keys = service, np.random.default_rng(seed), keys
        self._step, self._tiers = 0, tiers
        if tiers:  # the service that is looked at keeps its rows in memory all the same
            service.hosted.cold_place = SimpleNamespace(configure=lambda *_: None)

    def next(self, across_tables=True, after=None):
        """`after` a frame of a snapshot, it is one that need not wait for the next."""
        is_amid_shard = after and len(after) == 2 and is_piece_before_others(after[0])
        while True:
            method, request = self._next(across_tables and not after)
            if method == "Push" or not is_amid_shard:
                return method, request

    def _next(self, across_tables):
        hosted, random = self._service.hosted, self._random
        self._step += 1
        if not hosted.identity.cluster_id:
            return "Claim", IDENTITY
        number = int(random.choice([1, 1, 2, 3]))
        if number not in hosted.tables:
            fields = {"name": f"t{number}", "id": number, "settings": self._settings(number)}
            return "OpenTable", pb.OpenTableRequest(identity=IDENTITY, create=True, **fields)
        table, ref = hosted.tables[number], pb.TableRef(id=number)
        generation, export = table.info().epoch, table.export_under_way
        keys = np.unique(random.integers(1, self._keys, self._keys // 5, np.uint64))
        if _native.Replayable(table.native).state and random.random() < 0.4:
            ending = {"complete": random.random() < 0.8, "step": 5, "last_export": "saved"}
            return "EndLoad", pb.EndLoadRequest(table=ref, epoch=generation, **ending)

        odds = {"Push": 40, "WriteRows": 8, "EraseRows": 4, "Shrink": 4, "SetPolicy": 3}
        odds |= {"BeginExport": 1 if export else 9, "ReadRows": 12 * bool(export)}
        odds |= {"CommitExport": 4, "Reset": 1, "DropTable": 0.4, "TakeRows": 2 * across_tables}
        method = str(random.choice(list(odds), p=np.divide([*odds.values()], sum(odds.values()))))
        first = int(random.integers(_native.END_OF_SCAN // 2))
        source = hosted.tables.get(2)
        return method, {
            "Push": lambda: pb.PushRequest(
                table_id=number,
                keys=keys.tobytes(),
                gradients=self._floats(len(keys), table.settings.width).tobytes(),
                counts=random.integers(0, 3, (len(keys), 2)).astype(np.float32).tobytes(),
                epoch=generation + (random.random() < 0.03),
                step=self._step,
                learning_rate=0.1,
                wide_learning_rate=0.2,
                halvings=random.random() * (random.random() < 0.1),
                wide_halvings=random.random() * (random.random() < 0.05),
            ),
            "WriteRows": lambda: pb.WriteRowsRequest(
                table=ref,
                epoch=generation,
                mode=int(random.integers(3)),
                records=self._records(table, keys[::3]),
                pending_deletions=keys[:2].tobytes(),
                applied=f"applied {self._step}",
            ),
            "EraseRows": lambda: pb.EraseRowsRequest(table=ref, keys=keys[::2].tobytes()),
            "Shrink": lambda: pb.ShrinkRequest(table=ref, age=True, evict=True),
            "SetPolicy": lambda: pb.SetPolicyRequest(table=ref, settings=self._settings(number)),
            "BeginExport": lambda: pb.ExportRequest(table=ref, id=f"export {self._step}"),
            "ReadRows": lambda: pb.ReadRowsRequest(
                table=ref,
                epoch=generation,
                cursor=first,
                end=first + _native.END_OF_SCAN // 2,
                selection=pb.Selection(
                    kind="DELTA", export_id=export, min_score=0.5, max_unseen_days=1
                ),
            ),
            "CommitExport": lambda: pb.ExportRequest(table=ref, id=export),
            "Reset": lambda: pb.ResetRequest(
                table=ref,
                epoch=generation + 1,
                loading=random.random() < 0.5,
                halvings={"vector": random.integers(2)},
            ),
            "DropTable": lambda: ref,
            "TakeRows": lambda: pb.TakeRowsRequest(
                table=pb.TableRef(id=1),
                source=pb.TableRef(id=2),
                epoch=source.info().epoch if source else 0,
                replace=random.random() < 0.5,
            ),
        }[method]()

    def _floats(self, *shape):
        return self._random.standard_normal(shape, np.float32)

    def _records(self, table, keys):
        rows = np.zeros(len(keys), record_type(table.settings, False))
        rows["key"], rows["stage"], rows["show"] = keys, 2, 3
        rows["weights"] = self._floats(len(keys), table.settings.width)
        return rows.tobytes()

    def _settings(self, number):
        budget = [None, 25 * self._keys, 45 * self._keys][self._random.integers(3)]
        retention = {"decay": 0.9, "min_score": 0.2, "max_unseen_days": 3, "max_bytes": budget}
        settings = {**SCHEMAS[number], "retention": retention}
        if self._tiers and (memory := self._random.integers(-1, 4) * 2 * self._keys) >= 0:
            settings["tiering"] = {"memory_bytes": int(memory)}
        return json.dumps(settings)
