"""Embedding tables with billions of 64-bit keys for Keras models.

Names load on first use, so tables and servers never wait for TensorFlow.
"""

from typing import TYPE_CHECKING

from tf_ps import _keras_names, _lazy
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
    from tf_ps.cluster.cluster import Cluster, connect, embedded, local_cluster
    from tf_ps.layers.feature import Feature
    from tf_ps.ops.step_context import step
    from tf_ps.settings.retention import Retention, Score
    from tf_ps.settings.snapshots import Snapshots
    from tf_ps.table.dense import DenseTable
    from tf_ps.table.table import Table
    from tf_ps.training.exporting import export
    from tf_ps.training.model import Model
    from tf_ps.training.pipeline import Pipeline
    from tf_ps.training.split_model import SplitModel
    from tf_ps.vectors.word_vectors import WordVectors

__version__ = "0.1.0"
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
    **dict.fromkeys(("Cluster", "connect", "embedded", "local_cluster"), "cluster.cluster"),
    "DenseTable": "table.dense",
    "Feature": "layers.feature",
    "Model": "training.model",
    "Pipeline": "training.pipeline",
    "Retention": "settings.retention",
    "Score": "settings.retention",
    "Snapshots": "settings.snapshots",
    "SplitModel": "training.split_model",
    "Table": "table.table",
    "WordVectors": "vectors.word_vectors",
    "export": "training.exporting",
    "step": "ops.step_context",
}

__getattr__, __dir__ = _lazy.loaders(__name__, __all__, _HOMES)

_keras_names.announce()
