"""Runs tf_ps and its peers in turn, several times over, and prints medians and ratios.

A ratio is the median of the rounds' own. Every peer gets tf_ps's allocator setting.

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


# What making a table sets in tf_ps's own process.
ALLOCATOR = {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
    "MALLOC_TOP_PAD_": str(64 << 20),
}
PEERS = ("fbgemm", "paddle", "stock", "tfra")


def w1(tower):
    ours = "--accumulators per_row"  # the default, and what FBGEMM has
    runs = {
        "fbgemm": "fbgemm w1",
        "embedded": f"tf_ps embedded {ours}",
        "layers": f"tf_ps embedded {ours} --layers",
        "best": f"tf_ps embedded {ours} --prefetch 1 --steps-per-execution 10",
        "server": f"tf_ps server {ours}",
        "journal": f"tf_ps server {ours} --journal",
        "secure": f"tf_ps server {ours} --journal --secure",
        "grpc_only": f"tf_ps server {ours} --grpc-only",
        "per_weight": "tf_ps embedded",
        "floor": "stock floor",
        "stock_raw": "stock raw",
        "stock_remote": "stock remote",
        "paddle": "paddle train",
        "tfra": "tfra local",
    }
    pairs = [(label, "fbgemm") for label in runs if label != "fbgemm"]
    pairs += [(label, "server") for label in ("journal", "secure", "grpc_only")]
    pairs += [("per_weight", "stock_raw"), ("per_weight", "tfra")]
    pairs += [("server", "stock_remote"), ("server", "paddle")]
    return {name: f"{run} --tower {tower}" for name, run in runs.items()}, pairs


# For each suite: its runs, as "script arguments", and the pairs whose speeds it compares.
SUITES = {
    "thin": w1("thin"),
    "full": w1("full"),
    "w2": (
        {
            "fbgemm": "fbgemm w2",
            "embedded": "w2 embedded",
            "layers": "w2 embedded --layers",
            "server": "w2 server",
        },
        [(label, "fbgemm") for label in ("embedded", "layers", "server")],
    ),
    "journal": (
        {
            "server": "tf_ps server --accumulators per_row --tower thin --steps 1000",
            "journal": "tf_ps server --accumulators per_row --tower thin --steps 1000 --journal",
        },
        [("journal", "server")],
    ),
    "stalls": ({"20M": "stalls"}, []),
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
            "int8": "tf_ps table --accumulators per_row --precision int8",
            "no_counts": "tf_ps table --accumulators per_row --no-counts",
            "smallest": "tf_ps table --accumulators per_row --precision int8 --no-counts",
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
        }
        | {"8x100_replayed": "server --clients 8 --replay"},
        [],
    ),
}


def interpreter(script, venvs):
    """Stock TensorFlow runs in tf_ps's own environment, so that both have the same version."""
    if script not in PEERS or script == "stock":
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
    environment = {
        **os.environ,
        "TF_CPP_MIN_LOG_LEVEL": "2",
        **(ALLOCATOR if script in PEERS else {}),
    }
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
        for key in figures.get(a, ()):
            if key.endswith("_per_s") and key in figures.get(b, ()):
                ratios = [x / y for x, y in zip(figures[a][key], figures[b][key], strict=True)]
                spread = f"({min(ratios):.2f} to {max(ratios):.2f})"
                print(f"  {a} / {b}: {key}={statistics.median(ratios):.2f}", spread)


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
