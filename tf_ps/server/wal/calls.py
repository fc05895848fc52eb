"""What a server must remember of its clients' calls, other than pushes, across a restart."""

from tf_ps import _native
from tf_ps.protos import journal_pb2 as jb
from tf_ps.protos import tf_ps_pb2 as pb
from tf_ps.server.limits import REMEMBERED_CALLS, keep_newest


class Calls:
    """It changes only by the journal's entries, so a replay brings it back exactly."""

    def __init__(self) -> None:
        self.answers: dict[str, bytes] = {}  # by call id
        self.passes: dict[int, jb.Pass] = {}  # by table, those that have entries left
        self.jobs: dict[str, jb.Job] = {}  # by name
        self.locks: dict[int, pb.LockRequest] = {}  # by table, those of the holders

    def note(self, entry: jb.Entry, request: bytes) -> None:
        if entry.method == "Job":
            self._note_job(jb.Job.FromString(request))
        if entry.method == "Lock":
            self.locks[entry.table_id] = pb.LockRequest.FromString(request)
        if entry.method in ("Unlock", "DropTable"):
            ref = pb.TableRef.FromString(request)
            if entry.method == "DropTable" or ref.holder == self.holder_of(ref.id):
                self.locks.pop(ref.id, None)
        if entry.HasField("shards"):
            if entry.shards.end < _native.SHARDS or entry.uncounted:
                self.passes[entry.table_id] = jb.Pass(entry=entry, request=request)
                return
            self.passes.pop(entry.table_id, None)
        if entry.answer.call:
            keep_newest(self.answers, entry.answer.call, entry.answer.response, REMEMBERED_CALLS)

    def holder_of(self, table_id: int) -> int:
        return self.locks.get(table_id, pb.LockRequest()).table.holder

    def save(self, state: jb.State) -> None:
        state.answers.extend(jb.Answer(call=c, response=r) for c, r in self.answers.items())
        state.passes.extend(self.passes.values())
        state.jobs.extend(self.jobs.values())
        state.locks.extend(lock.SerializeToString() for lock in self.locks.values())

    def restore(self, state: jb.State) -> None:
        self.answers = {answer.call: answer.response for answer in state.answers}
        self.passes = {each.entry.table_id: each for each in state.passes}
        self.jobs = {job.name: job for job in state.jobs}
        self.locks = {lock.table.id: lock for lock in map(pb.LockRequest.FromString, state.locks)}

    def _note_job(self, change: jb.Job) -> None:
        old = self.jobs.pop(change.name, jb.Job())
        if not change.count:
            return
        # A new message, because protobuf frees what is taken out of one only with the whole.
        job = self.jobs[change.name] = jb.Job(name=change.name, count=change.count)
        for index, member in (*old.members.items(), *change.members.items()):
            job.members[index].CopyFrom(member)
        job.values.update({key: old.values[key] for key in {*old.values} - {*change.withdrawn}})
        job.values.update(change.values)
