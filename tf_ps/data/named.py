"""A packed batch as one tensor for each column."""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from tf_ps.data.layout import Column, Layout


def by_column(layout: Layout, text: Sequence[str], packed: Mapping[str, Any]) -> dict[str, Any]:
    """What is no column of its own, "id_weights" and "text", becomes a dict by column."""
    slots = [column for column in layout.columns if column.role == "slot"]
    x = _slots(packed["ids"], slots, layout.tabular)
    if numbers := [column for column in layout.columns if column.role == "dense"]:
        parts = tf.split(packed["dense"], [column.width for column in numbers], axis=1)
        x |= {column.name: part for column, part in zip(numbers, parts, strict=True)}
    x |= {name: lists_of(packed["floats"], i) for i, name in enumerate(layout.floats)}
    nested = {}
    if "id_weights" in packed:
        nested["id_weights"] = _slots(packed["id_weights"], slots, layout.tabular)
    if text:
        nested["text"] = dict(zip(text, tf.unstack(packed["text"], axis=1), strict=True))
    if taken := x.keys() & nested.keys():
        raise ValueError(f"Named features need the entry {min(taken)!r}. Rename that column.")
    return x | nested


def lists_of(slots: tf.RaggedTensor, place: int) -> tf.RaggedTensor:
    """`slots[:, place]`, which TensorFlow does not offer."""
    return tf.gather(slots.values, slots.row_starts() + place)


def _slots(packed: Any, columns: Sequence[Column], tabular: bool) -> dict[str, Any]:
    if not isinstance(packed, tf.RaggedTensor):
        return {c.name: ids for c, ids in zip(columns, tf.unstack(packed, axis=1), strict=True)}
    named = {}
    for place, column in enumerate(columns):
        lists = lists_of(packed, place)
        if column.sequence:
            lists = lists.to_tensor(shape=[None, column.sequence])
        elif tabular and not column.multi_value:
            lists = lists.to_tensor(shape=[None, 1])[:, 0]
        named[column.name] = lists
    return named
