"""Training with many workers. Only the strategy and the optimiser load TensorFlow."""

from typing import TYPE_CHECKING

from tf_ps import _lazy
from tf_ps.distribute.joining import join
from tf_ps.distribute.launcher.launching import launch
from tf_ps.jobs.job import Job

if TYPE_CHECKING:
    from tf_ps.distribute.asynchronous.shared_optimizer import SharedOptimizer
    from tf_ps.distribute.sync.strategies import synchronous_strategy

__all__ = ["Job", "SharedOptimizer", "join", "launch", "synchronous_strategy"]

_HOMES = {
    "SharedOptimizer": "tf_ps.distribute.asynchronous.shared_optimizer",
    "synchronous_strategy": "tf_ps.distribute.sync.strategies",
}

__getattr__, __dir__ = _lazy.loaders(__name__, __all__, _HOMES)
