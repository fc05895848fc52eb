"""`tf-ps serve`: its speed beside a plain server, its releases under load, and its int8 rows.

`speed` and `releases` generate a log of Criteo's shape. `int8` takes real ones, and needs what
bench_quality.py needs.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import workload as w
import yaml
from compare import ALLOCATOR
from pyarrow import csv

TF_PS = [sys.executable, "-m", "tf_ps"]
PATH = "/v1/models/model:predict"
COUNTS = [f"I{i}" for i in range(1, w.DENSE + 1)]
CATEGORIES = [f"C{i}" for i in range(1, w.SLOTS + 1)]
OF_THE_USER = {*COUNTS[::2], *CATEGORIES[::2]}


class Reply(NamedTuple):
    sent: float
    seconds: float
    request: int
    status: int
    body: bytes


def generated(examples, seed):
    random, columns, logit = np.random.default_rng(seed), {}, -1.0
    for name in COUNTS:
        columns[name] = random.geometric(0.05, examples)
    for slot, (name, count) in enumerate(zip(CATEGORIES, w.CARDINALITIES, strict=True)):
        keys = w.mix(slot, random.zipf(w.ZIPF, examples) % count)
        columns[name], logit = [f"{key:08x}" for key in (keys >> 31).tolist()], logit + keys / 2**63
    clicks = random.random(examples) < 1 / (1 + np.exp(w.SLOTS / 2 - logit))
    return pa.table({"click": clicks.astype(np.int8), **columns})


def single_rows(count):
    rows = generated(count, seed=99).drop_columns("click").to_pylist()
    return [{"instances": [row]} for row in rows]


def rankings(count, candidates=200):
    rows = generated(count * candidates, seed=98).drop_columns("click").to_pylist()
    items = [{k: v for k, v in row.items() if k not in OF_THE_USER} for row in rows]
    return [
        {"context": {k: rows[i][k] for k in OF_THE_USER}, "instances": items[i : i + candidates]}
        for i in range(0, len(rows), candidates)
    ]


def command(*arguments):
    subprocess.run([*TF_PS, *map(str, arguments)], check=True, capture_output=True)


@contextlib.contextmanager
def running(*arguments):
    environment = {**os.environ, **ALLOCATOR, "TF_CPP_MIN_LOG_LEVEL": "3"}
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True, env=environment) as server:
        try:
            yield server.stdout.readline().split()[-1], server.pid
        finally:
            server.terminate()


def serving(folder, *flags):
    return running(*TF_PS, "serve", folder, "--listen=127.0.0.1:0", *flags)


def post(address, request):
    with urllib.request.urlopen(f"http://{address}{PATH}", json.dumps(request).encode()) as reply:
        return json.load(reply)


async def under_load(address, requests, clients, until):
    """Each client sends its next request once it has an answer, until `until` has ended."""
    bodies = [json.dumps(request).encode() for request in requests]
    head = f"POST {PATH} HTTP/1.1\r\nHost: {address}\r\nContent-Length: %d\r\n\r\n".encode()
    messages = itertools.cycle(enumerate(head % len(body) + body for body in bodies))
    replies, ending = [], asyncio.ensure_future(until)

    async def client():
        reader, writer = await asyncio.open_connection(*address.split(":"))
        while not ending.done():
            (number, message), sent = next(messages), time.time()
            writer.write(message)
            headers = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(re.search(rb"Content-Length: (\d+)", headers)[1]))
            replies.append(Reply(sent, time.time() - sent, number, int(headers[9:12]), body))
        writer.close()

    await asyncio.gather(ending, *(client() for _ in range(clients)))
    return replies


def figures(replies):
    seconds = replies[-1].sent + replies[-1].seconds - replies[0].sent
    p50, p99 = np.percentile([1e3 * reply.seconds for reply in replies], [50, 99])
    return {"requests_per_s": len(replies) / seconds, "p50_ms": p50, "p99_ms": p99}


def show(**fields):
    rounded = {k: round(v, 2) if isinstance(v, float) else v for k, v in fields.items()}
    print(json.dumps(rounded), flush=True)


def speed(args, folder):
    csv.write_csv(generated(100_000, seed=0), folder / "log.csv")
    flags = "--epochs=1", f"--numeric={','.join(COUNTS)}"
    command("train", folder / "log.csv", *flags, "--out", folder / "model")
    command("export", folder / "model", folder / "export")
    plain = sys.executable, Path(__file__).with_name("plain_http_server.py"), folder / "export"
    with serving(folder / "model") as (ours, _), running(*plain) as (theirs, _):
        cases = {"single rows": single_rows(2000), "200 candidates": rankings(50)}
        for (case, requests), clients in itertools.product(cases.items(), args.clients):
            both = [post(address, requests[0])["predictions"] for address in (ours, theirs)]
            np.testing.assert_allclose(*both, atol=1e-5)
            rounds = {"tf-ps serve": [], "plain": []}
            for _ in range(args.rounds):
                for found, address in zip(rounds.values(), (ours, theirs), strict=True):
                    load = under_load(address, requests, clients, asyncio.sleep(args.seconds))
                    replies = asyncio.run(load)
                    assert {reply.status for reply in replies} == {200}
                    found.append(figures(replies))
            for server, found in rounds.items():
                medians = {key: np.median([each[key] for each in found]) for key in found[0]}
                show(case=case, clients=clients, server=server, **medians)


def finished_job(folder, examples):
    """Two days of 30 passes, with a release after each. Its donefiles are then emptied."""
    for number in range(60):
        day, minute = divmod(number * 48, 24 * 60)
        part = folder / f"logs/2024050{day + 1}/{minute // 60:02d}{minute % 60:02d}/part.csv"
        part.parent.mkdir(parents=True)
        csv.write_csv(generated(examples, seed=number), part)
        part.with_name("_SUCCESS").touch()
    job = {
        "output": "output",
        "schedule": {"start": "2024-05-01", "end": "2024-05-02", "split_minutes": 48},
        "data": {"root": "logs", "numeric": COUNTS},
        "tables": {"features": {"dim": w.DIM}},
        "phases": [{"name": "ranker", "network": {"tower": [256, 128, 64]}, "batch_size": 1024}],
        "publish": {"every": 1, "save_first_base": True},
        "checkpoint": {"every": 1000},
    }
    (folder / "job.yaml").write_text(yaml.safe_dump(job))
    command("online", folder / "job.yaml")
    lines = []
    for kind in ("base", "patch"):
        donefile = folder / f"output/xbox_{kind}_done.txt"
        lines += [(donefile, line) for line in donefile.read_text().splitlines()]
        donefile.write_text("")
    return sorted(lines, key=lambda each: [int(json.loads(each[1])[k]) for k in ("day", "pass")])


def releases(args, folder):
    lines, written, memory = finished_job(folder, args.examples), {}, []

    def publish(donefile, line):
        draft = donefile.with_suffix(".draft")
        draft.write_text(f"{donefile.read_text()}{line}\n")
        draft.replace(donefile)
        written["/".join(Path(json.loads(line)["input"]).parts[-3:-1])] = time.time()

    def row_mib():
        with urllib.request.urlopen(f"http://{address}/metrics") as page:
            return int(float(re.search(rb"\ntf_ps_serve_row_bytes\S+ (\S+)", page.read())[1])) >> 20

    async def publish_the_rest(pid):
        for each in lines[1:]:
            publish(*each)
            await asyncio.sleep(args.every * (5 if "base" in each[0].name else 1))
            pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
            rows = await asyncio.to_thread(row_mib)
            memory.append((rows, (pages * os.sysconf("SC_PAGE_SIZE") >> 20) - rows))

    publish(*lines[0])
    requests = single_rows(200)
    with serving(folder / "output", *args.flags) as (address, pid):
        load = address, requests, args.clients[-1]
        quiet = asyncio.run(under_load(*load, asyncio.sleep(5)))
        busy = asyncio.run(under_load(*load, publish_the_rest(pid)))
        quiet_after = asyncio.run(under_load(*load, asyncio.sleep(5)))
    for name, replies in {"before": quiet, "through releases": busy, "after": quiet_after}.items():
        show(when=name, failed=sum(reply.status != 200 for reply in replies), **figures(replies))

    first, answers = {}, {}
    for reply in busy:
        body = json.loads(reply.body)
        first.setdefault(body["release"], reply.sent + reply.seconds)
        answers.setdefault(body["release"], []).append((reply.request, body["predictions"][0][0]))
    for kind in ("base", "delta"):
        lags = [first[name] - written[name] for name in [*first][1:] if kind in name]
        show(kind=kind, served=len(lags), median_lag_s=np.median(lags), longest_lag_s=max(lags))
    show(mib_of_rows_and_of_the_rest=memory[::6] + memory[-1:])
    show(answers=len(busy), mixed=count_mixed(folder / "output", lines, requests, answers, publish))


def count_mixed(output, lines, requests, answers, publish):
    """Against tf_ps.online.ServingModel, which shares no table code with the server."""
    import tensorflow as tf

    import tf_ps

    for donefile, _ in lines:
        donefile.write_text("")
    follower, model, mixed = tf_ps.online.Follower(output), None, 0
    rows = pa.Table.from_pylist([request["instances"][0] for request in requests])
    for each in lines:
        publish(*each)
        follower.step()
        model = model or tf_ps.online.ServingModel(follower, refresh_seconds=0)
        (batch,) = tf_ps.data.read(rows, model.layout, batch_size=len(rows), labels=False)
        right = tf.reshape(model.predict(batch), [-1]).numpy()
        mixed += sum(abs(given - right[i]) > 1e-5 for i, given in answers.get(model.release, ()))
    return int(mixed)


def int8(args, folder):
    import bench_quality
    from sklearn.metrics import roc_auc_score

    for name, seed in itertools.product(("criteo", "frappe"), range(args.seeds)):
        if not (path := getattr(args, name)):
            continue
        log, model = getattr(bench_quality, name)(path), folder / f"{name}-{seed}"
        log.training.to_csv(folder / "log.csv", index=False)
        flags = [f"--numeric={column}" for column in log.numeric]
        command("train", folder / "log.csv", *flags, "--dim=16", f"--seed={seed}", "--out", model)
        rows, aucs = log.test.drop(columns="label").to_dict("records"), {}
        for precision in ("float32", "int8"):
            with serving(model, f"--precision={precision}") as (address, _):
                parts = (rows[i : i + 2000] for i in range(0, len(rows), 2000))
                found = [post(address, {"instances": part})["predictions"] for part in parts]
            aucs[precision] = roc_auc_score(log.test.label == "1", np.concatenate(found)[:, 0])
        print(json.dumps({"log": name, "seed": seed, **{k: round(v, 6) for k, v in aucs.items()}}))


def memory(args, folder):
    """The server's resident memory for a table of many keys, less that for one of a single key."""
    import keras

    import tf_ps

    found = {}
    for keys in (1, args.keys):
        table = tf_ps.Table("t", w.DIM, wide=True)
        table.snapshots = tf_ps.Snapshots(directory=str(folder))
        for part in np.array_split(np.arange(keys), keys // w.TABLE_CHUNK or 1):
            table.assign(w.mix(0, part), np.ones((len(part), w.DIM + 1), np.float32))
        ids = keras.Input((1,), dtype="int64")
        keras.Model(ids, tf_ps.layers.SparseEmbedding(table)(ids)).save(folder / "model.keras")
        for precision in ("float32", "int8"):
            with serving(folder / "model.keras", f"--precision={precision}") as (_, pid):
                status = Path(f"/proc/{pid}/status").read_text()
            sizes = [int(re.search(rf"{n}:\s+(\d+)", status)[1]) << 10 for n in ("VmRSS", "VmHWM")]
            if keys > 1:
                now, peak = ((size - found[precision]) / keys for size in sizes)
                show(precision=precision, bytes_per_key=now, at_the_peak_of_loading=peak)
            found[precision] = sizes[0]


if __name__ == "__main__":
    measurements = {each.__name__: each for each in (speed, releases, int8, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurement", choices=measurements)
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2, help="of each round")
    parser.add_argument("--examples", type=int, default=10_000, help="of each pass")
    parser.add_argument("--every", type=float, default=1, help="seconds between two releases")
    parser.add_argument("--keys", type=int, default=10_000_000)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--criteo", type=Path)
    parser.add_argument("--frappe", type=Path)
    args, flags = parser.parse_known_args()
    args.flags = flags  # for `tf-ps serve`
    with tempfile.TemporaryDirectory() as scratch:
        measurements[args.measurement](args, Path(scratch))
