"""The service of a server that has a data directory."""

from collections.abc import Sequence
from typing import Any

from tf_ps import _native
from tf_ps.protos import journal_pb2 as jb
from tf_ps.protos import tf_ps_pb2 as pb
from tf_ps.server.service import INDIRECT_CALLS, Service
from tf_ps.server.wal.directory import Directory
from tf_ps.server.wal.journal import Journal

COMPACT_AFTER = 64 << 20


class JournaledService(Service):
    """Call `journal.recover()` before anything else."""

    def __init__(
        self,
        directory: Directory,
        *arguments: Any,
        sync: bool = False,
        compact_after: int = COMPACT_AFTER,
    ) -> None:
        super().__init__(*arguments)
        self.journal = Journal(self, directory, sync, compact_after)

    def make(self, method: str, request: Any, call_id: str = "") -> Any:
        make = getattr(self, method)
        if method in INDIRECT_CALLS or self.only_reads(method, request):
            return make(request)
        ref = getattr(request, "table", pb.TableRef())
        entry, payloads = jb.Entry(method=method, table_id=ref.id), [request.SerializeToString()]
        extra = len(self.hosted[ref].native.pending_deletions()) if method == "BeginExport" else 0
        with self.journal.committing(), self.journal.recording(entry, payloads, extra):
            response = make(request)
            if method == "ReadRows":  # it has marked the rows that it passed
                marked = pb.ReadRowsRequest.FromString(payloads[0])
                marked.end = response.cursor
                payloads[0] = marked.SerializeToString()
            elif call_id:
                entry.answer.call, entry.answer.response = call_id, response.SerializeToString()
            if method == "BeginExport":
                payloads.append(self.hosted[ref].deletions)
        return response

    def Purge(self, _: pb.Empty) -> pb.Empty:
        self.journal.compactor.compact_now()
        self.journal.directory.sync()  # or a power loss could bring the deleted files back
        return pb.Empty()

    def record_push(self, message: bytes, sessions: Sequence[jb.Session]) -> None:
        with self.journal.committing():
            self.append_push(_native.ReceivedPush(message), sessions)

    def append_push(
        self, push: _native.ReceivedPush, sessions: Sequence[jb.Session], group: int = 0
    ) -> None:
        """Applies a push, or the sum of a `group`'s step, which settles those sessions' pushes.

        Use it inside `journal.committing`.
        """
        entry = jb.Entry(method="Push", table_id=push.envelope[0], sessions=sessions, group=group)
        with self.journal.recording(entry, [push.message]):
            self.apply(push)

    def record_piece(self, message: bytes, session: jb.Session) -> None:
        entry = jb.Entry(method="Piece", sessions=[session])
        with self.journal.committing(), self.journal.recording(entry, [message]):
            pass

    def _load_block(self, write: pb.WriteRowsRequest, block: bytes) -> None:
        """The rows themselves are journaled, so a recovery never needs the checkpoint's files."""
        request = pb.WriteRowsRequest(
            table=write.table,
            epoch=write.epoch,
            mode=write.mode,
            with_state=write.with_state,
            with_stamps=write.with_stamps,
            records=block,
        )
        self.make("WriteRows", request)
