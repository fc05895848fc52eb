"""The native ops behind the click-log readers."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tf_ps.ops.library import native_ops


class Syntax(IntEnum):
    COUNTED = 0
    NAME_VALUE = 1
    VALUE_NAME = 2
    LIBSVM = 3
    LIBFFM = 4


class Kind(IntEnum):
    IDS = 0
    DENSE = 1
    FLOATS = 2
    TEXT = 3
    UNUSED = 4


class Field(NamedTuple):
    name: str
    kind: Kind
    width: int = 1


class SlotParser:
    """Parses slot text, given as a uint8 vector. cc/parsers/slot_parser.h describes the outputs."""

    def __init__(self, syntax: Syntax, fields: Sequence[Field], leading: int = -1) -> None:
        self._attributes = {"syntax": int(syntax), "leading": leading}
        names = "".join(f"{field.name}\n" for field in fields)
        self._fields = (
            tf.constant(np.frombuffer(names.encode(), np.uint8)),
            tf.constant([int(field.kind) for field in fields], tf.int32),
            tf.constant([field.width for field in fields], tf.int32),
        )

    def __call__(self, text: tf.Tensor) -> Any:
        return native_ops.tf_ps_parse_slots(text, *self._fields, **self._attributes)


def parse_cells(
    text: tf.Tensor, offsets: tf.Tensor, column_sizes: tf.Tensor, salts: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Keys for the cells of an Arrow string array, which holds one column after the other.

    Also the indices of the cells that look like 1.23457E+17.
    """
    return native_ops.tf_ps_parse_cells(text, offsets, column_sizes, salts)


def parse_plain_rows(
    text: tf.Tensor,
    columns: Sequence[tf.Tensor],
    salts: tf.Tensor,
    delimiter: str,
    width: int,
    decimal_points: bool,
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """See cc/parsers/plain_rows.h. `columns` has the positions of the slots, numbers and texts."""
    return native_ops.tf_ps_parse_plain_rows(
        text, *columns, salts, delimiter=ord(delimiter), width=width, decimal_points=decimal_points
    )


def as_array(tensor: tf.Tensor) -> NDArray[Any]:
    """Unlike `tensor.numpy()`, this makes no copy."""
    return np.asarray(memoryview(tensor))


def as_lines(text: tf.Tensor) -> list[str]:
    """The parser's `problems` or `unknown_names`."""
    return text.numpy().tobytes().decode(errors="replace").split("\n")[:-1]


def fail_with(message: tf.Tensor) -> tf.Operation | None:
    """Raises InvalidArgumentError with exactly `message`, unless that is empty."""
    return native_ops.tf_ps_parse_failure(tf.io.decode_raw(message, tf.uint8))
