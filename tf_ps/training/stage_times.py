"""From the sums of the meters and of a pipeline's clock to the time of each stage."""

import functools
import time
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tf_ps.ops.placement import on_cpu, short_name

MEASURED, DERIVED = "measured", "derived"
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
    "other CPU ops": "Move the preparation of features into the dataset.",
    "prefetch": "Use fewer ids for each example, or more workers.",
    "after": "Use fewer metrics, or a quicker `after_step`.",
    "Keras' loop": "Raise `steps_per_execution` or the batch size, or use fewer callbacks.",
}

Stages = dict[str, tuple[float, str]]


def summarise(sums: Mapping[str, float], mode: str, device: str) -> dict[str, Any]:
    """`mode` is "graph", "prefetched", "cut" or "remote".

    The clock's sums have "lane." before their names, and each has its number of "calls".
    """
    batches = sums["batches"]
    steps = batches if mode == "graph" else sums["lane.steps"]
    step = sums["seconds"] / steps

    # The front runs ahead of the tower, so each side is divided by its own count.
    def front(meter: str) -> float:
        return sums[meter] / batches / _NANOSECONDS

    def back(meter: str) -> float:
        return sums[meter] / steps / _NANOSECONDS

    def lane(name: str) -> float:
        return sums.get(f"lane.{name}", 0) / max(sums.get(f"lane.{name}.calls", 0), 1)

    dedup, pull = front("dedup"), front("pull")
    fill, push = front("fill") + back("fill_gradient"), front("wait_for_push") + back("push")
    of_tables = dedup + pull + fill + push
    crossing = sums["crossing_bytes"] / batches
    there, here = (crossing * each for each in _seconds_for_a_byte(short_name(device)))
    copies: Stages = {"copy to device": (there, DERIVED), "copy back": (here, DERIVED)}
    more: Stages = {}
    in_front: dict[str, float] = {}
    in_back: dict[str, float] = {}
    if mode == "graph":
        read, tower = front("read"), (front("step") - of_tables - there - here, DERIVED)
        loop = step - front("step") - read
    else:
        read = lane("read")
        loop = step - sums.get("lane.waiting", 0) / steps
        if mode == "prefetched":
            tower = lane("step") - of_tables, DERIVED
            more["prefetch"] = lane("front"), MEASURED
            loop -= lane("step")
        else:
            tower = lane("tower") - there - here, DERIVED if there else MEASURED
            in_front = {"dedup": dedup, "pull": pull, "fill": front("fill")}
            in_front["push"] = front("wait_for_push")
            in_back = {"fill": back("fill_gradient"), "push": back("push")}
            if not lane("back"):  # the tower's function also runs the backward pass of `embed`
                tower, in_back = (tower[0] - sum(in_back.values()), DERIVED), {}
            other = 0.0
            for name, within in (("front", in_front), ("back", in_back)):
                if within:
                    within["other CPU ops"] = max(lane(name) - sum(within.values()), 0)
                    other += within["other CPU ops"]
            more["other CPU ops"] = other, DERIVED
            loop -= lane("tower") * (mode == "cut")
        if mode == "remote":
            copies = {
                "copy to device": (lane("send"), MEASURED),
                "copy back": (lane("copy_back"), DERIVED),
            }
        if lane("after"):
            more["after"] = lane("after"), MEASURED
    stages: Stages = {
        "read": (read, MEASURED),
        "dedup": (dedup, MEASURED),
        "pull": (pull, MEASURED),
        "fill": (fill, MEASURED),
        "copy to device": copies["copy to device"],
        "tower": tower,
        "copy back": copies["copy back"],
        "push": (push, MEASURED),
        **more,
        "Keras' loop": (loop, DERIVED),
        "waiting": (step - max(tower[0], 0), DERIVED),
    }
    times = {name: max(seconds, 0) for name, (seconds, _) in stages.items()}
    threads = _by_thread(times, in_front, in_back, mode)
    return {
        "steps": int(steps),
        "step_ms": 1000 * step,
        "examples_per_s": sums["examples"] / batches / step,
        "keys_per_step": sums["keys"] / batches,
        "pulled_bytes_per_step": sums["pulled_bytes"] / batches,
        "pushed_bytes_per_step": sums["pushed_bytes"] / steps,
        "activation_bytes_per_step": crossing,
        "stages": {
            name: {"ms": 1000 * times[name], "share": times[name] / step, "source": source}
            for name, (_, source) in stages.items()
        },
        "threads_ms": {name: 1000 * sum(parts.values()) for name, parts in threads.items()},
        **_verdict(threads, times, step, mode),
    }


def _verdict(
    threads: Mapping[str, Mapping[str, float]], times: Mapping[str, float], step: float, mode: str
) -> dict[str, str]:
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


def _by_thread(
    times: Mapping[str, float], front: dict[str, float], back: dict[str, float], mode: str
) -> dict[str, dict[str, float]]:
    rest = {name: seconds for name, seconds in times.items() if name != "waiting"}
    if mode == "graph":
        return {"caller": rest}
    apart = ["read", "after", "prefetch"]
    apart += ["copy to device", "tower", "copy back"] * (mode == "remote")
    threads = {name: {name: rest.pop(name)} for name in apart if name in rest}
    for thread, stages in (("front", front), ("back", back)):
        if stages:
            threads[thread] = stages
        for name, seconds in stages.items():
            rest[name] = max(rest[name] - seconds, 0)
    return {**threads, "caller": rest}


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
