"""Moves rows between a table and its files. A server runs this on itself, a client over RPCs."""

from collections.abc import Callable, Iterator

import numpy as np

from tf_ps.config.table_settings import TableSettings
from tf_ps.protos import tf_ps_pb2 as pb
from tf_ps.storage import parts
from tf_ps.storage.files import StorageOptions
from tf_ps.storage.records import Records, record_type

ReadRows = Callable[[pb.ReadRowsRequest], pb.ReadRowsResponse]


def scan(
    read_rows: ReadRows,
    request: pb.ReadRowsRequest,
    settings: TableSettings,
    withdrawn: list[bytes] | None = None,
) -> Iterator[Records]:
    """Advances `request`, whose selection the caller may tighten between blocks."""
    dtype = record_type(settings, request.with_state, request.with_stamps)
    while request.cursor < request.end:
        response = read_rows(request)
        request.cursor = response.cursor
        if withdrawn is not None:
            withdrawn.append(response.withdrawn)
        yield np.frombuffer(response.records, dtype)


def save_part(
    read_rows: ReadRows,
    request: pb.SavePartRequest,
    settings: TableSettings,
    options: StorageOptions,
) -> pb.SavePartResponse:
    withdrawn: list[bytes] = []
    blocks = scan(read_rows, request.scan, settings, withdrawn)
    with_state, with_stamps = request.scan.with_state, request.scan.with_stamps
    part = parts.write(request.path, blocks, settings, with_state, options, with_stamps)
    return pb.SavePartResponse(part=part, withdrawn=b"".join(withdrawn))
