"""Click logs as `tf.data` datasets of packed tensors."""

from tf_ps.data.batches import error_message
from tf_ps.data.detection import detect
from tf_ps.data.in_memory import InMemoryDataset
from tf_ps.data.layout import Column, Layout
from tf_ps.data.numeric_features import NumericFeatures
from tf_ps.data.prefetch import prefetch_rows
from tf_ps.data.progress import Progress
from tf_ps.data.reader import read
from tf_ps.data.skip_grams import SkipGrams
from tf_ps.data.time_splits import time_folders, wait_for_marker
from tf_ps.data.vocabulary import Vocabulary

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
    "prefetch_rows",
    "read",
    "time_folders",
    "wait_for_marker",
]
