"""The coordinator of protos/meeting.proto. It runs on the event loop: waiting holds no thread."""

import asyncio
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, cast

from tf_ps.errors import TableError
from tf_ps.protos import journal_pb2 as jb
from tf_ps.protos import meeting_pb2 as pb
from tf_ps.rpc.protocol import LONGEST_WAIT

MAX_MEMBERS, MAX_JOBS, MAX_POSTED_BYTES = 4096, 1024, 1 << 30
# A member whose connection broke may only be reconnecting.
LOST_AFTER = 3.0
# After its chief has finished, a job's servers wait this long for a lost worker to come back.
GIVE_UP_AFTER = 15.0
_FORGET_AFTER = 24 * 3600


@dataclass
class _MemberState:
    instance: int
    rejoined: bool = False
    stays: int = 0
    left_as: "pb.Presence.State | None" = None
    since: float = field(default_factory=time.monotonic)
    has_stayed: bool = False

    def presence(self) -> pb.Presence:
        state = self.left_as or (pb.Presence.PRESENT if self.is_present else pb.Presence.LOST)
        return pb.Presence(state=state, seconds=time.monotonic() - self.since)

    @property
    def is_present(self) -> bool:
        return self.left_as is None and (
            self.stays > 0 or time.monotonic() - self.since < LOST_AFTER
        )

    @property
    def is_arriving(self) -> bool:
        """Between its Join and its first Stay, when nothing tells it from a dead process."""
        return self.is_present and not self.has_stayed


@dataclass
class _Job:
    count: int
    members: dict[int, _MemberState] = field(default_factory=dict)
    values: dict[str, bytes] = field(default_factory=dict)
    clocks: dict[str, dict[int, int]] = field(default_factory=dict)
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    def roster(self) -> list[pb.Presence]:
        members = (self.members.get(index) for index in range(self.count))
        return [state.presence() if state else pb.Presence() for state in members]

    def may_give_way_to(self, request: pb.JoinRequest) -> bool:
        """Whether that could be of a new job with this one's name."""
        member = request.member
        return not request.unique and (member.index in self.members or member.count != self.count)

    def notify(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()

    async def wait_until(self, condition: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not condition() and (left := deadline - time.monotonic()) > 0:
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self.changed.wait(), left)

    def stop_clocks(self, index: int) -> None:
        for clocks in self.clocks.values():
            if clocks.pop(index, None) is not None:
                self.notify()

    @property
    def is_over(self) -> bool:
        """Never before the chief has finished: until then the rows may be the only copy."""
        chief, *others = self.roster()
        return chief.state == pb.Presence.FINISHED and all(
            each.state == pb.Presence.FINISHED
            or (
                each.state in (pb.Presence.LOST, pb.Presence.FAILED)
                and each.seconds > GIVE_UP_AFTER
            )
            for each in others
        )


class Coordinator:
    def __init__(self, saved: Iterable[jb.Job] | None = None) -> None:
        """Given the jobs of a journal, it goes on from those, and has changes to take."""
        self._jobs: dict[str, _Job] = {}
        self._posted_bytes = 0
        self._closing = False
        self._changes: list[jb.Job] | None = None if saved is None else []
        for each in saved or ():
            job = self._jobs[each.name] = _Job(each.count)
            for index, member in each.members.items():
                left_as = cast("pb.Presence.State", member.left_as) or None
                job.members[index] = _MemberState(member.instance, member.rejoined, 0, left_as)
            for key, value in each.values.items():
                self._set(job, key, value)

    def take_changes(self) -> list[jb.Job]:
        changes = self._changes or []
        if changes:
            self._changes = []
        return changes

    @property
    def jobs_are_over(self) -> bool:
        return bool(self._jobs) and all(job.is_over for job in self._jobs.values())

    def close(self) -> None:
        """Ends the Stay calls, for which a graceful stop would wait."""
        self._closing = True
        for job in self._jobs.values():
            job.notify()

    def forget_idle(self) -> None:
        for name, job in list(self._jobs.items()):
            roster = [state.presence() for state in job.members.values()]
            if all(p.state != pb.Presence.PRESENT and p.seconds > _FORGET_AFTER for p in roster):
                self._forget(name)

    async def Join(self, request: pb.JoinRequest) -> pb.JoinResponse:
        member = request.member
        while self._would_displace_an_arrival(request):
            await asyncio.sleep(0.01)
        job = self._jobs.get(member.job)
        before = job.members.get(member.index) if job else None
        if before and before.instance == member.instance:
            return pb.JoinResponse(rejoined=before.rejoined)
        if before and before.stays and before.left_as is None:
            raise TableError(
                f"Another process is worker {member.index} of this job already. Give each worker "
                "its own index, and each job on these servers its own name."
            )
        if job and job.may_give_way_to(request):
            others = (state for index, state in job.members.items() if index != member.index)
            if not any(state.stays and state.left_as is None for state in others):
                self._forget(member.job)
                before = None
        job = self._job_of(member)
        job.members[member.index] = _MemberState(member.instance, rejoined=before is not None)
        job.stop_clocks(member.index)
        self._note_change(member)
        return pb.JoinResponse(rejoined=before is not None)

    async def Stay(self, member: pb.Member) -> pb.Done:
        job, state = self._state_of(member)
        state.stays += 1
        state.has_stayed = True
        try:
            while state.left_as is None and not self._closing:
                await job.changed.wait()
        finally:
            state.stays -= 1
            state.since = time.monotonic()
        return pb.Done()

    async def Leave(self, request: pb.LeaveRequest) -> pb.Done:
        job, state = self._state_of(request.member)
        state.left_as = pb.Presence.FAILED if request.failed else pb.Presence.FINISHED
        state.since = time.monotonic()
        self._note_change(request.member)
        job.notify()
        return pb.Done()

    async def Post(self, request: pb.PostRequest) -> pb.Done:
        job, _ = self._state_of(request.member)
        for key in request.withdrawn:
            self._set(job, key, None)
        if self._posted_bytes + request.ByteSize() > MAX_POSTED_BYTES:
            raise TableError(f"The jobs on this server may post {MAX_POSTED_BYTES} bytes in all.")
        for key, value in request.values.items():
            self._set(job, key, value)
        self._note_change(request.member, values=request.values, withdrawn=request.withdrawn)
        job.notify()
        return pb.Done()

    async def Await(self, request: pb.AwaitRequest) -> pb.AwaitResponse:
        member, keys = request.member, list(request.keys)
        job = (
            self._state_of(member)[0] if member.instance else self._jobs.get(member.job) or _Job(0)
        )
        if request.rests:
            job.stop_clocks(member.index)  # or it and a worker that it awaits would wait for ever
        seconds = min(request.seconds, LONGEST_WAIT)
        await job.wait_until(lambda: all(key in job.values for key in keys), seconds)
        missing = [key for key in keys if key not in job.values]
        sent = keys if request.partial or not missing else []
        values = {key: job.values[key] for key in sent if key in job.values}
        return pb.AwaitResponse(values=values, missing=missing, roster=job.roster())

    async def Tick(self, request: pb.TickRequest) -> pb.TickResponse:
        job, me = self._state_of(request.member)[0], request.member.index
        clocks = job.clocks.setdefault(request.name[:256], {})

        def others() -> dict[int, int]:
            for index in [i for i in clocks if i != me and not job.members[i].is_present]:
                del clocks[index]
            return {index: clock for index, clock in clocks.items() if index != me}

        def behind() -> list[int]:
            return [i for i, clock in others().items() if clock + request.lead < request.clock]

        if request.kind == pb.TickRequest.STEP and me in clocks:
            await job.wait_until(lambda: not behind(), 1.0)
            if waited_for := behind():
                return pb.TickResponse(behind=waited_for)
        lapsed = request.kind == pb.TickRequest.STEP and me not in clocks
        if request.kind == pb.TickRequest.STOP:
            clocks.pop(me, None)
        elif request.kind == pb.TickRequest.START or lapsed:
            clocks[me] = min(others().values(), default=request.clock)
        else:
            clocks[me] = request.clock
        job.notify()
        return pb.TickResponse(clock=clocks.get(me, 0), lapsed=lapsed)

    def _would_displace_an_arrival(self, request: pb.JoinRequest) -> bool:
        member = request.member
        if (job := self._jobs.get(member.job)) is None:
            return False
        before = job.members.get(member.index)
        if before and before.instance == member.instance:
            return False
        if job.may_give_way_to(request):
            return any(state.is_arriving for state in job.members.values())
        return before is not None and before.is_arriving

    def _job_of(self, member: pb.Member) -> _Job:
        if not (member.instance and member.index < member.count <= MAX_MEMBERS):
            raise ValueError(
                f"A member needs an instance, and an index below a count of at most {MAX_MEMBERS}."
            )
        if member.job not in self._jobs:
            if len(self._jobs) >= MAX_JOBS:  # the oldest that is over makes room
                over = next((name for name, job in self._jobs.items() if job.is_over), None)
                if over is None:
                    raise TableError(f"This server has {MAX_JOBS} unfinished jobs already.")
                self._forget(over)
            self._jobs[member.job] = _Job(member.count)
        job = self._jobs[member.job]
        if job.count != member.count:
            raise TableError(
                f"The job under way on these servers has {job.count} workers, not {member.count}. "
                "Give every worker the same count, and each job its own name."
            )
        return job

    def _state_of(self, member: pb.Member) -> tuple[_Job, _MemberState]:
        """Made if it is unknown: the server may have restarted since the Join."""
        job = self._job_of(member)
        state = job.members.setdefault(member.index, _MemberState(member.instance))
        if state.instance != member.instance:
            raise TableError(f"Another process has taken over as worker {member.index}.")
        return job, state

    def _note_change(self, member: pb.Member, **posted: Any) -> None:
        if self._changes is not None:
            state = self._jobs[member.job].members[member.index]
            known = jb.Job.Member(
                instance=state.instance, rejoined=state.rejoined, left_as=state.left_as
            )
            members = {member.index: known}
            self._changes.append(
                jb.Job(name=member.job, count=member.count, members=members, **posted)
            )

    def _set(self, job: _Job, key: str, value: bytes | None) -> None:
        if key in job.values:
            self._posted_bytes -= len(key) + len(job.values.pop(key))
        if value is not None:
            job.values[key] = value
            self._posted_bytes += len(key) + len(value)

    def _forget(self, name: str) -> None:
        job = self._jobs.pop(name)
        if self._changes is not None:
            self._changes.append(jb.Job(name=name))
        for key in list(job.values):
            self._set(job, key, None)
