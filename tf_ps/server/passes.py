"""Calls that go over every row of a table, some shards at a time and in order.

`begin` makes the change as far as any request can tell, and is what a journal puts in order. The
rows in memory are gone over in `finish`, beside pulls and pushes (cc/table/rows/sweep.h).
"""

import logging
from typing import Any

from tf_ps import _native
from tf_ps.server.hosted import HostedTable

logger = logging.getLogger("tf_ps")

METHODS = {"Shrink", "BeginExport", "CommitExport"}
# Of a table, that a pass begins at a time; but at least one shard.
PASS_BYTES = 16 << 20


def pieces(table: HostedTable, start: int = 0) -> list[range]:
    at_once = max(_native.SHARDS * PASS_BYTES // (table.native.allocated_bytes + 1), 1)
    if table.native.is_tiered:  # what `prepare` finds out about rows on disk takes memory
        at_once = 1
    firsts = range(start, _native.SHARDS, at_once)
    return [range(first, min(first + at_once, _native.SHARDS)) for first in firsts]


def run(table: HostedTable, method: str, request: Any) -> int:
    """A whole pass without a journal. Returns the number of rows that it evicted."""
    evicted = 0
    with table.changing:
        for shards in pieces(table):
            prepare(table, method, request, shards)
            begin(table, method, request, shards)
            evicted += finish(table, method, shards)
        table.evicted_by_shrink += evicted
    return evicted


def prepare(table: HostedTable, method: str, request: Any, shards: range) -> None:
    """Does what would make `begin` slow, so call it before pushes have to wait."""
    table.native.finish_upkeep(shards.start, shards.stop)
    if method == "Shrink":
        _judge_cold_rows(table, request, shards)


def begin(table: HostedTable, method: str, request: Any, shards: range) -> None:
    native = table.native
    if method == "Shrink":
        _judge_cold_rows(table, request, shards)  # those that have gone to the disk since
        native.begin_shrink(shards.start, shards.stop, request.age, request.evict)
    elif method == "BeginExport":
        found = native.begin_export(shards.start, shards.stop)
        table.deletions = [*table.deletions, found] if shards.start else [found]
        table.export_under_way = request.id
    else:
        table.check_export(request.id)
        native.commit_export(shards.start, shards.stop)
        if shards.stop == _native.SHARDS:
            table.last_export, table.export_under_way, table.deletions = request.id, "", []


def finish(table: HostedTable, method: str, shards: range) -> int:
    """Returns the number of rows that the pass evicted from these shards."""
    if method == "Shrink":
        return table.native.finish_shrink(shards.start, shards.stop)
    table.native.finish_upkeep(shards.start, shards.stop)
    return 0


def _judge_cold_rows(table: HostedTable, request: Any, shards: range) -> None:
    if request.evict and (
        damage := table.native.prepare_shrink(shards.start, shards.stop, request.age)
    ):
        fields = {"event": "damaged", "table": table.name}
        logger.error("A shrink of '%s' leaves rows out: %s", table.name, damage, extra=fields)
