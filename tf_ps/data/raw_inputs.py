"""A layout's features from raw column values, in stock ops, so that an export reads as we do."""

import keyword
import math
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from tf_ps.data import bracketed_lists
from tf_ps.ops.stock.examples import filled
from tf_ps.ops.stock.feature_keys import PADDING_KEY, column_salts, feature_keys

if TYPE_CHECKING:
    from tf_ps.data.layout import Column, Layout

WEIGHTED_FORMATS = ("libsvm", "libffm", "vw")
NUMBER = r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
# Under a Vowpal Wabbit layout, a value may end in its weight.
WEIGHTED_VALUE = rf"(?s)^(.*):({NUMBER})$"

# The twin of CleanCell in cc/parsers/cell_text.h.
_CLEANING = (
    (r"^[ \t\n\r\x{A0}]+|[ \t\n\r\x{A0}]+$", ""),
    (r"^(-?[0-9]+)[.,](00?|0000+)$", r"\1"),
    (r"^(True|TRUE)$", "true"),
    (r"^(False|FALSE)$", "false"),
)


def feature_spec(layout: "Layout") -> dict[str, tf.TypeSpec]:
    slots = len(layout.slots)
    spec = {"ids": tf.TensorSpec([None, slots], tf.int64, "ids")}
    if layout.ragged:
        spec["ids"] = tf.RaggedTensorSpec([None, slots, None], tf.int64)
    if layout.format in WEIGHTED_FORMATS:
        spec["id_weights"] = tf.RaggedTensorSpec([None, slots, None], tf.float32)
    if layout.dense:
        spec["dense"] = tf.TensorSpec([None, len(layout.dense)], tf.float32, "dense")
    if layout.floats:
        spec["floats"] = tf.RaggedTensorSpec([None, len(layout.floats), None], tf.float32)
    return spec


def input_signature(layout: "Layout") -> dict[str, tf.TypeSpec]:
    if not layout.tabular:
        return feature_spec(layout)
    signature = {}
    for column, name in zip(layout.columns, _tensor_names(layout), strict=True):
        if column.role == "slot":
            signature[column.name] = tf.TensorSpec([None], tf.string, name)
        elif column.role == "dense":
            shape = [None] if column.width == 1 else [None, column.width]
            signature[column.name] = tf.TensorSpec(shape, tf.float32, name)
        elif column.role == "floats":
            signature[column.name] = tf.RaggedTensorSpec([None, None], tf.float32)
    return signature


def features(layout: "Layout", raw: Mapping[str, Any]) -> dict[str, Any]:
    if missing := [name for name in input_signature(layout) if name not in raw]:
        raise ValueError(f"The inputs lack {', '.join(missing)}. See layout.input_signature().")
    if not layout.tabular:
        return _with_sequences_cut(layout, {name: raw[name] for name in feature_spec(layout)})
    packed = _with_sequences_cut(layout, _ids(layout, raw))
    if layout.dense:
        columns = [column for column in layout.columns if column.role == "dense"]
        parts = [tf.reshape(tf.cast(raw[c.name], tf.float32), [-1, c.width]) for c in columns]
        packed["dense"] = tf.concat(parts, axis=1)
    if layout.floats:
        packed["floats"] = _stack([tf.cast(raw[name], tf.float32) for name in layout.floats])
    return packed


def list_signature(layout: "Layout") -> dict[str, tf.TypeSpec]:
    """For records, in which each column is a list that may be empty."""
    signature = input_signature(layout)
    if not layout.tabular:
        return signature
    return {name: tf.RaggedTensorSpec([None, None], spec.dtype) for name, spec in signature.items()}


def features_of_lists(layout: "Layout", lists: Mapping[str, Any]) -> dict[str, Any]:
    raw = dict(lists)
    for name, spec in input_signature(layout).items() if layout.tabular else ():
        is_list = spec.dtype == tf.string and layout.column(name).multi_value
        if isinstance(spec, tf.TensorSpec) and not is_list:
            absent = "" if spec.dtype == tf.string else math.nan
            raw[name] = filled(lists[name], name, spec.shape[1:], absent)
    return features(layout, raw)


def _with_sequences_cut(layout: "Layout", packed: dict[str, Any]) -> dict[str, Any]:
    """The twin of `Lists.last`."""
    if not (sequences := layout.sequences):
        return packed
    lists = packed["ids"].values
    limits = tf.constant([sequences.get(name, 2**62) for name in layout.slots], tf.int64)
    owners = lists.value_rowids()
    from_the_end = tf.gather(lists.row_limits(), owners) - tf.range(tf.size(owners, tf.int64))
    kept = lists.with_values(from_the_end <= tf.gather(limits, owners % len(layout.slots)))
    return packed | {
        name: packed[name].with_values(tf.ragged.boolean_mask(packed[name].values, kept))
        for name in packed.keys() & {"ids", "id_weights"}
    }


def _tensor_names(layout: "Layout") -> list[str]:
    """A SavedModel's inputs need names that are identifiers, and that differ in more than case."""
    names: dict[str, str] = {}
    for position, column in enumerate(layout.columns, 1):
        name = re.sub(r"\W+", "_", column.name, flags=re.ASCII).strip("_") or str(position)
        if name[0].isdigit() or keyword.iskeyword(name):
            name = f"column_{name}"
        while name.lower() in names:
            name = f"{name}_{position}"
        names[name.lower()] = name
    return list(names.values())


def _ids(layout: "Layout", raw: Mapping[str, Any]) -> dict[str, Any]:
    salts = column_salts(layout.key_spaces)
    if not layout.ragged:
        return {"ids": _keys(tf.stack([raw[name] for name in layout.slots], axis=1), salts)}
    cells = _stack(
        [
            _split(raw[column.name], column, layout)
            if column.multi_value
            else tf.RaggedTensor.from_tensor(tf.expand_dims(raw[column.name], 1))
            for column in layout.columns
            if column.role == "slot"
        ]
    )
    lists, texts, flat = cells.values, cells.flat_values, {}
    if layout.format in WEIGHTED_FORMATS:
        is_weighted = tf.strings.regex_full_match(texts, WEIGHTED_VALUE)
        weights = tf.where(is_weighted, tf.strings.regex_replace(texts, WEIGHTED_VALUE, r"\2"), "1")
        flat["id_weights"] = tf.strings.to_number(weights)
        texts = tf.strings.regex_replace(texts, WEIGHTED_VALUE, r"\1")
    flat["ids"] = _keys(texts, tf.gather(salts, lists.value_rowids() % len(layout.slots)))
    present = lists.with_values(tf.not_equal(flat["ids"], PADDING_KEY))
    return {
        name: cells.with_values(tf.ragged.boolean_mask(lists.with_values(values), present))
        for name, values in flat.items()
    }


def _split(cells: Any, column: "Column", layout: "Layout") -> tf.RaggedTensor:
    """The twin of `Cells.several`, and for a record's lists of `fields.split_lone`."""
    if isinstance(cells, tf.RaggedTensor):
        is_lone = tf.equal(cells.row_lengths(), 1)
        lone = tf.where(is_lone, cells.to_tensor("", shape=[None, 1])[:, 0], "")
        others = cells.with_values(~tf.gather(is_lone, cells.value_rowids()))
        return tf.concat([_split(lone, column, layout), tf.ragged.boolean_mask(cells, others)], 1)
    separator = column.separator or layout.separator
    if not column.brackets:
        return tf.strings.split(cells, separator)
    for pattern, replacement in bracketed_lists.rewrites(separator):
        cells = tf.strings.regex_replace(cells, pattern, replacement)
    return tf.strings.split(cells, bracketed_lists.BETWEEN)


def _keys(cells: tf.Tensor, salts: tf.Tensor) -> tf.Tensor:
    for pattern, replacement in _CLEANING:
        cells = tf.strings.regex_replace(cells, pattern, replacement)
    return feature_keys(cells, salts)


def _stack(columns: Sequence[tf.RaggedTensor]) -> tf.RaggedTensor:
    """`[batch, columns, None]`, with a middle axis whose size is known."""
    lists = tf.ragged.stack(list(columns), axis=1).values
    return tf.RaggedTensor.from_uniform_row_length(lists, len(columns), validate=False)
