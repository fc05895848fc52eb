"""Reads TFRecord files of `tf.train.Example`.

TensorFlow does the work once it is told each feature's type. It cannot name a record, nor read a
feature whose type changes, so a block that it refuses goes to the slower protobuf library.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf
from google.protobuf.message import DecodeError

from tf_ps.data.formats.cells import Cells, is_list
from tf_ps.data.formats.native_parsers import as_array
from tf_ps.data.formats.structured.fields import FIRST_ROWS, LATER_ROWS, Fields, Row
from tf_ps.data.io.record_blocks import RecordBlock
from tf_ps.data.layout import Layout
from tf_ps.data.progress import BadLines

_DTYPES = {pa.int64(): tf.int64, pa.float32(): tf.float32, pa.binary(): tf.string}


def sample_records(records: Iterable[bytes]) -> list[Row]:
    """Without the bad ones."""
    rows = []
    for record in records:
        with contextlib.suppress(ValueError):
            rows.append(parse_record(record))
    return rows


def parse_record(record: bytes) -> Row:
    """A feature with one value gives that value, and one with several a list."""
    try:
        # An Example has the bytes of a SequenceExample without lists, and would overlook those.
        example = tf.train.SequenceExample.FromString(record)
    except DecodeError:
        raise ValueError("it is not a tf.train.Example") from None
    if example.feature_lists.feature_list:
        raise ValueError("it is a SequenceExample. Write its lists as features of an Example")
    if record and not example.HasField("context"):
        raise ValueError("it is not a tf.train.Example")
    row: Row = {}
    for key, feature in sorted(example.context.feature.items()):
        kind = feature.WhichOneof("kind")
        values = list(getattr(feature, kind).value) if kind else []
        values = list(map(np.float32, values)) if kind == "float_list" else values
        row[key] = values if len(values) > 1 else values[0] if values else None
    return row


def read_tfrecords(
    blocks: Iterable[RecordBlock], layout: Layout, wanted: Sequence[str], bad: BadLines
) -> Iterator[Cells]:
    fields, dtypes = None, dict.fromkeys(wanted, tf.string)
    for block in blocks:
        rows = sample_records(block.records[: LATER_ROWS if fields else FIRST_ROWS])
        if fields is None:
            fields = Fields(layout, wanted, {key for row in rows for key in row}, bad)
            dtypes |= _dtypes_of(fields.from_rows(rows)[0])
        fields.notice({key for row in rows for key in row})
        columns, numbers = _read_quickly(block, fields, dtypes) if rows else None, block.numbers
        if columns is None:
            columns, numbers = _read_carefully(block, fields, bad)
            dtypes |= _dtypes_of(columns)
        for name, column in columns.items():
            if layout.column(name).multi_value:
                lists = column if is_list(column.type) else _as_lists(column)
                columns[name] = fields.split_lone(name, lists, np.diff(lists.offsets) == 1)
        yield fields.cells(columns, numbers, {})
    if fields:
        fields.finish()


def _dtypes_of(columns: dict[str, pa.Array]) -> dict[str, tf.DType]:
    kinds = {name: c.type.value_type if is_list(c.type) else c.type for name, c in columns.items()}
    return {name: _DTYPES[kind] for name, kind in kinds.items() if kind in _DTYPES}


def _as_lists(column: pa.Array) -> pa.Array:
    offsets = np.append(0, np.cumsum(column.is_valid())).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, column.drop_null())


def _read_carefully(
    block: RecordBlock, fields: Fields, bad: BadLines
) -> tuple[dict[str, pa.Array], Any]:
    rows, numbers = [], []
    for record, number in zip(block.records, block.numbers.tolist(), strict=True):
        try:
            rows.append(parse_record(record))
            numbers.append(number)
        except ValueError as error:
            bad.report(number, str(error))
    return fields.from_rows(rows)[0], np.array(numbers)


def _read_quickly(
    block: RecordBlock, fields: Fields, dtypes: dict[str, tf.DType]
) -> dict[str, pa.Array] | None:
    features = tuple((fields.keys[name], dtype) for name, dtype in dtypes.items())
    try:
        with tf.device("CPU"):
            outputs = _parser(features)(tf.constant(block.records, tf.string))
    except tf.errors.InvalidArgumentError:
        return None
    columns = {}
    for name, (splits, values, *lengths) in zip(dtypes, outputs, strict=True):
        if lengths:
            offsets = np.zeros(lengths[0].shape[0] + 1, np.int32)
            np.cumsum(as_array(lengths[0]), out=offsets[1:])
            buffers = [None, pa.py_buffer(offsets), pa.py_buffer(values.numpy())]
            flat = pa.Array.from_buffers(pa.binary(), len(offsets) - 1, buffers)
        else:
            flat = pa.array(as_array(values))
        columns[name] = pa.ListArray.from_arrays(as_array(splits), flat)
    return columns


@lru_cache(maxsize=16)
def _parser(features: tuple[tuple[str, tf.DType], ...]) -> Any:
    """Strings come out joined, with their lengths, so that none becomes a Python object."""

    def parse(records: tf.Tensor) -> list[tuple[tf.Tensor, ...]]:
        parsed = tf.raw_ops.ParseExampleV2(
            serialized=records,
            names=tf.constant([], tf.string),
            sparse_keys=tf.constant([], tf.string),
            dense_keys=tf.constant([], tf.string),
            ragged_keys=[key for key, _ in features],
            dense_defaults=[],
            num_sparse=0,
            sparse_types=[],
            ragged_value_types=[dtype for _, dtype in features],
            ragged_split_types=[tf.int32] * len(features),
            dense_shapes=[],
        )
        return [
            (splits, tf.strings.reduce_join(values, 0), tf.strings.length(values))
            if values.dtype == tf.string
            else (splits, values)
            for splits, values in zip(parsed.ragged_row_splits, parsed.ragged_values, strict=True)
        ]

    with tf.init_scope():
        function = tf.function(parse, autograph=False)
        return function.get_concrete_function(tf.TensorSpec([None], tf.string))
