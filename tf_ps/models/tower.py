"""The dense part of the ranking models: hidden layers, shared or as experts, and their heads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from tf_ps.config.checks import integer, number
from tf_ps.models.tasks import Task

# Keras' 0.99 leaves the statistics far behind after the few hundred steps of a small log.
_BATCH_NORM_MOMENTUM = 0.9


@dataclass(frozen=True)
class TowerOptions:
    dropout: float = 0.0
    batch_norm: bool = False
    tasks: tuple[Task, ...] | None = None
    experts: int = 0
    wide_mode: str = "logit"
    head: str = "sigmoid"

    def __post_init__(self) -> None:
        number("dropout", self.dropout, 0, 1, open_=")")
        integer("experts", self.experts, 0, 256)
        if self.experts and len(self.tasks or ()) < 2:
            raise ValueError("`experts` are for several tasks. Name two or more labels.")
        if self.tasks and self.head == "softmax":
            raise ValueError('`tasks` choose their own heads. Leave out head="softmax".')


def hidden_layer(
    size: int, name: str, options: TowerOptions, dtype: Any = None, **dense: Any
) -> list[keras.Layer]:
    activation = None if options.batch_norm else "relu"
    layers = [keras.layers.Dense(size, activation, dtype=dtype, name=name, **dense)]
    if options.batch_norm:
        norm = keras.layers.BatchNormalization
        layers.append(norm(momentum=_BATCH_NORM_MOMENTUM, dtype=dtype, name=f"{name}_norm"))
        layers.append(keras.layers.ReLU(dtype=dtype, name=f"{name}_relu"))
    if options.dropout:
        layers.append(keras.layers.Dropout(options.dropout, dtype=dtype, name=f"{name}_dropout"))
    return layers


class Tower(keras.Layer):
    """Wide&deep's. Other models add to it in `_first_order` and `_beside`.

    The names of its attributes and of its subclasses are part of the .keras format.
    """

    def __init__(
        self,
        tower: Sequence[int] | keras.Layer,
        options: TowerOptions,
        normalization: keras.Layer | None,
        **kwargs: Any,
    ) -> None:
        super().__init__(autocast=False, **kwargs)
        self.options, self.normalization = options, normalization
        self.sizes = None if isinstance(tower, keras.Layer) else tuple(tower)
        if self.sizes is None and (options.dropout or options.batch_norm or options.experts):
            raise ValueError(
                "`dropout`, `batch_norm` and `experts` need a `tower` of sizes, not a layer."
            )
        sizes, count = self.sizes or (), len(options.tasks or "1")
        shared, own = (sizes[:-1], sizes[-1:]) if count > 1 else (sizes, ())
        if options.experts and not shared:
            raise ValueError("With `experts`, `tower` needs two sizes: the last is each task's.")
        self.hidden = [tower] if self.sizes is None else []
        self.hidden += [] if options.experts else self._hidden_layers(shared, "hidden")
        outputs = 1 + (options.head == "softmax")
        self.logits = keras.layers.Dense(outputs, dtype="float32", name="logits")
        if options.tasks:
            self._add_tasks(options.tasks, shared, own)

    def _add_tasks(self, tasks: Sequence[Task], shared: Sequence[int], own: Sequence[int]) -> None:
        experts, policy = self.options.experts, self.dtype_policy
        self.experts = [self._hidden_layers(shared, f"expert_{i}") for i in range(experts)]
        self.gates = [
            keras.layers.Dense(experts, "softmax", dtype=policy, name=f"gate_{i}")
            for i in range(len(tasks) if experts else 0)
        ]
        self.task_hidden = [self._hidden_layers(own, f"task_{i}") for i in range(len(tasks))]
        self.later_logits = [
            keras.layers.Dense(1, dtype="float32", name=f"logits_{i}") for i in range(1, len(tasks))
        ]
        # A key has one wide weight. It is the first task's, and the others learn what it is worth.
        self.wide_shares = [self._scalars(f"wide_share_{i}", 0.0) for i in range(1, len(tasks))]
        # As weights, so that a restored model keeps the unit that it was trained in.
        self.means = self._scalars("means", [task.mean for task in tasks], trainable=False)
        self.scales = self._scalars("scales", [task.scale for task in tasks], trainable=False)

    def _scalars(self, name: str, values: Any, trainable: bool = True) -> keras.Variable:
        return self.add_weight(
            name=name,
            shape=(len(values),) if isinstance(values, list) else (),
            initializer=keras.initializers.Constant(values),
            dtype="float32",
            autocast=False,
            trainable=trainable,
        )

    def _hidden_layers(self, sizes: Sequence[int], name: str) -> list[keras.Layer]:
        return [
            layer
            for i, size in enumerate(sizes)
            for layer in hidden_layer(size, f"{name}_{i}", self.options, self.dtype_policy)
        ]

    def build(self, input_shape: Any) -> None:
        """Its layers size themselves when they are called."""

    def heads(self) -> list[keras.layers.Dense]:
        """Each task's last layer."""
        return [self.logits, *(self.later_logits if self.options.tasks else ())]

    def _first_order(self, activations: Mapping[str, tf.Tensor]) -> tf.Tensor:
        """What is added to the logit, `[batch, 1]`."""
        return activations["wide"]

    def _beside(self, x: tf.Tensor) -> list[tf.Tensor]:
        """What the last layer sees beside the hidden layers' output."""
        return []

    @tf.autograph.experimental.do_not_convert
    def call(self, activations: Mapping[str, tf.Tensor], training: bool | None = None) -> tf.Tensor:
        x, wide, options = activations["deep"], self._first_order(activations), self.options
        if self.normalization is not None:
            x = self.normalization(x, training=training)
        joins_wide = options.wide_mode == "concat"
        beside = self._beside(x) + [wide] * joins_wide

        def last(layer: keras.Layer, hidden: tf.Tensor) -> tf.Tensor:
            return layer(tf.concat([tf.cast(each, tf.float32) for each in (hidden, *beside)], 1))

        if not options.tasks:
            logits = last(self.logits, _through(self.hidden, x, training))
            if options.head == "softmax":
                wide = tf.pad(wide, [[0, 0], [1, 0]])
            return keras.activations.get(options.head)(logits if joins_wide else logits + wide)

        heads = self.heads()
        wides = [wide, *(tf.stop_gradient(wide) * share for share in self.wide_shares)]
        outputs = []
        for i, bottom in enumerate(self._bottoms(x, training)):
            logit = last(heads[i], _through(self.task_hidden[i], bottom, training))
            logit = logit if joins_wide else logit + wides[i]
            is_binary = options.tasks[i].kind == "binary"
            outputs.append(tf.sigmoid(logit) if is_binary else logit)
        return tf.concat(outputs, 1) * self.scales + self.means

    def _bottoms(self, x: tf.Tensor, training: bool | None) -> list[tf.Tensor]:
        """For each task: the shared layers' output, or its own mixture of the experts'."""
        if not self.experts:
            return [_through(self.hidden, x, training)] * len(self.task_hidden)
        each = tf.stack([_through(expert, x, training) for expert in self.experts], axis=1)
        return [tf.reduce_sum(each * gate(x)[:, :, None], axis=1) for gate in self.gates]


def _through(layers: Sequence[keras.Layer], x: tf.Tensor, training: bool | None) -> tf.Tensor:
    for layer in layers:
        x = layer(x, training=training)
    return x
