"""Reads TFRecord files of `tf.train.Example`.

TensorFlow does the work once it is told each feature's type. It cannot name a record, nor read a
feature whose type changes, so a block that it refuses goes to the slower protobuf library.
"""

import contextlib
import secrets
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf
from google.protobuf.message import DecodeError

from tf_ps.data.examples import offsets_of
from tf_ps.data.formats.cells import Cells, is_list
from tf_ps.data.formats.native_parsers import as_array
from tf_ps.data.formats.structured.fields import (
    FIRST_ROWS,
    LATER_ROWS,
    Fields,
    Row,
    holds_one,
    split_lone,
)
from tf_ps.data.io.record_blocks import RecordBlock
from tf_ps.data.layout import Layout
from tf_ps.data.progress import BadLines

_DTYPES = {pa.int64(): tf.int64, pa.float32(): tf.float32, pa.binary(): tf.string}
# What TensorFlow puts where a record lacks a feature. The integer is drawn so that no file has it.
_ABSENT = {tf.string: b"", tf.float32: np.nan, tf.int64: -1 - secrets.randbits(62) - 2**62}

_Feature = tuple[str, tf.DType, bool]  # its key, its type, and whether to read it as a list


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
    lists = {name for name in wanted if not holds_one(layout.column(name))}
    for block in blocks:
        first = block.records(LATER_ROWS if fields else FIRST_ROWS)
        rows = sample_records(first)
        if fields is None:
            fields = Fields(layout, wanted, {key for row in rows for key in row}, bad)
            dtypes |= _dtypes_of(fields.from_rows(rows)[0])
        fields.notice({key for row in rows for key in row})
        quick, numbers, before = None, block.numbers, lists
        while len(rows) == len(first):
            features = tuple((fields.keys[n], dtypes[n], n in lists) for n in wanted)
            if (quick := _read_quickly(block, features)) or len(lists) == len(wanted):
                break
            # TensorFlow reads single values faster, but only where none is an empty list.
            lists = set(wanted)
        if quick:
            columns = dict(zip(wanted, quick, strict=True))
        else:
            lists = before
            columns, numbers = _read_carefully(block, fields, bad)
            dtypes |= _dtypes_of(columns)
        for name, column in columns.items():
            if layout.column(name).multi_value:
                column = column if is_list(column.type) else _as_lists(column)
                lone = np.diff(column.offsets) == 1
                columns[name] = split_lone(layout.column(name), layout.separator, column, lone)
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
    for record, number in zip(block.records(), block.numbers.tolist(), strict=True):
        try:
            rows.append(parse_record(record))
            numbers.append(number)
        except ValueError as error:
            bad.report(number, str(error))
    return fields.from_rows(rows)[0], np.array(numbers)


def _read_quickly(block: RecordBlock, features: tuple[_Feature, ...]) -> list[pa.Array] | None:
    try:
        with tf.device("CPU"):
            # Bytes alone would be copied several times on their way.
            data = tf.constant(np.array(block.data, object))
            outputs = _parser(features)(data, tf.constant(block.spans))
    except tf.errors.InvalidArgumentError:
        return None
    tensors, columns = iter(outputs), []
    for _, dtype, is_list_column in features:
        if dtype == tf.string:
            offsets = offsets_of(as_array(next(tensors))).astype(np.int32)
            buffers = [None, pa.py_buffer(offsets), pa.py_buffer(next(tensors).numpy())]
            column = pa.Array.from_buffers(pa.binary(), len(offsets) - 1, buffers)
        else:
            numbers = as_array(next(tensors))
            absent = numbers == _ABSENT[dtype]  # never so for NaN, which counts as missing anyway
            column = pa.array(numbers, mask=absent if absent.any() else None)
        if is_list_column:
            column = pa.ListArray.from_arrays(as_array(next(tensors)), column)
        columns.append(column)
    return columns


@lru_cache(maxsize=16)
def _parser(features: tuple[_Feature, ...]) -> Any:
    """Strings come out as their lengths and joined, so that none becomes a Python object."""
    specs = {
        key: tf.io.RaggedFeature(dtype, row_splits_dtype=tf.int32)
        if is_list_column
        else tf.io.FixedLenFeature([], dtype, _ABSENT[dtype])
        for key, dtype, is_list_column in features
    }

    def parse(data: tf.Tensor, spans: tf.Tensor) -> list[tf.Tensor]:
        records = tf.strings.substr(data, spans[:, 0], spans[:, 1] - spans[:, 0])
        parsed, outputs = tf.io.parse_example(records, specs), []
        for key, dtype, is_list_column in features:
            values = parsed[key].values if is_list_column else parsed[key]
            if dtype == tf.string:
                outputs += [tf.strings.length(values), tf.strings.reduce_join(values, 0)]
            else:
                outputs.append(values)
            outputs += [parsed[key].row_splits] if is_list_column else []
        return outputs

    with tf.init_scope():
        function = tf.function(parse, autograph=False)
        return function.get_concrete_function(
            tf.TensorSpec([], tf.string), tf.TensorSpec([None, 2], tf.int32)
        )
