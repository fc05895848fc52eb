"""A real table server that waits before each pull, push and bundle, as a distant one seems to.

It serves gRPC alone.
"""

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
    from tf_ps.protos.tf_ps_pb2 import BundleRequest
    from tf_ps.server.calls.handlers import Handlers
    from tf_ps.server.calls.host import SingleHost
    from tf_ps.server.serve import serve
    from tf_ps.server.service import Service

    turn = asyncio.Lock() if pushes_queue else nullcontext()

    class Delayed(Handlers):
        async def step(self, method, right, message):
            bundled = method == "Bundle" and BundleRequest.FromString(message).pushes
            if method == "Push" or bundled:
                async with turn:
                    await asyncio.sleep(push_seconds)
            else:
                await asyncio.sleep(pull_seconds)
            return await super().step(method, right, message)

    def announce(address):
        print(address, flush=True)

    serve(
        SingleHost(Delayed(Service())),
        "127.0.0.1:0",
        data_port=None,
        parent_pid=os.getppid(),
        on_ready=announce,
    )


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
