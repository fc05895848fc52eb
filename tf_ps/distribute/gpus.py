"""Keeps the processes of a job from each taking all of one GPU."""

import os
import subprocess
from collections.abc import Sequence

GROWTH, VISIBLE = "TF_FORCE_GPU_ALLOW_GROWTH", "CUDA_VISIBLE_DEVICES"


def memory_setting(workers: int, heter_workers: int) -> dict[str, str]:
    """Left alone, TensorFlow reserves a GPU's whole memory. The user's own setting stays."""
    return {GROWTH: os.environ.get(GROWTH, "true")} if workers + heter_workers > 1 else {}


def visible() -> list[str]:
    """This machine's GPUs as CUDA names them. Asking TensorFlow would take seconds."""
    if VISIBLE in os.environ:
        return [name.strip() for name in os.environ[VISIBLE].split(",") if name.strip()]
    try:
        listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    return list(map(str, range(sum(line.startswith(b"GPU ") for line in listed.splitlines()))))


def share(gpus: Sequence[str], index: int, count: int) -> Sequence[str]:
    """Equally many for each of `count` processes, since synchronous workers must be alike."""
    each = max(len(gpus) // count, 1)
    first = index * each % len(gpus)
    return gpus[first : first + each]
