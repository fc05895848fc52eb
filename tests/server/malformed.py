"""Seeded requests that begin as valid ones, and are then broken."""

import json
import random

import numpy as np

from tf_ps.protos import tf_ps_pb2 as pb
from tf_ps.storage.records import record_type

_ENDINGS = (
    b"\x3a\xff\xff\xff\xff\x0f",  # a field of 4 GiB, with none of its bytes
    b"\x3a" + b"\xff" * 9 + b"\x01",  # one of 2^64 - 1 bytes
    b"\x3a\x10short",
    b"\x08" + b"\x80" * 11,  # a number that never ends
    b"\x09\x01\x02",  # half a fixed64
    b"\x0f",  # no such wire type
)
_SETTINGS = (
    *("{", "[]", "3", '"t"', "{}", '{"dim": 3, "unknown": 1}', '{"dim": 1e400}', "[" * 5000),
    *(json.dumps({"dim": dim}) for dim in (0, -1, 16385, 2**64, "3", None, 1.5, True)),
    *(
        json.dumps({"dim": 3, "wide": True, field: value})
        for field in ("optimizer", "initializer", "admission", "retention", "score", "precision")
        for value in (7, "x", [1], {"type": "x"}, {"type": None}, {"max_bytes": -1})
    ),
    json.dumps({"dim": 3, "wide": True, "retention": {"max_bytes": 10**400}}),
    json.dumps({"dim": 3, "wide": True, "seed": -1}),
)


class Malformer:
    """For a table of 3 + 1 weights in generation 0, on a lone server with `root` as its root."""

    def __init__(self, table, root, seed):
        self._random, self._root = random.Random(seed), root
        self._ref, self._identity = table._placed.ref(0), table._placed.connection.identity(0)
        self._dtype = record_type(table._settings, False)
        self.methods = list(self._valid())

    def next(self):
        """A method, and bytes that it must refuse."""
        choose = self._random.choice
        method = choose(self.methods + ["Push", "Pull", "WriteRows"] * 5)
        request, faults = self._valid()[method]()
        if self._random.random() < 0.2:
            return method, request.SerializeToString() + choose(_ENDINGS)
        field, value = choose(
            [(field, value) for field, values in faults.items() for value in values]
        )
        *path, last = field.split(".")
        target = request
        for name in path:
            target = getattr(target, name)
        setattr(target, last, value(getattr(target, last)) if callable(value) else value)
        return method, request.SerializeToString()

    def mangled(self):
        """A method that keeps the table, and its request with a few bytes changed."""
        method = self._random.choice(
            sorted({*self.methods} - {"Reset", "EndLoad", "SavePart", "Lock"})
        )
        data = bytearray(self._valid()[method]()[0].SerializeToString())
        for _ in range(self._random.randint(1, 3)):
            at = self._random.randrange(len(data))
            data[at : at + self._random.choice([0, 1, 1, 1, 2])] = self._random.randbytes(1)
        return method, bytes(data)

    @staticmethod
    def bundled(method, message):
        """A BundleRequest that holds these bytes as its one Push or Pull."""
        # Field 1 of a PullResponse is written as any message in that field would be.
        field = pb.PullResponse(rows=message).SerializeToString()
        return {"Push": b"\x0a", "Pull": b"\x12"}[method] + field[1:]

    def _valid(self):
        """For each method, a maker of a request and of the values that would spoil each field."""
        rng, ref = self._random, self._ref
        count = rng.randint(1, 40)
        keys = np.uint64(rng.sample(range(1, 400), count))

        def resized(unit):
            def change(data):
                by = rng.choice([n for n in range(-7, 200) if n % unit and n > -len(data)])
                return data[:by] if by < 0 else data + bytes(by)

            return [change] * 3

        def with_float(*values):
            def spoil(data, value):
                floats = np.frombuffer(data, np.float32).copy()
                floats[rng.randrange(len(floats))] = value
                return floats.tobytes()

            return [lambda data, value=value: spoil(data, value) for value in values]

        def astray(prefix):
            return {f"{prefix}.id": [0, ref.id ^ 1], f"{prefix}.server": [1, 2**32 - 1]}

        def records(field=None, value=None):
            rows = np.zeros(count, self._dtype)
            rows["key"], rows["stage"] = keys, 2
            if field:
                rows[field][rng.randrange(count)] = value
            return rows.tobytes()

        def on_table(kind, faults=(), **fields):
            return lambda: (kind(table=ref, **fields), astray("table") | dict(faults))

        step = {"table_id": [0, ref.id ^ 1], "server": [1, 2**32 - 1]}
        paths = [
            "",
            "x",
            "/x",
            f"{self._root}/../x",
            f"{self._root}/data/x",
            f"file://{self._root}/x",
        ]
        scan = pb.ReadRowsRequest(table=ref, end=2**38)
        part = pb.PartRequest(write={"table": ref}, part={"path": f"{self._root}/absent"})
        return {
            "Pull": lambda: (
                pb.PullRequest(table_id=ref.id, keys=keys.tobytes()),
                step | {"keys": resized(8)},
            ),
            "Push": lambda: (
                pb.PushRequest(
                    table_id=ref.id,
                    session=rng.getrandbits(64),
                    sequence=1,
                    keys=keys.tobytes(),
                    gradients=np.ones((count, 4), np.float32).tobytes(),
                    counts=np.ones((count, 2), np.float32).tobytes(),
                    slots=bytes(4 * count),
                    learning_rate=1,
                ),
                step
                | {
                    "sequence": [0],
                    "epoch": [1, 2**64 - 1],
                    "keys": [b"", *resized(1000)],
                    "gradients": resized(1000) + with_float(np.nan, np.inf, -1e30),
                    "counts": [b"", *resized(1000), *with_float(np.nan, np.inf, -1)],
                    "slots": resized(1000),
                    "learning_rate": [np.nan, -1, np.inf],
                    "wide_learning_rate": [np.nan, -1],
                    "replica.size": [2, 2**32 - 1],
                },
            ),
            "WriteRows": on_table(
                pb.WriteRowsRequest,
                {
                    "epoch": [1, 2**64 - 1],
                    "mode": [3, -1, 2**31 - 1],
                    "pending_deletions": [b"x", bytes(9)],
                    "records": [
                        *resized(self._dtype.itemsize),
                        lambda _: records("stage", rng.randint(3, 255)),
                        lambda _: records("show", np.nan),
                        lambda _: records("weights", np.inf),
                    ],
                },
                mode="ASSIGN",
                records=records(),
            ),
            "ReadRows": on_table(
                pb.ReadRowsRequest,
                {
                    "epoch": [1],
                    "cursor": [2**38 + 1, 2**64 - 1],
                    "end": [2**38 + 1, 2**64 - 1],
                    "keys": [b"x", bytes(15)],
                    "selection.kind": [2, 3, 4, -1],
                },
                end=2**38,
            ),
            "EraseRows": on_table(pb.EraseRowsRequest, {"keys": resized(8)}, keys=keys.tobytes()),
            "SetPolicy": on_table(pb.SetPolicyRequest, {"settings": _SETTINGS}),
            "DescribeTable": on_table(pb.DescribeTableRequest),
            "Lock": lambda: (
                pb.LockRequest(table={"id": ref.id, "holder": 1}, seconds=1e-3),
                {"table.holder": [0], "seconds": [0, -1, 61, np.nan]},
            ),
            "Shrink": on_table(pb.ShrinkRequest, age=True, evict=True),
            "Reset": on_table(pb.ResetRequest, {"epoch": [0]}, epoch=1),
            "EndLoad": on_table(pb.EndLoadRequest, {"epoch": [1]}),
            "BeginExport": on_table(pb.ExportRequest, id="e"),
            "CommitExport": on_table(pb.ExportRequest, {"id": ["", "other"]}, id="e"),
            "ReadDeletions": on_table(pb.ReadDeletionsRequest, {"export_id": ["other"]}),
            "TakeRows": on_table(pb.TakeRowsRequest, astray("source") | {"epoch": [0]}, source=ref),
            "Claim": lambda: (
                pb.Identity(cluster_id=1, count=1),
                {"cluster_id": [0], "index": [1], "count": [0]},
            ),
            "OpenTable": lambda: (
                pb.OpenTableRequest(
                    identity=self._identity, name="new", create=True, id=5, settings='{"dim": 1}'
                ),
                {
                    "identity.cluster_id": [0],
                    "name": ["", "../x", "a b", "x" * 999],
                    "id": [0, ref.id],
                    "settings": ["", "null", *_SETTINGS],
                },
            ),
            "SavePart": lambda: (
                pb.SavePartRequest(scan=scan, path=f"{self._root}/part"),
                astray("scan.table") | {"path": paths},
            ),
            "VerifyPart": lambda: (part, astray("write.table") | {"part.path": paths}),
            "LoadPart": lambda: (part, astray("write.table") | {"part.path": paths}),
        }
