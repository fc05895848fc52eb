"""Reads one file of any format into examples."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from tf_ps.data.examples import Array, Examples
from tf_ps.data.formats.cells import Cells
from tf_ps.data.formats.delimited import read_delimited
from tf_ps.data.formats.labels import Labels
from tf_ps.data.formats.parquet import read_parquet
from tf_ps.data.formats.slot_lines import read_slot_lines
from tf_ps.data.formats.tabular import TabularFeatures
from tf_ps.data.io.byte_stream import is_parquet, open_chunks
from tf_ps.data.io.files import Source
from tf_ps.data.io.text_blocks import text_blocks
from tf_ps.data.layout import Layout, listing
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
        spare = layout.names("id") + layout.names("ignored")
        if isinstance(text, str) or not set(text) <= set(spare):
            raise ValueError(
                f"`text` must be a list of id or ignored columns ({listing(spare) or 'none here'})"
                f", but is {text!r}."
            )
        self._layout, self._text = layout, tuple(text)
        self._pipe_command, self._skip = pipe_command, skip_bad_lines
        self._label = layout.label if labels else None
        self._weight = layout.weight if labels else None
        features = layout.slots + layout.names("dense") + layout.floats
        self._wanted = [name for name in (self._label, self._weight) if name is not None]
        self._wanted += dict.fromkeys([*features, *text])

    def spec(self) -> dict[str, tf.TypeSpec]:
        spec = self._layout.feature_spec()
        if self._text:
            spec["text"] = tf.TensorSpec([None, len(self._text)], tf.string)
        if self._label is not None:
            spec["label"] = tf.TensorSpec([None, 1], tf.float32)
        if self._weight is not None:
            spec["weight"] = tf.TensorSpec([None], tf.float32)
        return spec

    @contextlib.contextmanager
    def open(self, source: Source, progress: Progress) -> Iterator[Iterator[Examples]]:
        layout, wanted = self._layout, self._wanted
        # All who share a file meet its bad lines, and the first of them counts those.
        bad = BadLines(source.name, Progress() if source.share else progress, self._skip)
        if layout.tabular and self._pipe_command is None and is_parquet(source):
            bad.unit = "row"
            tables = read_parquet(source, layout, wanted, progress)
            yield self._examples(tables, source, bad)
            return
        with open_chunks(source, self._pipe_command, progress) as chunks:
            if self._pipe_command is not None:
                bad.unit = "converted line"
            blocks = text_blocks(chunks, layout.encoding, bad)
            split = read_delimited if layout.tabular else read_slot_lines
            yield self._examples(split(blocks, layout, wanted, bad), source, bad)

    def _examples(
        self, blocks: Iterable[Cells], source: Source, bad: BadLines
    ) -> Iterator[Examples]:
        features, labels, seen = TabularFeatures(self._layout), Labels(self._layout), 0
        for cells in filter(len, blocks):
            parts = cells.features or features(cells)
            if self._label is not None:
                parts["label"] = cells.single(self._label).parsed(labels.parse)[:, None]
            if self._weight is not None:
                parts["weight"] = _weights(cells, self._weight)
            if self._text:
                texts = [cells.single(name).text() for name in self._text]
                parts["text"] = np.stack([t.to_numpy(zero_copy_only=False) for t in texts], axis=1)
            examples = Examples(parts)
            if cells.problems:
                lines = cells.lines()
                for row, problem in sorted(cells.problems.items()):
                    bad.report(lines[row], problem)
                examples = examples[np.delete(np.arange(len(examples)), list(cells.problems))]
            if source.sharers > 1:
                first = (source.share - seen) % source.sharers
                seen += len(examples)
                examples = examples[np.arange(first, len(examples), source.sharers)]
            if len(examples):
                yield examples


def _weights(cells: Cells, name: str) -> Array:
    values = cells.single(name)
    weights = values.numbers(cells.style)
    values.refuse(
        np.flatnonzero(~(weights >= 0)),
        lambda row: f"is {'empty' if np.isnan(weights[row]) else 'negative'}, but it is the weight",
    )
    return weights
