"""Click logs as `tf.data` datasets of packed tensors."""

from typing import TYPE_CHECKING

from tf_ps import _lazy
from tf_ps.data.batches import error_message
from tf_ps.data.detection.detect import detect
from tf_ps.data.in_memory import InMemoryDataset
from tf_ps.data.io.time_splits import time_folders, wait_for_marker
from tf_ps.data.layout import Column, Layout
from tf_ps.data.numeric_features import NumericFeatures
from tf_ps.data.prefetch import prefetch_rows
from tf_ps.data.progress import Progress
from tf_ps.data.reader import read
from tf_ps.data.value_keys import keys_of

if TYPE_CHECKING:
    from tf_ps.word2vec.skip_grams import SkipGrams
    from tf_ps.word2vec.vocabulary import Vocabulary

__all__ = [
    "Column",
    "InMemoryDataset",
    "Layout",
    "NumericFeatures",
    "Progress",
    "SkipGrams",
    "Vocabulary",
    "detect",
    "error_message",
    "keys_of",
    "prefetch_rows",
    "read",
    "time_folders",
    "wait_for_marker",
]

# word2vec builds on this package.
_HOMES = {
    "SkipGrams": "tf_ps.word2vec.skip_grams",
    "Vocabulary": "tf_ps.word2vec.vocabulary",
}

__getattr__, __dir__ = _lazy.loaders(__name__, __all__, _HOMES)
