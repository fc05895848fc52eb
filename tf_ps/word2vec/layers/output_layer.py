"""What the layers whose output weights are a table's rows have in common."""

import math
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_ps.graph.ids import as_ids, without_placeholder_floats
from tf_ps.graph.placement import on_cpu
from tf_ps.layers import table_config
from tf_ps.layers.feature import Shape
from tf_ps.layers.table_layer import SingleTableLayer
from tf_ps.ops.filling import fill_cvm
from tf_ps.ops.stock import frozen
from tf_ps.table.table import Table
from tf_ps.word2vec.layers.logistic_loss import logistic_loss

NO_LABEL = -1


class Decisions(NamedTuple):
    """Yes-or-no questions, each about one row. `splits` says where each input's begin."""

    keys: tf.Tensor
    answers: tf.Tensor
    splits: tf.Tensor


class OutputLayer(SingleTableLayer):
    """The loss of predicting labels from inputs, among too many classes for a softmax."""

    _LOGIT_LIMIT = math.inf

    def __init__(self, table: Table, classes: int, loss_reduction: str, **kwargs: Any) -> None:
        super().__init__(table, False, loss_reduction, **kwargs)
        if table.padding_id is not None and table.padding_id < classes:
            raise ValueError(
                f"Key {table.padding_id} is padding in table '{table.name}', so one of the "
                "classes could never learn. Make the table with padding_id=None."
            )
        self.classes = classes
        self.supports_masking = True

    def compute_output_spec(
        self, inputs: keras.KerasTensor, *_: object, **__: object
    ) -> keras.KerasTensor:
        return keras.KerasTensor(self._checked(inputs).shape[:-1], "float32")

    def compute_output_shape(self, inputs_shape: Shape) -> tuple[int | None, ...]:
        return tuple(inputs_shape[:-1])

    def _checked(self, inputs: tf.Tensor) -> tf.Tensor:
        if len(inputs.shape) < 2 or inputs.shape[-1] != self.table.dim:
            raise ValueError(
                f"The inputs of '{self.name}' must have shape [batch, ..., {self.table.dim}], the "
                f"dim of table '{self.table.name}', but have {tuple(inputs.shape)}."
            )
        return inputs

    def _label_matrix(self, inputs: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        """A line of labels for each input."""
        labels, axes = as_classes(labels), self._checked(inputs).shape.rank - 1
        message = f"`labels` must have the shape of `inputs`, {inputs.shape}, but for the last axis"
        if labels.shape.rank - axes not in (0, 1):
            raise ValueError(f"{message}. They have {labels.shape}.")
        shape = tf.shape(labels)
        check = tf.debugging.assert_equal(shape[:axes], tf.shape(inputs)[:-1], message)
        with tf.control_dependencies([] if check is None else [check]):
            return tf.reshape(labels, [tf.reduce_prod(shape[:axes]), tf.reduce_prod(shape[axes:])])

    def _offsets(self, keys: tf.Tensor) -> tf.Tensor | None:
        """What to add to the logits of these rows in the loss."""
        return None

    def _loss(self, inputs: tf.Tensor, decisions: Decisions, training: bool | None) -> tf.Tensor:
        if frozen.is_frozen(self.table):
            raise ValueError(
                f"The loss of '{self.name}' is for training. Export a model that uses its `scores`."
            )
        keys, answers, splits = decisions
        with on_cpu():
            shape, by_example = tf.shape(inputs), splits
            if inputs.shape.rank > 2:  # shows and clicks belong to examples, not to their steps
                by_example = tf.gather(splits, tf.range(shape[0] + 1) * tf.reduce_prod(shape[1:-1]))
            pulled = self._pull_keys(_ragged(keys, by_example), training)
            losses = logistic_loss(
                tf.reshape(tf.cast(inputs, tf.float32), [-1, self.table.dim]),
                pulled.rows,
                _ragged(pulled.index.values, splits),
                answers,
                self._offsets(pulled.keys),
                self._LOGIT_LIMIT,
            )
            return tf.ensure_shape(tf.reshape(losses, shape[:-1]), inputs.shape[:-1])

    def _candidates(self, inputs: tf.Tensor, classes: tf.Tensor) -> tf.Tensor:
        """`classes` for `scores`, as `[1, n]` or `[batch, n]`."""
        classes = as_classes(classes)
        if self._checked(inputs).shape.rank != 2 or classes.shape.rank not in (1, 2):
            raise ValueError(
                f"`scores` takes inputs [batch, {self.table.dim}] and classes [n] or [batch, n], "
                f"not {inputs.shape} and {classes.shape}."
            )
        with within(classes, self.classes, "class"):
            return tf.identity(classes if classes.shape.rank == 2 else classes[None])

    def _logits(self, inputs: tf.Tensor, keys: tf.Tensor) -> tf.Tensor:
        """`[batch, n]`, for keys `[1, n]` or `[batch, n]`. In stock ops, so that it exports."""
        vectors, biases = fill_cvm(self._pull_keys(keys, training=False))
        inputs = tf.cast(inputs, tf.float32)
        if keys.shape[0] == 1:
            logits = tf.matmul(inputs, vectors[0], transpose_b=True)
        else:
            logits = tf.linalg.matvec(vectors, inputs)
        return logits if biases is None else logits + biases[..., 0]

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "table": table_config.describe(self),
            "loss_reduction": self.loss_reduction,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "OutputLayer":
        return cls(**{**config, "table": table_config.revive(config["table"])})


def constant(values: Any) -> tf.Tensor:
    """An eager tensor, which a graph captures. A constant within one would count towards 2 GiB."""
    with tf.init_scope(), on_cpu():
        return tf.constant(values)


def as_classes(labels: tf.Tensor) -> tf.Tensor:
    if getattr(getattr(labels, "dtype", None), "is_floating", False):
        labels = without_placeholder_floats(labels)
        if labels.dtype.is_floating:
            raise TypeError(
                f"Classes must be integers, but are {labels.dtype.name}. Declare the input as "
                'keras.Input(..., dtype="int64").'
            )
    labels = as_ids(labels)
    if isinstance(labels, tf.SparseTensor):
        return tf.sparse.to_dense(labels, NO_LABEL)
    return labels.to_tensor(NO_LABEL) if isinstance(labels, tf.RaggedTensor) else labels


def within(numbers: tf.Tensor, count: int, what: str) -> Any:
    """A block whose ops wait for the check that all `numbers` are from 0 to `count` - 1."""
    check = tf.debugging.Assert(
        tf.reduce_all((numbers >= 0) & (numbers < count)),
        [f"Each {what} must be a number from 0 to {count - 1}."],
    )
    return tf.control_dependencies([] if check is None else [check])


def _ragged(values: tf.Tensor, splits: tf.Tensor) -> tf.RaggedTensor:
    return tf.RaggedTensor.from_row_splits(values, splits, validate=False)
