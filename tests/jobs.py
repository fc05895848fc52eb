"""Runs scripts as the processes of real jobs."""

import functools
import os
import socket
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager
from pathlib import Path

import tf_ps
from tf_ps.rpc.listening import reserve_port

ROOT = Path(__file__).parents[1]
TF_PS = [sys.executable, "-m", "tf_ps"]
_reserved = []


@functools.cache
def own_network():
    """TensorFlow, Ray and MPI listen on every interface, so they get a network with loopback only.

    Where the system grants no namespace, they still talk over loopback.
    """
    prefix = [
        "unshare",
        "--map-root-user",
        "--net",
        "sh",
        "-c",
        'ip link set lo up && exec "$@"',
        "-",
    ]
    try:
        works = subprocess.run([*prefix, "true"], capture_output=True).returncode == 0
    except FileNotFoundError:
        works = False
    return prefix if works else []


def rig_next_port():
    """Returns the one that Linux will pick for the next socket. Call it only in `own_network`."""
    Path("/proc/sys/net/ipv4/ip_local_port_range").write_text("40000 40001")
    with socket.create_server(("127.0.0.1", 0)) as picked:
        return picked.getsockname()[1]


def script(folder, code, name="job.py"):
    path = Path(folder, name)
    path.write_text(textwrap.dedent(code))
    return [sys.executable, str(path)]


def command_for(function):
    """Calls a test module's function in a fresh process."""
    path = Path(function.__code__.co_filename)
    module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
    code = (
        f"import sys; sys.path.append({str(ROOT)!r}); import {module} as m; m.{function.__name__}()"
    )
    return [sys.executable, "-c", code]


def run(command, check=True, env=None, timeout=500, **options):
    done = subprocess.run(
        [*own_network(), *map(str, command)],
        capture_output=True,
        text=True,
        timeout=timeout,
        env={**os.environ, **(env or {})},
        **options,
    )
    assert not check or done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done


def launch(folder, code, *flags, **options):
    """`code` is a script's text, or a test module's function."""
    command = command_for(code) if callable(code) else script(folder, code)
    return run([*TF_PS, "launch", *flags, "--", *command], cwd=folder, **options)


@contextmanager
def two_workers(function, servers):
    """Without a launcher, which would stop the survivor before it could say anything."""
    with tf_ps.local_cluster(servers) as cluster:
        place = {"TF_PS_ROLE": "worker", "TF_PS_WORKERS": "2"}
        given = os.environ | place | {"TF_PS_SERVERS": ",".join(cluster.addresses)}
        command = command_for(function)
        workers = [subprocess.Popen(command, env=given | {"TF_PS_INDEX": i}) for i in "01"]
        try:
            yield workers
        finally:
            for worker in workers:
                worker.kill()


def free_addresses(count):
    """They stay reserved until this process ends."""
    _reserved.extend(reserve_port("127.0.0.1") for _ in range(count))
    return [f"127.0.0.1:{each.getsockname()[1]}" for each in _reserved[-count:]]


def wait_until(condition, seconds=120, pause=0.02):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)
    return result


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False
