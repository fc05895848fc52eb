"""Requests written from protos/tf_ps.proto alone."""

import grpc
import numpy as np

from tf_ps.protos import tf_ps_pb2 as pb


def start(channel, method, request, metadata=None, timeout=60, service="TableService"):
    data = request if isinstance(request, bytes) else request.SerializeToString()
    call = channel.unary_unary(f"/tf_ps.v1.{service}/{method}")
    return call.future(data, timeout, tuple((metadata or {}).items()))


def ask(address, *arguments, **options):
    """The ended call, made on a connection of its own."""
    with grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
        call = start(channel, *arguments, **options)
        call.exception()
        return call


def push_request(table, sequence, key=1, gradient=-1.0, session=1, **fields):
    """For a table of one weight."""
    defaults = {
        "table_id": table._placed.id,
        "table_name": table.name,
        "keys": np.uint64([key]).tobytes(),
        "gradients": np.float32([gradient]).tobytes(),
        "counts": np.float32([1, 0]).tobytes(),
        "learning_rate": 1.0,
    }
    return pb.PushRequest(session=session, sequence=sequence, **{**defaults, **fields})
