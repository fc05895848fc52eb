"""A real table server that waits before each pull, push and bundle, as a distant one seems to."""

import asyncio
import os
import subprocess
import sys
from contextlib import contextmanager, nullcontext


@contextmanager
def delayed_server(pull_seconds, push_seconds=None, pushes_queue=False):
    """Gives the server's address and process id. With `pushes_queue`, they wait one at a time."""
    delays = [str(pull_seconds), str(pull_seconds if push_seconds is None else push_seconds)]
    command = [sys.executable, __file__, *delays, str(int(pushes_queue))]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip(), process.pid
        finally:
            process.terminate()


def main(pull_seconds, push_seconds, pushes_queue):
    from tf_ps import _native
    from tf_ps.server.calls.handlers import Handlers
    from tf_ps.server.serve import serve
    from tf_ps.server.service import Service

    turn = asyncio.Lock() if pushes_queue else nullcontext()

    class Delayed(Handlers):
        async def pull(self, *request):
            await asyncio.sleep(pull_seconds)
            return await super().pull(*request)

        async def push(self, message):
            async with turn:
                await asyncio.sleep(push_seconds)
            return await super().push(message)

        async def bundle(self, message, right):
            if _native.read_bundle(message)[0]:
                async with turn:
                    await asyncio.sleep(push_seconds)
            else:
                await asyncio.sleep(pull_seconds)
            return await super().bundle(message, right)

    def announce(address):
        print(address, flush=True)

    serve(Delayed(Service()), "127.0.0.1:0", parent_pid=os.getppid(), on_ready=announce)


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
