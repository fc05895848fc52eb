"""Ready-made models."""

from typing import TYPE_CHECKING

from tf_ps import _lazy
from tf_ps.models.dcn import DCN
from tf_ps.models.deep_fm import DeepFM
from tf_ps.models.tasks import Task, TaskLoss
from tf_ps.models.wide_deep import WideDeep

if TYPE_CHECKING:
    from tf_ps.word2vec.skip_gram import SkipGram

__all__ = ["DCN", "DeepFM", "SkipGram", "Task", "TaskLoss", "WideDeep"]

# word2vec lies above this package in the order of imports.
_HOMES = {
    "SkipGram": "tf_ps.word2vec.skip_gram",
}

__getattr__, __dir__ = _lazy.loaders(__name__, __all__, _HOMES)
