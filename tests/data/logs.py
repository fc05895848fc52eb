"""Writes small click logs, and reads them back as plain Python values."""

import json
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from tf_ps import data
from tf_ps.data.examples import Lists, concatenate
from tf_ps.data.passes import Passes
from tf_ps.ops.stock.feature_keys import column_salts, feature_keys

SHARED = Path(__file__).resolve().parents[3] / "shared" / "data"


def shared(name):
    if not (SHARED / name).exists():
        pytest.skip(f"the real click log {name} is not on this machine")
    return SHARED / name


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def example(row):
    """A serialised `tf.train.Example`, without the features that are None."""
    message = tf.train.Example()
    for name, value in row.items():
        for each in value if isinstance(value, list) else [] if value is None else [value]:
            feature = message.features.feature[name]
            if isinstance(each, str | bytes):
                feature.bytes_list.value.append(each.encode() if isinstance(each, str) else each)
            else:
                kind = feature.float_list if isinstance(each, float) else feature.int64_list
                kind.value.append(each)
    return message.SerializeToString()


def write_records(path, rows, compression=""):
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for row in rows:
            writer.write(row if isinstance(row, bytes) else example(row))
    return path


def write_json(path, rows):
    return write(path, "".join(json.dumps(row) + "\n" for row in rows))


def key(column, value):
    """From the stock ops that define it."""
    return int(feature_keys(tf.constant([value]), column_salts([column]))[0])


def signed(number):
    return number - 2**64 * (number >= 2**63)


def as_lists(value):
    """Nested lists, with None for NaN so that they compare."""
    if isinstance(value, tf.RaggedTensor):
        counts = value.values.row_lengths().numpy().reshape(-1, value.shape[1])
        value = Lists(value.flat_values.numpy(), counts)
    if isinstance(value, Lists):
        cells = np.split(value.values, np.cumsum(value.counts.ravel())[:-1])
        width = value.counts.shape[1]
        return [[c.tolist() for c in cells[i : i + width]] for i in range(0, len(cells), width)]
    value = np.asarray(value)
    return (np.where(np.isnan(value), None, value) if value.dtype.kind == "f" else value).tolist()


def parse(files, layout=None, **options):
    """What `read` would give, without the cost of building a TensorFlow pipeline."""
    passes = Passes(files, layout, **options)
    pieces = list(passes.read(passes.next_random(), mix=False))
    parts = concatenate(pieces).parts if pieces else {}
    return {name: as_lists(part) for name, part in parts.items()}


def collect(dataset):
    """The same form as `parse`, from a dataset."""
    result = {}
    for batch in dataset:
        x, *targets = batch if isinstance(batch, tuple) else (batch,)
        for name, part in (x | dict(zip(("label", "weight"), targets, strict=False))).items():
            result.setdefault(name, []).extend(as_lists(part))
    return result


def refusal(files, layout=None, **options):
    with pytest.raises((ValueError, OSError)) as caught:
        parse(files, layout, **options)
    return str(caught.value)


def numbered(path, numbers):
    """A slot file whose examples are known by their one id; every fourth is a click."""
    return write(path, "".join(f"click:{int(n % 4 == 0)} n:{n}\n" for n in numbers))


def numbers_of(result):
    return [ids[0][0] for ids in result.get("ids", [])]


NUMBERED = data.Layout("slot:value", (data.Column("click", "label"), data.Column("n")), ragged=True)
