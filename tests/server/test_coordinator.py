"""Who gets a place in a job, with calls in orders that real processes reach only by chance."""

import asyncio

import pytest

import tf_ps
from tf_ps.protos import meeting_pb2 as pb
from tf_ps.server import coordinator


def request(instance, index=0, count=2, unique=False):
    member = pb.Member(job="j", index=index, count=count, instance=instance)
    return pb.JoinRequest(member=member, unique=unique)


@pytest.mark.parametrize(
    ("rival", "message"),
    [
        (request(2), "worker 0 of this job already"),
        (request(2, unique=True), "worker 0 of this job already"),
        (request(2, index=1, count=3), "has 2 workers, not 3"),
    ],
)
def test_a_worker_has_its_place_before_its_stay_arrives(rival, message):
    async def run():
        server = coordinator.Coordinator()
        await server.Join(request(1))
        joining = asyncio.create_task(server.Join(rival))
        await asyncio.sleep(0)
        staying = asyncio.create_task(server.Stay(request(1).member))
        with pytest.raises(tf_ps.TableError, match=message):
            await joining
        assert not staying.done()

    asyncio.run(run())


def test_a_worker_that_died_before_its_stay_is_replaced_once(monkeypatch):
    monkeypatch.setattr(coordinator, "LOST_AFTER", 0.2)

    async def run():
        server, stays = coordinator.Coordinator(), []

        async def start(instance):
            response = await server.Join(request(instance, unique=True))
            stays.append(asyncio.create_task(server.Stay(request(instance).member)))
            return response.rejoined

        await server.Join(request(1, unique=True))
        return await asyncio.gather(start(2), start(3), return_exceptions=True)

    first, second = sorted(asyncio.run(run()), key=lambda outcome: outcome is not True)
    assert first is True and isinstance(second, tf_ps.TableError)


def test_a_worker_whose_stay_broke_is_replaced_without_a_wait(monkeypatch):
    monkeypatch.setattr(coordinator, "LOST_AFTER", 3600)

    async def run():
        server = coordinator.Coordinator()
        await server.Join(request(1, unique=True))
        staying = asyncio.create_task(server.Stay(request(1).member))
        await asyncio.sleep(0)
        staying.cancel()
        await asyncio.sleep(0)
        return await asyncio.wait_for(server.Join(request(2, unique=True)), 30)

    assert asyncio.run(run()).rejoined
