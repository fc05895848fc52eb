"""A client written from protos/tf_ps.proto alone, against a real server."""

import json
import os
import time

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import proto_reflection_descriptor_database as reflection

import tf_ps
from tests.support import everything
from tf_ps.protos import tf_ps_pb2 as pb

INVALID, REFUSED = grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.FAILED_PRECONDITION


def server_of(key, count):
    key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    key = (key ^ key >> 27) * 0x94D049BB133111EB % 2**64
    return ((key ^ key >> 31) >> 32) * count >> 32


class Raw:
    def __init__(self, table):
        self.table, self.session = table, int.from_bytes(os.urandom(8), "little")
        self.channel = grpc.insecure_channel(table.cluster.addresses[0])
        self.key = next(k for k in range(1, 99) if server_of(k, len(table.cluster.addresses)) == 0)
        self.ref = table._placed.ref(0)

    def start(self, method, request, timeout=20):
        data = request if isinstance(request, bytes) else request.SerializeToString()
        return self.channel.unary_unary(f"/tf_ps.v1.TableService/{method}").future(data, timeout)

    def push_request(self, sequence, gradient=-1.0, **fields):
        defaults = {
            "table_id": self.ref.id,
            "table_name": "t",
            "session": self.session,
            "keys": np.uint64([self.key]).tobytes(),
            "gradients": np.float32([gradient]).tobytes(),
            "counts": np.float32([1, 0]).tobytes(),
            "learning_rate": 1.0,
        }
        return pb.PushRequest(sequence=sequence, **{**defaults, **fields})

    def push(self, *arguments, **fields):
        return self.start("Push", self.push_request(*arguments, **fields))

    def pull(self, after_push=0):
        keys = np.uint64([self.key]).tobytes()
        request = pb.PullRequest(
            table_id=self.ref.id,
            session=self.session,
            after_push=after_push,
            keys=keys,
            with_counts=True,
        )
        return self.start("Pull", request)


def values(pull):
    return np.frombuffer(pb.PullResponse.FromString(pull.result()).rows, np.float32).tolist()


@pytest.fixture
def raw(on_servers):
    on_servers(2)
    # The bound makes the order of two updates show in the result.
    optimizer = tf_ps.optimizers.SGD(1.0, bounds=(-5, 5))
    client = Raw(tf_ps.Table("t", 1, optimizer=optimizer, initializer="zeros"))
    yield client
    client.channel.close()


def test_a_retried_push_is_applied_once(raw):
    for call in [raw.push(1) for _ in range(20)]:
        call.result()
    assert values(raw.pull()) == [1, 0, 1]


def test_pushes_apply_in_order_and_waiting_requests_hold_no_thread(raw):
    second = raw.push(2, 3.0)
    pulls = [raw.pull(after_push=2) for _ in range(200)]
    time.sleep(0.2)
    assert values(raw.pull()) == [0, 0, 0]
    assert not second.done()
    raw.push(1, -100.0).result()
    assert all(values(pull) == [2, 0, 2] for pull in pulls)


def test_a_push_that_was_given_up_holds_nothing_back_and_never_lands_late(raw):
    raw.push(2, settled=1).result()
    raw.push(1).result()
    assert values(raw.pull()) == [1, 0, 1]


@pytest.mark.parametrize(
    ("fields", "code", "message"),
    [
        ({"gradient": np.nan}, INVALID, "not finite"),
        ({"gradients": bytes(8)}, INVALID, "`gradients` has 8 bytes"),
        ({"keys": bytes(9)}, INVALID, "`keys` has 9 bytes"),
        ({"counts": b""}, INVALID, "`counts` has 0 bytes"),
        ({"slots": bytes(3)}, INVALID, "`slots`"),
        ({"learning_rate": np.inf}, INVALID, "learning rate"),
        (
            {"keys": np.uint64([next(k for k in range(9) if server_of(k, 2))]).tobytes()},
            INVALID,
            "belong",
        ),
        ({"replica": pb.ReplicaPart(size=2)}, INVALID, "replicas"),
        ({"table_id": 5}, REFUSED, "'t' is unknown"),
        ({"server": 1}, REFUSED, "is server 0"),
        ({"epoch": 3}, REFUSED, "cleared or loaded"),
    ],
)
def test_a_bad_push_is_refused_again_when_repeated_and_uses_up_its_number(
    raw, fields, code, message
):
    for _ in range(2):
        error = raw.push(1, **fields).exception()
        assert error.code() == code
        assert message in error.details()
    assert len(raw.table) == 0
    raw.push(2).result()
    assert values(raw.pull()) == [1, 0, 1]


@pytest.mark.slow
def test_mangled_requests_never_crash_the_server_or_change_a_row(raw):
    raw.push(1).result()
    before, random = everything(raw.table), np.random.default_rng(0)
    samples = {
        "Push": raw.push_request(1, table_id=1),
        "Pull": pb.PullRequest(table_id=raw.ref.id, keys=bytes(24)),
        "ReadRows": pb.ReadRowsRequest(table=raw.ref, end=2**38, with_state=True),
        "WriteRows": pb.WriteRowsRequest(table=raw.ref, records=bytes(49)),
        "OpenTable": pb.OpenTableRequest(name="x", settings='{"dim": 1}'),
    }
    for method, sample in samples.items():
        calls = []
        for _ in range(200):
            data = bytearray(sample.SerializeToString())
            data[random.integers(len(data))] = random.integers(256)
            cut = (
                random.integers(len(data))
                if random.random() < 0.3 and method != "WriteRows"
                else None
            )
            calls.append(raw.start(method, bytes(data[:cut]), timeout=1))
        codes = {call.code() for call in calls}
        assert codes <= {grpc.StatusCode.OK, grpc.StatusCode.DEADLINE_EXCEEDED, INVALID, REFUSED}
    assert everything(raw.table) == before


def test_a_server_touches_no_file_outside_its_root(raw, server_root, tmp_path):
    (server_root / "link").unlink(missing_ok=True)
    (server_root / "link").symlink_to(tmp_path)
    escapes = (
        tmp_path,
        server_root / "link",
        server_root / ".." / tmp_path.name,
        f"{server_root}2",
        ".",
    )
    for path in (f"{folder}/x" for folder in escapes):
        save = pb.SavePartRequest(scan=pb.ReadRowsRequest(table=raw.ref), path=path)
        read = pb.PartRequest(write=pb.WriteRowsRequest(table=raw.ref), part=pb.Part(path=path))
        for method, request in (("SavePart", save), ("VerifyPart", read), ("LoadPart", read)):
            assert (
                "outside this server's --root" in raw.start(method, request).exception().details()
            )
    assert not list(tmp_path.iterdir())


def test_under_its_root_a_server_writes_and_reads_the_parts_itself(raw, server_root, monkeypatch):
    raw.table.assign(np.arange(1, 100), np.ones((99, 1)))
    for name in ("write", "read", "verify"):
        monkeypatch.delattr(f"tf_ps.storage.parts.{name}")
    raw.table.save(server_root / "own")
    raw.table.load(server_root / "own")
    assert len(raw.table) == 99


def test_settings_that_a_request_leaves_out_have_their_defaults(raw):
    identity = pb.Identity.FromString(raw.start("Identify", b"").result())
    settings = '{"dim": 16, "wide": true, "optimizer": {"type": "Adagrad", "epsilon": 1e-7}}'
    request = pb.OpenTableRequest(identity=identity, name="x", create=True, id=9, settings=settings)
    info = pb.TableInfo.FromString(raw.start("OpenTable", request).result())
    assert json.loads(info.settings)["optimizer"]["initial_accumulator_value"] == 0.1
    assert len(tf_ps.Table.attach("x")) == 0  # another client finishes making it


def test_standard_health_checks_and_reflection_answer(raw):
    for service in ("", "tf_ps.v1.TableService"):
        answer = health_pb2_grpc.HealthStub(raw.channel).Check(
            health_pb2.HealthCheckRequest(service=service)
        )
        assert answer.status == answer.SERVING
    database = reflection.ProtoReflectionDescriptorDatabase(raw.channel)
    assert "tf_ps.v1.TableService" in database.get_services()
    assert database.FindFileContainingSymbol("tf_ps.v1.PullRequest").name == "tf_ps.proto"


def part(rank, **fields):
    return {"replica": pb.ReplicaPart(**{"group": 9, "step": 1, "rank": rank, "size": 2, **fields})}


@pytest.mark.slow
def test_the_parts_of_a_step_are_one_update_and_wait_for_each_other(on_servers):
    on_servers(2)
    table = tf_ps.Table("t", 1, optimizer=tf_ps.optimizers.Adagrad(1, 0, 1e-9), initializer="zeros")
    first, second = Raw(table), Raw(table)
    assert first.push(1, -1.0, **part(0, more=True)).exception() is None
    waiting = first.push(2, -2.0, **part(0, piece=1))
    error = waiting.exception()
    assert error.code() == grpc.StatusCode.UNAVAILABLE
    assert "lacks the part of worker 1" in error.details() and len(table) == 0

    pushes = [first.push(2, -2.0, **part(0, piece=1)), second.push(1, -4.0, **part(1))]
    assert [push.exception() for push in pushes] == [None, None]
    assert second.push(1, -4.0, **part(1)).exception() is None  # a repeat
    # Adagrad's first step is 1 whatever the gradient, so two updates would have gone further.
    assert table.rows().select(["show", "weights"]).to_pylist() == [{"show": 3, "weights": [1]}]


def test_one_overflowed_part_makes_the_step_count_only(on_servers):
    on_servers(2)
    table = tf_ps.Table("t", 1, optimizer="sgd", initializer="zeros")
    nothing = {"keys": b"", "gradients": b"", "counts": b""}
    first, second = Raw(table), Raw(table)
    pushes = [first.push(1, **part(0)), second.push(1, **nothing, **part(1, skipped=True))]
    assert [push.exception() for push in pushes] == [None, None]
    assert table.rows().select(["show", "weights"]).to_pylist() == [{"show": 1, "weights": [0]}]
