"""Real servers to kill and restart, and a connection that loses their replies."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest

import tf_ps

KEYS = np.arange(1, 101)
ONES = np.ones((100, 1))


def counting_table(name="t", **settings):
    return tf_ps.Table(
        name, 1, optimizer=tf_ps.optimizers.SGD(1.0), initializer="zeros", **settings
    )


class Server:
    """`tf-ps server`, which comes back at the same address."""

    def __init__(self, *flags, address="127.0.0.1:0", environment=(), wrapper=(), main="tf_ps"):
        self.flags, self.address, self.lines = [str(flag) for flag in flags], address, []
        self._main = main
        self._environment, self._wrapper = {**os.environ, **dict(environment)}, wrapper

    def spawn(self):
        command = [*self._wrapper, sys.executable, "-m", self._main, "server", "--log-format=json"]
        self.process = subprocess.Popen(
            [*command, f"--listen={self.address}", *self.flags],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env=self._environment,
        )
        self._reader = threading.Thread(target=self.lines.extend, args=[self.process.stderr])
        self._reader.start()

    def await_ready(self):
        line = self.process.stdout.readline()
        assert re.fullmatch(r"listening on \S+\n", line), (self.kill(), self.lines)
        self.address = line.split()[-1]

    def start(self):
        self.spawn()
        self.await_ready()
        return self

    def kill(self):
        self.process.kill()
        self._reader.join()
        with self.process:
            pass

    def restart(self):
        self.kill()
        self.start()

    def events(self, name):
        records = (json.loads(line) for line in list(self.lines) if line.startswith("{"))
        return [record for record in records if record.get("event") == name]

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()


def certify(folder, name):
    if not shutil.which("openssl"):
        pytest.skip("making a certificate needs openssl")
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 "
        f"-subj /CN={name} -addext subjectAltName=IP:127.0.0.1 -keyout {name}.key -out {name}.pem"
    )
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder / f"{name}.pem"


def newest(directory, kind):
    return max(Path(directory).glob(f"{kind}-*"))


@contextmanager
def cutting_proxy(address, cut, cut_requests=None, silently=False):
    """While `cut` is set, the server's next bytes are dropped, and the connection with them.

    `cut_requests` does the same to the client's. `silently`: the connection stays open, and dead.
    """
    host, port = address.split(":")

    def pump(source, sink, event):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                if event and event.is_set():
                    event.clear()
                    while silently and source.recv(1 << 16):
                        pass
                    break
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
        source.close()

    def accept(listener):
        with suppress(OSError):
            while True:
                near = listener.accept()[0]
                try:
                    far = socket.create_connection((host, int(port)))
                except OSError:
                    near.close()
                    continue
                for ends in ((near, far, cut_requests), (far, near, cut)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=pump, args=ends, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, args=(listener,), daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"
