import asyncio

from tf_ps.errors import ServerUnavailableError
from tf_ps.server.calls.sessions import Session


def test_a_repeat_takes_over_from_an_original_that_ends_without_effect():
    async def both():
        session, give_up, applied = Session(), asyncio.Event(), []

        async def timed_out():
            await give_up.wait()
            raise ServerUnavailableError("lacks the part of worker 1")

        original = asyncio.create_task(session.push(1, timed_out))
        repeat = asyncio.create_task(session.push(1, lambda: applied.append("repeat")))
        await asyncio.sleep(0)
        original.cancel()  # its connection has ended
        assert not applied
        give_up.set()
        await asyncio.wait_for(repeat, 10)
        await session.push(1, lambda: applied.append("again"))
        return applied

    assert asyncio.run(both()) == ["repeat"]
