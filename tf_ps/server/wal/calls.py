"""What a server must remember of its clients' calls, other than pushes, across a restart."""

from tf_ps import _native
from tf_ps.protos import journal_pb2 as jb
from tf_ps.server.limits import REMEMBERED_CALLS, keep_newest


class Calls:
    """It changes only by the journal's entries, so a replay brings it back exactly."""

    def __init__(self) -> None:
        self.answers: dict[str, bytes] = {}  # by call id
        self.passes: dict[int, jb.Pass] = {}  # by table, those that have shards left

    def note(self, entry: jb.Entry, request: bytes) -> None:
        if entry.HasField("shards"):
            if entry.shards.end < _native.SHARDS:
                self.passes[entry.table_id] = jb.Pass(entry=entry, request=request)
                return
            self.passes.pop(entry.table_id, None)
        if entry.answer.call:
            keep_newest(self.answers, entry.answer.call, entry.answer.response, REMEMBERED_CALLS)

    def save(self, state: jb.State) -> None:
        state.answers.extend(jb.Answer(call=c, response=r) for c, r in self.answers.items())
        state.passes.extend(self.passes.values())

    def restore(self, state: jb.State) -> None:
        self.answers = {answer.call: answer.response for answer in state.answers}
        self.passes = {each.entry.table_id: each for each in state.passes}
