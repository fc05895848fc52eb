"""What a server must remember of its clients across a restart."""

from tf_ps import _native
from tf_ps.errors import TableError
from tf_ps.protos import journal_pb2 as jb
from tf_ps.server.limits import MAX_SESSIONS, REMEMBERED_CALLS, keep_newest

_REMEMBERED_RUNS, _REMEMBERED_STEPS = 4096, 64


class SessionState:
    """It changes only by the journal's entries, so a replay brings it back exactly."""

    def __init__(self) -> None:
        self.sessions: dict[int, jb.Session] = {}
        self.answers: dict[str, bytes] = {}
        # Of synchronous steps that are not whole yet, by table and group, and then by rank.
        self._pieces: dict[tuple[int, int], dict[int, list[bytes]]] = {}
        self._runs: dict[int, int] = {}  # each process that wrote here, and its last position
        self.run = 0

    def note(self, entry: jb.Entry, payload: bytes, position: int) -> None:
        if entry.run:
            self.run = entry.run
            keep_newest(self._runs, self.run, position, _REMEMBERED_RUNS)
        self._runs[self.run] = position
        if entry.method == "Piece":
            self._hold(payload)
        elif entry.group:
            self._pieces.pop((entry.table_id, entry.group), None)
        for session in entry.sessions:
            keep_newest(self.sessions, session.id, session, MAX_SESSIONS)
        if entry.answer.call:
            keep_newest(self.answers, entry.answer.call, entry.answer.response, REMEMBERED_CALLS)

    def pieces(self) -> list[bytes]:
        return [p for ranks in self._pieces.values() for held in ranks.values() for p in held]

    def _hold(self, message: bytes) -> None:
        push = _native.ReceivedPush(message)
        group, _, rank, _, piece, _ = push.replica
        step = push.envelope[0], group
        ranks = self._pieces.get(step, {})
        ranks[rank] = [*ranks.get(rank, [])[:piece], message]
        keep_newest(self._pieces, step, ranks, _REMEMBERED_STEPS)

    def check(self, lsn: str) -> None:
        """The client was told that the changes up to this log sequence number are safe."""
        run, _, position = lsn.partition(".")
        last = self._runs.get(int(run, 16))
        if last is None and len(self._runs) >= _REMEMBERED_RUNS:
            return
        if (last or 0) < int(position):
            raise TableError(
                "This server was restarted without changes that it had acknowledged: its data "
                "directory was emptied, replaced by an older copy, or cut short by a power loss. "
                "Connect again, and load a checkpoint."
            )

    def save(self, state: jb.State) -> None:
        state.sessions.extend(self.sessions.values())
        state.answers.extend(jb.Answer(call=c, response=r) for c, r in self.answers.items())
        state.runs.extend(jb.Run(id=run, position=last) for run, last in self._runs.items())

    def restore(self, state: jb.State, pieces: list[bytes]) -> None:
        for piece in pieces:
            self._hold(piece)
        self.sessions = {session.id: session for session in state.sessions}
        self.answers = {answer.call: answer.response for answer in state.answers}
        self._runs = {run.id: run.position for run in state.runs}
        self.run = state.runs[-1].id if state.runs else 0
