"""From the sums of the meters and of a pipeline's clock to the time of each stage."""

import functools
import time
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from tf_ps.graph.placement import on_cpu, short_name

MEASURED, DERIVED = "measured", "derived"
_OTHER = "other CPU ops"
_NANOSECONDS = 1e9
# tf.data reads ahead, so steps in one graph wait for it only when it cannot keep up with them.
_SHARE_OF_A_SLOW_READER = 0.2
_WELL_OVERLAPPED = 1.5

_ADVICE = {
    "read": "Read and parse in more threads or more workers, or keep the data in memory.",
    "dedup": "Use fewer ids for each example, or more workers.",
    "pull": "Add servers, or bring them closer.",
    "fill": "Use fewer ids or narrower rows, or more workers.",
    "copy to device": "Send less: narrower activations, or mixed precision.",
    "tower": "Try a faster device, XLA or mixed precision.",
    "copy back": "Send less: narrower activations, or mixed precision.",
    "push": "Add servers, or raise the batch size.",
    _OTHER: "Move the preparation of features into the dataset.",
    "after": "Use fewer metrics, or a quicker `after_step`.",
    "Keras' loop": "Raise `steps_per_execution` or the batch size, or use fewer callbacks.",
}

_HAVE_A_THREAD = {
    "graph": (),
    "staged": ("read", "after"),
    "remote": ("read", "after", "copy to device", "tower", "copy back"),
}

Stages = dict[str, tuple[float, str]]
Times = dict[str, float]  # by stage
Threads = dict[str, Times]


def summarise(sums: Mapping[str, float], mode: str, device: str) -> dict[str, Any]:
    """`mode` is "graph", "staged" or "remote".

    The clock's sums have "stage." before their names, and each has its number of "calls".
    """
    batches = sums["batches"]
    steps = batches if mode == "graph" else sums["stage.steps"]
    step = sums["seconds"] / steps

    # Lookups run ahead of the tower, so each side is divided by its own count.
    def front(meter: str) -> float:
        return sums[meter] / batches / _NANOSECONDS

    def back(meter: str) -> float:
        return sums[meter] / steps / _NANOSECONDS

    def stage(name: str) -> float:
        return sums.get(f"stage.{name}", 0) / max(sums.get(f"stage.{name}.calls", 0), 1)

    before = {name: front(name) for name in ("dedup", "pull", "fill")}
    before["push"] = front("wait_for_push")
    behind = {"fill": back("fill_gradient"), "push": back("push")}
    of_tables = {name: seconds + behind.get(name, 0) for name, seconds in before.items()}
    activations = sums["activation_bytes"] / batches
    there, here = (activations * each for each in _seconds_for_a_byte(short_name(device)))
    copies: Stages = {"copy to device": (there, DERIVED), "copy back": (here, DERIVED)}
    more: Stages = {}
    threads: Threads = {}
    if mode == "graph":
        read, tower = (
            front("read"),
            (front("step") - sum(of_tables.values()) - there - here, DERIVED),
        )
        loop = step - front("step") - read
    else:
        read = stage("read")
        loop = step - sums.get("stage.waiting", 0) / steps
        tower = stage("tower") - there - here, DERIVED if there else MEASURED
        # Without that stage, the tower's function also runs the sparse part's backward pass.
        if not stage("update"):
            tower = tower[0] - sum(behind.values()), DERIVED
        threads = _cpu_threads(stage, before, behind)
        more[_OTHER] = sum(parts[_OTHER] for parts in threads.values()), DERIVED
        # Pushes go on beside the steps, so what they hold up is only a part of their time.
        of_tables["push"] = back("pushes_in_flight")
        threads["pushes"] = {"push": of_tables["push"]}
        loop -= stage("tower") * (mode == "staged")
        if mode == "remote":
            copies = {
                "copy to device": (stage("send"), MEASURED),
                "copy back": (stage("copy_back"), DERIVED),
            }
        if stage("after"):
            more["after"] = stage("after"), MEASURED
    stages: Stages = {
        "read": (read, MEASURED),
        **{name: (of_tables[name], MEASURED) for name in ("dedup", "pull", "fill")},
        "copy to device": copies["copy to device"],
        "tower": tower,
        "copy back": copies["copy back"],
        "push": (of_tables["push"], MEASURED),
        **more,
        "Keras' loop": (loop, DERIVED),
        "waiting": (step - max(tower[0], 0), DERIVED),
    }
    times = {name: max(seconds, 0) for name, (seconds, _) in stages.items()}
    rest = {name: seconds for name, seconds in times.items() if name != "waiting"}
    if threads:
        rest = {name: rest[name] for name in rest if name not in (*of_tables, _OTHER)}
        rest |= {} if "update" in threads else behind
    apart = [name for name in _HAVE_A_THREAD[mode] if name in rest]
    threads |= {name: {name: rest.pop(name)} for name in apart} | {"caller": rest}
    return {
        "steps": int(steps),
        "step_ms": 1000 * step,
        "examples_per_s": sums["examples"] / batches / step,
        "keys_per_step": sums["keys"] / batches,
        "pulled_bytes_per_step": sums["pulled_bytes"] / batches,
        "pushed_bytes_per_step": sums["pushed_bytes"] / steps,
        "activation_bytes_per_step": activations,
        "stages": {
            name: {"ms": 1000 * times[name], "share": times[name] / step, "source": source}
            for name, (_, source) in stages.items()
        },
        "threads_ms": {name: 1000 * sum(parts.values()) for name, parts in threads.items()},
        **_verdict(threads, times, step, mode),
    }


def _verdict(threads: Threads, times: Times, step: float, mode: str) -> dict[str, str]:
    """Stages that share a thread add up, so it is the longest stage of the busiest thread."""
    busiest = max(threads.values(), key=lambda stages: sum(stages.values()))
    slowest = max(busiest, key=busiest.__getitem__)
    if mode == "graph" and times["read"] > _SHARE_OF_A_SLOW_READER * step:
        slowest = "read"
    advice = _ADVICE[slowest]
    if mode == "graph" and slowest in ("pull", "push"):
        advice += " A tf_ps.Pipeline would hide it behind the tower."
    elif mode != "graph" and step > _WELL_OVERLAPPED * sum(busiest.values()):
        advice += " The stages overlap little: they lack cores, or the pipeline lacks depth."
    verdict = f"Bottleneck: {slowest}, {times[slowest] / step:.0%} of a step. {advice}"
    return {"bottleneck": slowest, "verdict": verdict}


def _cpu_threads(stage: Callable[[str], float], before: Times, behind: Times) -> Threads:
    """Shares the time of the lookup and the update out among their ops, and the rest."""
    threads = {}
    for name, ops in (("lookup", before), ("update", behind)):
        if seconds := stage(name):
            scale = min(seconds / (sum(ops.values()) or seconds), 1)  # several ops may overlap
            threads[name] = {op: spent * scale for op, spent in ops.items()}
            threads[name][_OTHER] = max(seconds - sum(threads[name].values()), 0)
    return threads


@functools.cache
def _seconds_for_a_byte(device: str) -> tuple[float, float]:
    """To the device and back. Copies within a graph cannot be timed without holding it up."""
    if device.startswith("/CPU"):
        return 0.0, 0.0
    size, trials = 4 << 20, []
    with on_cpu():
        sample = tf.zeros([size // 4])
    for _ in range(5):
        start = time.perf_counter()
        with tf.device(device):
            copy = tf.identity(sample)
        middle = time.perf_counter()
        copy.numpy()
        trials.append((middle - start, time.perf_counter() - middle))
    there, back = (min(seconds) / size for seconds in zip(*trials, strict=True))
    return there, back
