"""Training with many workers. Only the strategy and the optimiser load TensorFlow."""

import importlib
from typing import TYPE_CHECKING, Any

from tf_ps.cluster.job import Job
from tf_ps.distribute.joining import join
from tf_ps.distribute.launching import launch

if TYPE_CHECKING:
    from tf_ps.distribute.shared_optimizer import SharedOptimizer
    from tf_ps.distribute.strategies import synchronous_strategy

__all__ = ["Job", "SharedOptimizer", "join", "launch", "synchronous_strategy"]

_HOMES = {"SharedOptimizer": "shared_optimizer", "synchronous_strategy": "strategies"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
