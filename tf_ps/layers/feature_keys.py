"""The layer that makes keys of raw values."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_ps.graph.ids import unless_rounded, values_of, with_values, without_placeholder_floats
from tf_ps.graph.placement import on_cpu, refuse_xla
from tf_ps.ops.library import check_backend
from tf_ps.ops.stock.feature_keys import column_salts, feature_keys


@keras.saving.register_keras_serializable("tf_ps")
class FeatureKeys(keras.Layer):
    """Turns (column, integer or string value) into a 64-bit key, so user 5 and item 5 differ.

    7 and "7" are one key, an empty string is the padding id 0, and the value 0 is not. The readers
    of tf_ps.data make the same keys.

    Args:
        columns: One name, for a tensor of any shape. Or a list of names, for a tensor whose axis 1
            runs over them, or for a dict of `[batch]` or `[batch, 1]` tensors, which gives `[batch,
            columns]`. Without it, a dict's own names are taken, in sorted order.
        mask_value: A value that gives the padding id too, such as the 0 that pads a history.

    Returns:
        int64 keys in the shape of the values, or `[batch, columns]` for a dict.

    Raises:
        TypeError: The columns are not names, or the values are neither integers nor strings.

    Examples:
        >>> tf_ps.layers.FeatureKeys(["user", "item"])(tf.constant([["5", ""]])).numpy() != 0
        array([[ True, False]])
    """

    def __init__(
        self,
        columns: str | Sequence[str] | None = None,
        *,
        mask_value: int | str | None = None,
        **kwargs: Any,
    ) -> None:
        check_backend()
        super().__init__(**{**kwargs, "autocast": False})
        self.columns = columns if isinstance(columns, str | None) else tuple(columns)
        if isinstance(self.columns, tuple) and not all(isinstance(c, str) for c in self.columns):
            raise TypeError(f"`columns` must be names, but are {columns!r}.")
        if isinstance(mask_value, bool) or not isinstance(
            mask_value, numbers.Integral | str | None
        ):
            raise TypeError(f"`mask_value` must be an integer or a string, but is {mask_value!r}.")
        self.mask_value = mask_value if isinstance(mask_value, str | None) else int(mask_value)
        self.supports_jit = False
        self.built = True

    def _names(self, values: Any) -> list[str]:
        if self.columns is None and not isinstance(values, Mapping):
            raise ValueError(
                'Name the columns, as in FeatureKeys(["user", "item"]), or pass a dict.'
            )
        return (
            [self.columns]
            if isinstance(self.columns, str)
            else list(self.columns or sorted(values))
        )

    @tf.autograph.experimental.do_not_convert
    def call(self, values: Any) -> Any:
        names = self._names(values)
        refuse_xla(f"layer '{self.name}'")
        values = keras.tree.map_structure(without_placeholder_floats, values)
        values = keras.tree.map_structure(unless_rounded, values)
        with on_cpu():
            salts = column_salts(names)
            if isinstance(values, Mapping):
                return self._pack(values, names, salts)
            if isinstance(self.columns, str):
                salts = salts[0]
            else:
                salts = _along_axis_1(values, salts, names)
            return with_values(values, feature_keys(values_of(values), salts, self.mask_value))

    def _pack(self, values: Mapping[str, Any], names: list[str], salts: tf.Tensor) -> tf.Tensor:
        if missing := [name for name in names if name not in values]:
            raise ValueError(f"The columns {missing} are missing. There are {sorted(values)}.")
        for name in names:
            if not isinstance(values[name], tf.Tensor) or values[name].shape[1:] not in ([], [1]):
                raise ValueError(
                    f"Column '{name}' must have one value for each example, but has shape "
                    f"{values[name].shape}. Give it a layer of its own: FeatureKeys('{name}')."
                )
        columns = [
            feature_keys(values[name], salts[i], self.mask_value) for i, name in enumerate(names)
        ]
        return tf.concat([tf.reshape(keys, [-1, 1]) for keys in columns], 1)

    def compute_output_spec(self, values: Any) -> keras.KerasTensor:
        names = self._names(values)
        if isinstance(values, Mapping):
            return keras.KerasTensor((next(iter(values.values())).shape[0], len(names)), "int64")
        return keras.KerasTensor(values.shape, "int64", sparse=values.sparse, ragged=values.ragged)

    def compute_output_shape(self, values_shape: Any) -> tuple[int | None, ...]:
        if isinstance(values_shape, Mapping):
            return next(iter(values_shape.values()))[0], len(self._names(values_shape))
        return tuple(values_shape)

    def get_config(self) -> dict[str, Any]:
        columns = self.columns if isinstance(self.columns, str | None) else list(self.columns)
        masking = {} if self.mask_value is None else {"mask_value": self.mask_value}
        return {**super().get_config(), "columns": columns, **masking}


def _along_axis_1(values: Any, salts: tf.Tensor, names: list[str]) -> tf.Tensor:
    """Salts that broadcast against the flat values."""
    if len(names) == 1 and values.shape.rank == 1:
        return salts[0]
    message = f"Axis 1 must run over the {len(names)} columns {names}"
    if values.shape.rank < 2 or values.shape[1] not in (None, len(names)):
        raise ValueError(f"{message}, but the values have shape {values.shape}.")
    if isinstance(values, tf.SparseTensor):
        return tf.gather(salts, values.indices[:, 1])
    if isinstance(values, tf.RaggedTensor):
        lengths = values.row_lengths()
        tf.debugging.assert_equal(lengths, tf.cast(len(names), lengths.dtype), message)
        salts = tf.tile(salts, [values.nrows()])
        for owners in values.nested_value_rowids()[1:]:
            salts = tf.gather(salts, owners)
        return tf.reshape(salts, [-1] + [1] * (values.flat_values.shape.rank - 1))
    tf.debugging.assert_equal(tf.shape(values)[1], len(names), message)
    return tf.reshape(salts, [-1] + [1] * (values.shape.rank - 2))
