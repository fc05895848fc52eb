"""Keras variables as the local copy of a dense table."""

from collections.abc import Sequence

import keras
import tensorflow as tf

from tf_ps.client.cluster import Cluster
from tf_ps.config.optimizers import Optimizer
from tf_ps.graph.placement import on_cpu
from tf_ps.ops.dense import pull_dense, push_dense
from tf_ps.table.dense import DenseTable, blocks_of, require_values
from tf_ps.table.table import placed_of


class SharedVariables:
    def __init__(
        self,
        name: str,
        variables: Sequence[keras.Variable],
        optimizer: Optimizer,
        cluster: Cluster | None,
    ) -> None:
        self._variables = list(variables)
        self._places = {id(variable): place for place, variable in enumerate(variables)}
        shapes = [variable.shape for variable in variables]
        self.table = DenseTable(name, shapes, optimizer=optimizer, cluster=cluster)
        with on_cpu():
            self._generation = tf.Variable(0, dtype=tf.int64, trainable=False)

    def note_generation(self) -> None:
        self._generation.assign(placed_of(blocks_of(self.table)).transport.generation)

    def overwrite(self) -> None:
        values = [variable.numpy() for variable in self._variables]
        self.table.assign(values, keep_state=True)

    def pull(self) -> None:
        if tf.executing_eagerly():
            require_values(self.table)
        arrays, generation = pull_dense(self.table)
        self._generation.assign(generation)
        for variable, array in zip(self._variables, arrays, strict=True):
            variable.assign(tf.cast(array, variable.dtype))

    def push(self, variables: Sequence[keras.Variable], gradients: Sequence[tf.Tensor]) -> None:
        places = [self._places[id(variable)] for variable in variables]
        push_dense(
            self.table, dict(zip(places, gradients, strict=True)), self._generation.read_value()
        )
