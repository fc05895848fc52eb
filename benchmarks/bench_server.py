"""Where one server saturates: clients in processes of their own pull and push as fast as they can.

The server's share of time under the GIL is sampled by py-spy, in a second period, if it may attach.
"""

import argparse
import json
import multiprocessing
import os
import socket
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import grpc
import numpy as np
import one_server
import workload as w

import tf_ps
from tf_ps.protos import tf_ps_pb2 as pb

KEYS, SECONDS, SAMPLES_PER_SECOND = 1_000_000, 2, 200
HEADER, PULL, PUSH, ANSWER, STEPS_AHEAD = struct.Struct("<QII"), 1, 2, 3, 8


def batches_of(size, seed):
    random = np.random.default_rng(seed)
    return [w.mix(0, random.choice(KEYS, size, replace=False)) for _ in range(20)]


def client(server, size, seed, requests, stop):
    batches = batches_of(size, seed)
    gradients = np.ones((size, w.DIM + 1), np.float32)
    with tf_ps.connect(server.address, **server.credentials):
        table = tf_ps.Table.attach("load")
        while not stop.is_set():
            keys = batches[requests[seed] // 2 % len(batches)]
            table.lookup(keys, training=True)
            table.push(keys, gradients)
            requests[seed] += 2


def replaying_client(server, size, seed, requests, stop):
    """Sends the same requests from their bytes, several steps ahead, which costs little."""
    with grpc.insecure_channel(server.address) as channel, tf_ps.connect(server.address):
        offer = pb.LineOffer.FromString(channel.unary_unary("/tf_ps.v1.TableService/OpenLine")(b""))
        mine = {"table_id": tf_ps.Table.attach("load")._placed.id, "session": seed + 1}
    ones = {"gradients": np.ones((size, w.DIM + 1), "f4"), "counts": np.ones((size, 2), "f4")}
    rest = {name: values.tobytes() for name, values in ones.items()} | {"learning_rate": 0.05}
    pairs = [
        (
            pb.PullRequest(keys=keys.tobytes(), training=True, **mine).SerializeToString(),
            pb.PushRequest(keys=keys.tobytes(), **mine, **rest).SerializeToString(),
        )
        for keys in batches_of(size, seed)
    ]
    with socket.create_connection(("127.0.0.1", offer.port)) as connection:
        answers, done = connection.makefile("rb", 1 << 18), 0
        answers.read(len(offer.greeting))
        connection.sendall(offer.key)
        while not stop.is_set():
            frames = []
            for step in range(done, done + STEPS_AHEAD):
                pull, push = pairs[step % len(pairs)]
                number = pb.PushRequest(sequence=step + 1, settled=done).SerializeToString()
                frames += [HEADER.pack(2 * step, PULL, len(pull)), pull]
                frames += [HEADER.pack(2 * step + 1, PUSH, len(push) + len(number)), push, number]
            connection.sendall(b"".join(frames))
            for _ in range(2 * STEPS_AHEAD):
                _, kind, length = HEADER.unpack(answers.read(HEADER.size))
                assert kind == ANSWER
                answers.read(length)
            done += STEPS_AHEAD
            requests[seed] = 2 * done


def share_under_gil(pid):
    with tempfile.NamedTemporaryFile("r") as out:
        spy = [Path(sys.executable).with_name("py-spy"), "record", "--gil", "--nonblocking"]
        options = ["-f", "raw", "-o", out.name, "-p", pid, "-d", SECONDS, "-r", SAMPLES_PER_SECOND]
        if (
            not spy[0].exists()
            or subprocess.run(map(str, spy + options), capture_output=True).returncode
        ):
            return None
        samples = sum(int(line.split()[-1]) for line in out)
    return round(samples / (SECONDS * SAMPLES_PER_SECOND), 2)


def server_cpu(pid):
    return w.clock(pid)[1] - w.clock()[1]


def measure(server, client, clients, size):
    pid = server.pid
    spawn = multiprocessing.get_context("spawn")
    requests, stop = spawn.RawArray("q", clients), spawn.Event()
    processes = [
        spawn.Process(target=client, args=(server, size, i, requests, stop), daemon=True)
        for i in range(clients)
    ]
    for process in processes:
        process.start()
    while min(requests) < 10 and all(process.is_alive() for process in processes):
        time.sleep(0.05)
    before = np.array([time.perf_counter(), sum(requests), server_cpu(pid)])
    time.sleep(SECONDS)
    seconds, count, cpu = [time.perf_counter(), sum(requests), server_cpu(pid)] - before
    gil = share_under_gil(pid)
    stop.set()
    for process in processes:
        process.join()
        assert process.exitcode == 0
    bytes_per_request = size * (8 + 68 + 8 + 68 + 8) / 2
    return {
        "peer": "tf_ps_saturation",
        "requests_per_s": round(count / seconds),
        "mb_per_s": round(count * bytes_per_request / seconds / 1e6),
        "server_cores": round(cpu / seconds, 2),
        "server_cpu_us_per_request": round(1e6 * cpu / count),
        "share_under_gil": gil,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=1)
    parser.add_argument("--size", type=int, default=100, help="keys in each request")
    parser.add_argument("--replay", action="store_true", help="clients that cost little")
    one_server.add_options(parser)
    args = parser.parse_args()
    os.environ["TF_PS_THREADS"] = "1"  # no core is spare here
    with one_server.one_server(args) as server:
        table = tf_ps.Table("load", w.DIM, wide=True)
        table.assign(w.mix(0, np.arange(KEYS)), np.zeros((KEYS, w.DIM + 1)))
        print(
            json.dumps(
                measure(
                    server, replaying_client if args.replay else client, args.clients, args.size
                )
            )
        )
