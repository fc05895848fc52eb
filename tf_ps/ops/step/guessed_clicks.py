"""The clicks that a step takes from its label when none are named."""

import warnings
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_ps.graph.replicas import is_coordinated

_ADVICE = "Say what a click is with the model's `click=`, or pass click=0 to count none."


class GuessedClicks:
    """For one model, of which it warns once."""

    def __init__(self, model_name: str) -> None:
        self._model_name, self._has_warned = model_name, False

    def of(self, y: Any, warns: bool) -> tf.Tensor | None:
        """The label within 0 and 1, if each example has one."""
        labels = [label for label in keras.tree.flatten(y) if label is not None]
        if len(labels) == 1 and isinstance(labels[0], np.ndarray):  # in an eager `train_on_batch`
            labels = [tf.convert_to_tensor(labels[0])]
        is_one = len(labels) == 1 and isinstance(labels[0], tf.Tensor)
        if not is_one or labels[0].dtype == tf.string or labels[0].shape[1:] not in ([], [1]):
            if labels and warns:
                self._warn("count no clicks, because an example's labels are not just one number")
            return None
        label = tf.cast(labels[0], tf.float32)
        # A Python function cannot be sent to the processes that a coordinator drives.
        if not warns or self._has_warned or is_coordinated(tf.distribute.get_strategy()):
            return tf.clip_by_value(label, 0.0, 1.0)
        return tf.cond(
            tf.reduce_all(tf.equal(label * label, label)), lambda: label, lambda: self._odd(label)
        )

    def _odd(self, label: tf.Tensor) -> tf.Tensor:
        def warn(values: Any) -> Any:
            odd = values[values * values != values][0]
            self._warn(f"count the label as clicks, within 0 and 1, but one label is {odd:g}")
            return values

        same = tf.numpy_function(warn, [label], tf.float32, stateful=False)
        return tf.clip_by_value(tf.ensure_shape(same, label.shape), 0.0, 1.0)

    def _warn(self, what: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"The tables of '{self._model_name}' {what}. {_ADVICE}", stacklevel=2)
