"""Embedding tables with billions of 64-bit keys for Keras models.

Names load on first use, so tables and servers never wait for TensorFlow.
"""

from typing import TYPE_CHECKING

from tf_ps import _keras_names, _lazy, _moved
from tf_ps.errors import ServerUnavailableError, TableError

if TYPE_CHECKING:
    from tf_ps import (
        admission,
        callbacks,
        data,
        distribute,
        layers,
        metrics,
        models,
        online,
        ops,
        optimizers,
    )
    from tf_ps.client.cluster import Cluster, connect, embedded, local_cluster
    from tf_ps.config.retention import Retention, Score
    from tf_ps.config.snapshots import Snapshots
    from tf_ps.config.tiering import Tiering
    from tf_ps.layers.feature import Feature
    from tf_ps.ops.step.step_context import step
    from tf_ps.serving.exporting import export
    from tf_ps.table.dense import DenseTable
    from tf_ps.table.table import Table
    from tf_ps.training.model import Model
    from tf_ps.training.pipeline import Pipeline
    from tf_ps.training.split_model import SplitModel
    from tf_ps.word2vec.word_vectors import WordVectors

__version__ = "0.2.0"
__all__ = [
    "Cluster",
    "DenseTable",
    "Feature",
    "Model",
    "Pipeline",
    "Retention",
    "Score",
    "ServerUnavailableError",
    "Snapshots",
    "SplitModel",
    "Table",
    "TableError",
    "Tiering",
    "WordVectors",
    "admission",
    "callbacks",
    "connect",
    "data",
    "distribute",
    "embedded",
    "export",
    "layers",
    "local_cluster",
    "metrics",
    "models",
    "online",
    "ops",
    "optimizers",
    "step",
]

_HOMES = {
    "Cluster": "tf_ps.client.cluster",
    "DenseTable": "tf_ps.table.dense",
    "Feature": "tf_ps.layers.feature",
    "Model": "tf_ps.training.model",
    "Pipeline": "tf_ps.training.pipeline",
    "Retention": "tf_ps.config.retention",
    "Score": "tf_ps.config.retention",
    "Snapshots": "tf_ps.config.snapshots",
    "SplitModel": "tf_ps.training.split_model",
    "Table": "tf_ps.table.table",
    "Tiering": "tf_ps.config.tiering",
    "WordVectors": "tf_ps.word2vec.word_vectors",
    "connect": "tf_ps.client.cluster",
    "embedded": "tf_ps.client.cluster",
    "export": "tf_ps.serving.exporting",
    "local_cluster": "tf_ps.client.cluster",
    "step": "tf_ps.ops.step.step_context",
}

__getattr__, __dir__ = _lazy.loaders(__name__, __all__, _HOMES)

_keras_names.announce()
_moved.announce()
