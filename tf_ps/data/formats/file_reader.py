"""Reads one file of any format into examples."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_ps.data.examples import Array, Examples
from tf_ps.data.formats.cells import Cells
from tf_ps.data.formats.delimited import read_delimited
from tf_ps.data.formats.kept_text import as_text
from tf_ps.data.formats.labels import Labels
from tf_ps.data.formats.slot_lines import read_slot_lines
from tf_ps.data.formats.structured.json_lines import is_json_lines, read_json_lines
from tf_ps.data.formats.structured.parquet import read_parquet, read_table
from tf_ps.data.formats.structured.tfrecord import read_tfrecords
from tf_ps.data.formats.structured.vowpal_wabbit import is_vowpal_wabbit, read_vowpal_wabbit
from tf_ps.data.formats.tabular import TabularFeatures
from tf_ps.data.io.byte_stream import is_parquet, open_chunks
from tf_ps.data.io.files import Source
from tf_ps.data.io.record_blocks import is_tfrecord, record_blocks
from tf_ps.data.io.text_blocks import first_lines, text_blocks
from tf_ps.data.layout import MAX_SLOT_VALUES, Layout, listing
from tf_ps.data.progress import BadLines, Progress


class FileReader:
    def __init__(
        self,
        layout: Layout,
        labels: bool,
        text: Sequence[str],
        pipe_command: str | None,
        skip_bad_lines: bool,
    ) -> None:
        if labels and layout.label is None:
            raise ValueError(
                "No label was found. Name it with --label; the candidates are "
                f"{listing([column.name for column in layout.columns])}."
            )
        names = [column.name for column in layout.columns]
        if isinstance(text, str) or not set(text) <= set(names):
            raise ValueError(
                f"`text` must be a list of columns ({listing(names)}), but is {text!r}."
            )
        self._layout, self.text = layout, tuple(text)
        self._pipe_command, self._skip = pipe_command, skip_bad_lines
        self._labels = layout.labels if labels else ()
        self._weight = layout.weight if labels else None
        features = layout.slots + layout.names("dense") + layout.floats
        weight = () if self._weight is None else (self._weight,)
        self._wanted = list(dict.fromkeys([*self._labels, *weight, *features, *text]))
        self._sequences = layout.sequences
        self._lengths = np.array([self._sequences.get(n, MAX_SLOT_VALUES) for n in layout.slots])

    def spec(self) -> dict[str, tf.TypeSpec]:
        spec = self._layout.feature_spec()
        if self.text:
            spec["text"] = tf.TensorSpec([None, len(self.text)], tf.string)
        if self._labels:
            spec["label"] = tf.TensorSpec([None, len(self._labels)], tf.float32)
        if self._weight is not None:
            spec["weight"] = tf.TensorSpec([None], tf.float32)
        return spec

    @contextlib.contextmanager
    def open(self, source: Source, progress: Progress) -> Iterator[Iterator[Examples]]:
        layout, wanted = self._layout, self._wanted
        # All who share a file meet its bad lines, and the first of them counts those.
        bad = BadLines(source.name, Progress() if source.share else progress, self._skip)
        if source.table is not None and (self._pipe_command or not layout.tabular):
            raise ValueError("A table in memory needs a table's layout, and no pipe command.")
        is_table = source.table is not None
        if is_table or (layout.tabular and self._pipe_command is None and is_parquet(source)):
            bad.unit = "row"
            tables = (read_table if is_table else read_parquet)(source, layout, wanted, progress)
            yield self._examples(tables, source, bad)
            return
        with open_chunks(source, self._pipe_command, progress) as chunks:
            yield self._examples(self._cells(chunks, bad), source, bad)

    def _cells(self, chunks: Iterator[bytes], bad: BadLines) -> Iterator[Cells]:
        """A table's layout reads every format that names its columns."""
        layout, wanted = self._layout, self._wanted
        start = next(chunks, b"")
        chunks = itertools.chain([start], chunks)
        is_damaged_record = layout.format == "tfrecord" and start[5:8] == bytes(3)
        is_records = layout.tabular and (is_tfrecord(start) or is_damaged_record)
        bad.unit = "converted " * bool(self._pipe_command) + ("record" if is_records else "line")
        if is_records:
            yield from read_tfrecords(record_blocks(chunks, bad), layout, wanted, bad)
            return
        blocks = text_blocks(chunks, layout.encoding, bad)
        if (first := next(blocks, None)) is None:
            return
        lines, blocks = first_lines(first, 20), itertools.chain([first], blocks)
        # Without a header, a table's first cells may look like anything.
        is_own_json = layout.format == "jsonl" and "".join(lines[:1]).lstrip().startswith("{")
        is_own_vw = layout.format == "vw" and any("|" in line for line in lines[:1])
        if not layout.tabular:
            yield from read_slot_lines(blocks, layout, wanted, bad)
        elif is_own_json or ((layout.header or len(wanted) > 1) and is_json_lines(lines)):
            yield from read_json_lines(blocks, layout, wanted, bad)
        elif is_own_vw or is_vowpal_wabbit(lines, needs_namespace=not layout.header):
            yield from read_vowpal_wabbit(blocks, layout, wanted, bad)
        else:
            yield from read_delimited(blocks, layout, wanted, bad, self.text)

    def _examples(
        self, blocks: Iterable[Cells], source: Source, bad: BadLines
    ) -> Iterator[Examples]:
        features, seen = TabularFeatures(self._layout), 0
        labels = [Labels(self._layout, name) for name in self._labels]
        for cells in filter(len, bad.refusing_after(blocks)):
            examples = Examples(self._parts(cells, cells.features or features(cells), labels))
            if cells.problems:
                lines = cells.lines()
                for row, problem in sorted(cells.problems.items()):
                    bad.report(lines[row], problem)
                examples = examples[np.delete(np.arange(len(examples)), list(cells.problems))]
            bad.settle(len(examples))
            if source.sharers > 1:
                first = (source.share - seen) % source.sharers
                seen += len(examples)
                examples = examples[np.arange(first, len(examples), source.sharers)]
            if len(examples):
                yield examples

    def _parts(
        self, cells: Cells, features: dict[str, Any], labels: Sequence[Labels]
    ) -> dict[str, Any]:
        parts = dict(features)
        if labels:
            parts["label"] = np.stack([each.of(cells) for each in labels], axis=1)
        if self._weight is not None:
            parts["weight"] = _weights(cells, self._weight)
        if self.text:
            texts = [as_text(self._layout, name, cells, features) for name in self.text]
            parts["text"] = np.stack(texts, axis=1)
        if self._sequences:
            for name in parts.keys() & {"ids", "id_weights"}:
                parts[name] = parts[name].last(self._lengths)
        return parts


def _weights(cells: Cells, name: str) -> Array:
    values = cells.single(name)
    weights = values.numbers(cells.style)
    values.refuse(
        np.flatnonzero(~(weights >= 0)),
        lambda row: f"is {'empty' if np.isnan(weights[row]) else 'negative'}, but it is the weight",
    )
    return weights
