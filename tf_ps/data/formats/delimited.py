"""Reads a CSV or TSV file under a layout, whatever its delimiter and its order of columns."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import pyarrow as pa

from tf_ps.data.formats.cells import Cells, split_cells
from tf_ps.data.formats.dialect import DELIMITERS, FOR_COLONS, Sample, filled, take_sample
from tf_ps.data.formats.empty_rows import EmptyRows
from tf_ps.data.formats.names import Header, plain
from tf_ps.data.formats.numbers import NumberStyle, find_decimal_mark
from tf_ps.data.formats.plain_rows import PlainRows
from tf_ps.data.formats.records import Records
from tf_ps.data.formats.spellings import (
    warn_if_listed_otherwise,
    warn_if_respelled,
    warn_of_total_row,
)
from tf_ps.data.io.text_blocks import Block
from tf_ps.data.layout import Column, Layout, check_column_count, listing
from tf_ps.data.progress import BadLines

_ROWS_ABOVE_HEADER = 50
_ROWS_FOR_DECIMAL_MARK = 500


def read_delimited(
    blocks: Iterator[Block],
    layout: Layout,
    wanted: Sequence[str],
    bad: BadLines,
    text: Sequence[str] = (),
) -> Iterator[Cells]:
    """Those of the `wanted` columns that are named in `text` keep their spelling."""
    unlabelled = layout.label not in wanted
    for first in blocks:
        sample = _sample(first, layout, wanted, keep_blank=False)
        if not sample.rows and unlabelled and not layout.header:
            sample = _sample(first, layout, wanted, keep_blank=True)
        if sample.rows:
            break
    else:
        return

    check_column_count(sample.width, bad.file)
    header = _find_header(sample, layout, wanted)
    if header is None and layout.header:
        header = sample.header()
    if header is None:
        names = _names_by_position(layout, wanted, sample.width, bad.file)
        above, width = sample.titles(layout.format == "criteo"), len(names)
        width += sample.width == width + 1 and sample.ends_with_delimiter()
    else:
        names = sample.rows[header].cells
        above, width = header + 1, sample.width_below(header)
    positions = Header(names, bad.file).positions(wanted)

    rows = [row.cells for row in sample.rows[above:] if len(row.cells) == width]
    empty = EmptyRows(bad, unlabelled, _all_have_labels(rows, names, layout))
    for column in layout.columns:
        if column.form is not None and column.role == "slot":
            cells = [row[positions[column.name]] for row in rows]
            warn_if_respelled(column.name, column.form, cells, bad.file)
        if column.multi_value and column.name in positions:
            cells = [row[positions[column.name]].strip() for row in rows]
            warn_if_listed_otherwise(column, layout.separator, cells, bad.file)

    numeric = [c for c in layout.columns if c.role in ("dense", "floats", "weight")]
    numeric_labels = [c for c in layout.columns if c.task != "binary" or c.threshold is not None]
    numbers = (
        value
        for column in numeric + numeric_labels
        if column.name in positions
        for value in _values([row[positions[column.name]] for row in rows], column, layout)
    )
    # Criteo's numbers are whole, so 1.234 may be a thousand there too.
    doubt_points = sample.delimiter == ";" or layout.format == "criteo"
    style = NumberStyle(layout.decimal or find_decimal_mark(numbers), doubt_points)
    skipped = sample.rows[above - 1].last_line if above else 0
    *lines_above, rest = first.text.split(b"\n", skipped)
    header_line = None if header is None else lines_above[-1] + b"\n"
    data: Iterator[Block] = itertools.chain([Block(rest, first.first_line + skipped)], blocks)
    delimiter = sample.delimiter
    if delimiter == "::":
        delimiter, layout = FOR_COLONS, dataclasses.replace(layout, quotes=False)
        data = (Block(each.replace(b"::", FOR_COLONS.encode()), line) for each, line in data)
        header_line = header_line and header_line.replace(b"::", FOR_COLONS.encode())
    records = Records(
        delimiter,
        layout.quotes,
        width,
        # A lone column's name may well be one of its values.
        None if header is None or (width == 1 and unlabelled) else names,
        positions,
        frozenset(c.name for c in numeric if _is_one_number(c)) - {*text},
        style,
        bad,
        empty,
        PlainRows(layout, positions, text, delimiter, width, style, header_line),
    )
    yield from records.read(warn_of_total_row(data, bad.file))


def _is_one_number(column: Column) -> bool:
    return column.role != "floats" and column.width == 1 and column.separator is None


def _sample(block: Block, layout: Layout, wanted: Sequence[str], keep_blank: bool) -> Sample:
    return take_sample(
        block.text.decode(),
        layout.delimiter,
        layout.quotes,
        lambda sample: _find_header(sample, layout, wanted) is not None,
        _ROWS_FOR_DECIMAL_MARK,
        keep_blank,
        # The values of a lone column may hold colons.
        DELIMITERS if len(wanted) > 1 else DELIMITERS[:-1],
    )


def _values(cells: list[str], column: Column, layout: Layout) -> list[str]:
    if column.separator is None:
        return [value for cell in cells for value in cell.split(layout.separator)]
    lists = split_cells(pa.array(cells, pa.string()), column.separator, column.brackets)
    return lists.flatten().to_pylist()


def _all_have_labels(rows: Sequence[Sequence[str]], names: Sequence[str], layout: Layout) -> bool:
    found = [i for i, name in enumerate(names) if plain(name) == plain(layout.label or "")]
    if layout.label is None or not found or not rows:
        return False
    return all(filled(row[found[0] : found[0] + 1]) for row in rows)


def _find_header(sample: Sample, layout: Layout, wanted: Sequence[str]) -> int | None:
    names = set(map(plain, wanted))
    # Nothing tells a title from a value of a lone column.
    may_have_titles = layout.header or sample.width > 1
    for index, row in enumerate(sample.rows[: _ROWS_ABOVE_HEADER if may_have_titles else 1]):
        if len(row.cells) >= len(names) and names <= set(map(plain, row.cells)):
            return index
    return None


def _names_by_position(layout: Layout, wanted: Sequence[str], width: int, file: str) -> list[str]:
    names = [column.name for column in layout.columns]
    if layout.labels and width == len(names) - len(layout.labels):
        if layout.label in wanted:
            fewer = "one" if len(layout.labels) == 1 else len(layout.labels)
            raise ValueError(
                f"{file} has {width} fields, {fewer} fewer than expected ({listing(names)}), "
                "so it seems to have no labels. Training and validation need them."
            )
        return [name for name in names if name not in layout.labels]
    return names
