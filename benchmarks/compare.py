"""Runs tf_ps and its peers in turn, several times over, and prints the medians and their ratios.

Peers get environments of their own under --venvs, made with Python 3.11. Those with servers need
`unshare` and `ip`: they listen on every interface, so they run in a private network namespace.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

HERE = Path(__file__).resolve().parent


def w1(tower):
    runs = {
        "floor": "stock floor",
        "floor_same_malloc": "stock floor --keep-freed-memory",
        "embedded": "tf_ps embedded",
        "stock_raw": "stock raw",
        "server": "tf_ps server",
        "stock_remote": "stock remote",
        "grpc_only": "tf_ps server --grpc-only",
        "layers": "tf_ps embedded --layers",
        "best": "tf_ps embedded --accumulators per_row --prefetch 1 --steps-per-execution 10",
        "paddle": "paddle train",
        "tfra": "tfra local",
    }
    pairs = [
        (ours, peer) for ours in ("embedded", "layers", "best") for peer in ("floor", "stock_raw")
    ]
    pairs += [("embedded", "tfra")]
    pairs += [
        (ours, peer)
        for ours in ("server", "grpc_only")
        for peer in ("floor", "stock_remote", "paddle")
    ]
    pairs += [(ours, "floor_same_malloc") for ours in ("embedded", "server")]
    return {name: f"{run} --tower {tower}" for name, run in runs.items()}, pairs


# For each suite: its runs, as "script arguments", and the pairs whose speeds it compares.
SUITES = {
    "thin": w1("thin"),
    "full": w1("full"),
    "delay": (
        {
            "undelayed": "tf_ps server",
            "delayed": "tf_ps server --delay-ms 20",
            "prefetched": "tf_ps server --delay-ms 20 --prefetch 1",
        },
        [("delayed", "undelayed"), ("prefetched", "undelayed")],
    ),
    "table": (
        {
            "embedded": "tf_ps table",
            "tfra": "tfra table",
            "server": "tf_ps table --server",
            "paddle": "paddle table",
        },
        [("embedded", "tfra"), ("server", "paddle")],
    ),
    "size": (
        {
            "per_row": "tf_ps table --accumulators per_row",
            "50M": "tf_ps table --accumulators per_row --keys 50000000",
            "bfloat16": "tf_ps table --accumulators per_row --precision bfloat16",
            "no_vector": "tf_ps table --short-rows",
        },
        [("per_row", "50M")],
    ),
    "ragged": (
        {
            "tf_ps": "ragged tf_ps",
            "stock": "ragged stock",
            "30_slots_same_ids": "ragged tf_ps --slots 30 --ids-per-slot 100",
            "a_tenth_of_the_ids": "ragged tf_ps --ids-per-slot 1",
        },
        [("tf_ps", "stock"), ("30_slots_same_ids", "tf_ps"), ("a_tenth_of_the_ids", "tf_ps")],
    ),
    "checkpoint": (
        {
            "5M": "checkpoint",
            "5M_server": "checkpoint --server",
            "50M": "checkpoint --keys 50000000",
        },
        [],
    ),
    "server": (
        {
            f"{n}x{size}": f"server --clients {n} --size {size}"
            for size in (100, 26000)
            for n in (1, 2, 4, 8)
        }
        | {
            f"4x{size}_grpc_only": f"server --clients 4 --size {size} --grpc-only"
            for size in (100, 26000)
        },
        [],
    ),
}


def interpreter(script, venvs):
    """Stock TensorFlow runs in tf_ps's own environment, so that both have the same version."""
    if script not in ("paddle", "tfra"):
        return sys.executable
    venv = venvs / script
    if not (venv / "bin/python").exists():
        try:
            subprocess.run(["python3.11", "-m", "venv", venv], check=True)
            requirements = HERE / "peers" / f"requirements-{script}.txt"
            subprocess.run([venv / "bin/pip", "install", "-q", "-r", requirements], check=True)
        except BaseException:
            shutil.rmtree(venv, ignore_errors=True)
            raise
    return venv / "bin/python"


def run(line, venvs):
    script, *arguments = line.split()
    command = [interpreter(script, venvs), HERE / f"bench_{script}.py", *arguments]
    environment = {**os.environ, "TF_CPP_MIN_LOG_LEVEL": "2"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    results = [line for line in done.stdout.splitlines() if line.startswith("{")]
    if not results:
        sys.exit(f"`{line}` failed:\n{done.stderr[-3000:]}")
    print(results[-1], file=sys.stderr, flush=True)
    return json.loads(results[-1])


def compare(name, rounds, venvs, without):
    runs, pairs = SUITES[name]
    figures = {label: defaultdict(list) for label in runs if label not in without}
    for _ in range(rounds):
        for label, values in figures.items():
            for key, value in run(runs[label], venvs).items():
                if isinstance(value, int | float):
                    values[key].append(value)
    medians = {
        label: {key: statistics.median(each) for key, each in values.items()}
        for label, values in figures.items()
    }
    print(f"\n{name}: medians of {rounds}")
    for label, values in medians.items():
        print(f"  {label:20}", *(f"{key}={value:g}" for key, value in values.items()))
    for a, b in pairs:
        speeds = [
            key
            for key in medians.get(a, ())
            if key.endswith("_per_s") and key in medians.get(b, ())
        ]
        if speeds:
            print(
                f"  {a} / {b}:",
                *(f"{key}={medians[a][key] / medians[b][key]:.2f}" for key in speeds),
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"of {', '.join(SUITES)}; by default all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--venvs", type=Path, default=HERE.parent / ".venvs")
    parser.add_argument(
        "--without", nargs="*", default=(), help="runs to skip, such as paddle tfra"
    )
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"there is no suite {', '.join(unknown)}")
    for suite in args.suites or SUITES:
        compare(suite, args.rounds, args.venvs.resolve(), args.without)
