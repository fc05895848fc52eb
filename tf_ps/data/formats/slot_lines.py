"""Reads the slot text formats through the native parser."""

import itertools
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_ps.data.examples import Array, Lists
from tf_ps.data.formats.cells import Cells, columns_at
from tf_ps.data.formats.empty_rows import EmptyRows
from tf_ps.data.formats.native_parsers import Field, Kind, SlotParser, Syntax, as_array, as_lines
from tf_ps.data.io.text_blocks import Block, first_with_text
from tf_ps.data.layout import MAX_SLOT_VALUES, Column, Layout
from tf_ps.data.progress import BadLines
from tf_ps.data.raw_inputs import WEIGHTED_FORMATS

_logger = logging.getLogger("tf_ps")

_LINES_TO_COMPARE = 500
_SYNTAX = {
    "multislot": Syntax.COUNTED,
    "slot:value": Syntax.NAME_VALUE,
    "value:slot": Syntax.VALUE_NAME,
    "libsvm": Syntax.LIBSVM,
    "libffm": Syntax.LIBFFM,
}


def read_slot_lines(
    blocks: Iterator[Block], layout: Layout, wanted: Sequence[str], bad: BadLines
) -> Iterator[Cells]:
    """The features of each block, and as text those `wanted` columns that are not features."""
    # In a MultiSlot line, an empty slot has its count.
    may_be_blank = layout.format != "multislot" and layout.label not in wanted
    if (first := next(blocks, None) if may_be_blank else first_with_text(blocks)) is None:
        return
    blocks = itertools.chain([first], blocks)
    if may_be_blank and not _all_are_marked(first, layout):
        empty = EmptyRows(bad, unlabelled=True, has_labels=False)
        blocks = (_with_blank_lines_filled(block, layout, empty) for block in blocks)
    fields = [_field(column, layout, wanted) for column in layout.columns]
    if layout.format == "multislot" and layout.label not in wanted:
        unlabelled = [field for field in fields if field.name not in layout.labels]
        fields = unlabelled if _fit_better(first, unlabelled, fields) else fields
    names = [field.name for field in fields]
    with tf.device("CPU"):
        leading = names.index(layout.leading) if layout.leading in names else -1
        parse = SlotParser(_SYNTAX[layout.format], fields, leading)
    text_names = [field.name for field in fields if field.kind == Kind.TEXT]

    warn = not layout.ignore_other_slots
    for block in blocks:
        text, line = np.frombuffer(block.text, np.uint8), block.first_line
        while len(text):
            with tf.device("CPU"):
                parsed = parse(text)
            for index, problem in zip(
                parsed.bad_lines.numpy(), as_lines(parsed.problems), strict=True
            ):
                bad.report(line + index, problem)
            if warn and parsed.unknown_names.shape[0]:
                warn = False
                _logger.warning(
                    "%s has slots that the layout does not know, such as %s, and they are left "
                    "out. To train on them, list all slots with --slots.",
                    bad.file,
                    as_lines(parsed.unknown_names)[0],
                )
            if parsed.lines.shape[0]:
                yield _cells(parsed, layout, text, text_names, line)
            bytes_read, lines_read = parsed.bytes_and_lines_read.numpy().tolist()
            text, line = text[bytes_read:], line + lines_read


def split_groups(line: str) -> list[list[str]] | None:
    """The values of each slot of a MultiSlot line, or None if it is not one."""
    tokens, groups, at = line.split(), [], 0
    while at < len(tokens):
        if not tokens[at].isdecimal() or len(tokens[at]) > 9:
            return None
        end = at + 1 + int(tokens[at])
        groups.append(tokens[at + 1 : end])
        at = end
    return groups if at == len(tokens) else None


def _all_are_marked(block: Block, layout: Layout) -> bool:
    """Whether each of the first lines has a label or an instance id, as an empty example would."""

    def is_mark(token: str) -> bool:
        name = token.rpartition(":")[2] if layout.format == "value:slot" else token.split(":")[0]
        return ":" not in token or name == layout.label

    lines = [line.decode().split() for line in block.text.split(b"\n", _LINES_TO_COMPARE)[:-1]]
    lines = [tokens for tokens in lines if tokens and not tokens[0].startswith("#")]
    if layout.format in WEIGHTED_FORMATS:
        lines = [tokens[:1] for tokens in lines]  # a comment may follow
    return bool(lines) and all(any(map(is_mark, tokens)) for tokens in lines)


def _with_blank_lines_filled(block: Block, layout: Layout, empty: EmptyRows) -> Block:
    """The parser passes over blank lines, so they get a token that stands for no id."""
    slot = layout.slots[0]
    nothing = {"slot:value": f"{slot}:0", "value:slot": f"0:{slot}", "libsvm": "qid:0"}
    nothing["libffm"] = f"{slot}:0:nan"
    lines = block.text.split(b"\n")
    for index, line in enumerate(lines[:-1]):
        if not line.strip() and empty.is_example(block.first_line + index):
            lines[index] = nothing[layout.format].encode()
    return Block(b"\n".join(lines), block.first_line)


def _fit_better(block: Block, fields: Sequence[Field], others: Sequence[Field]) -> bool:
    lines = block.text.lstrip().split(b"\n", 20)[:-1]
    sizes = Counter(len(split_groups(line.decode()) or ()) for line in lines)
    return sizes[len(fields)] > sizes[len(others)]


def _field(column: Column, layout: Layout, wanted: Sequence[str]) -> Field:
    if column.role == "slot":
        return Field(column.name, Kind.IDS, MAX_SLOT_VALUES if layout.ragged else 1)
    if column.role == "dense":
        return Field(column.name, Kind.DENSE, column.width)
    if column.role == "floats":
        return Field(column.name, Kind.FLOATS, MAX_SLOT_VALUES)
    return Field(column.name, Kind.TEXT if column.name in wanted else Kind.UNUSED)


def _features(parsed: Any, layout: Layout) -> dict[str, Any]:
    rows = parsed.lines.shape[0]
    ids, counts = as_array(parsed.ids), as_array(parsed.id_counts).reshape(rows, -1)
    features: dict[str, Any] = {"ids": Lists(ids, counts)}
    if not layout.ragged:
        features["ids"] = np.zeros(counts.shape, np.int64)
        features["ids"][counts > 0] = ids
    if layout.format in WEIGHTED_FORMATS:
        features["id_weights"] = Lists(as_array(parsed.id_weights), counts)
    if layout.dense:
        features["dense"] = as_array(parsed.dense).reshape(rows, -1)
    if layout.floats:
        float_counts = as_array(parsed.float_counts).reshape(rows, -1)
        features["floats"] = Lists(as_array(parsed.floats), float_counts)
    return features


def _cells(parsed: Any, layout: Layout, text: Array, names: Sequence[str], line: int) -> Cells:
    lines = as_array(parsed.lines).astype(np.int64) + line
    columns = columns_at(text, as_array(parsed.text_spans), names)
    return Cells(columns, lambda: lines, features=_features(parsed, layout))
