"""Keeps glibc from handing every large buffer back to the system."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# Where glibc's own adaptive thresholds end up in a process that frees large blocks.
_LARGEST_REUSED = 32 << 20


def reuse_freed_buffers() -> None:
    """Undoes what TensorFlow 2.22 does to the process when it makes a generator dataset.

    It has every block above 128 KiB mapped afresh. The page faults cut reading to a third of its
    speed, and they hit the model's tensors too.
    """
    tuned_by_user = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(
        name in os.environ for name in ("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_")
    )
    if platform.libc_ver()[0] == "glibc" and not tuned_by_user:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_REUSED)
        mallopt(_M_TRIM_THRESHOLD, 2 * _LARGEST_REUSED)
