"""Reads a CSV or TSV file under a layout, whatever its delimiter and its order of columns."""

import itertools
from collections.abc import Iterator, Sequence

from tf_ps.data.cells import Cells
from tf_ps.data.dialect import Sample, take_sample
from tf_ps.data.layout import Layout, listing
from tf_ps.data.names import Header, plain
from tf_ps.data.numbers import NumberStyle, find_decimal_mark
from tf_ps.data.plain_rows import PlainRows
from tf_ps.data.progress import BadLines
from tf_ps.data.records import Records
from tf_ps.data.spellings import warn_if_respelled, warn_of_total_row
from tf_ps.data.text_blocks import Block, first_with_text

_ROWS_ABOVE_HEADER = 50
_ROWS_FOR_DECIMAL_MARK = 500


def read_delimited(
    blocks: Iterator[Block], layout: Layout, wanted: Sequence[str], bad: BadLines
) -> Iterator[Cells]:
    if (first := first_with_text(blocks)) is None:
        return
    sample = take_sample(
        first.text.decode(),
        layout.delimiter,
        layout.quotes,
        lambda sample: _find_header(sample, wanted) is not None,
        _ROWS_FOR_DECIMAL_MARK,
    )
    if not sample.rows:
        yield from read_delimited(blocks, layout, wanted, bad)
        return

    header = _find_header(sample, wanted)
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
    for column in layout.columns:
        if column.form is not None and column.role == "slot":
            cells = [row[positions[column.name]] for row in rows]
            warn_if_respelled(column.name, column.form, cells, bad.file)

    numeric = [c for c in layout.columns if c.role in ("dense", "floats", "weight")]
    numbers = (
        value
        for column in numeric
        if column.name in positions
        for row in rows
        for value in row[positions[column.name]].split(layout.separator)
    )
    # Criteo's numbers are whole, so 1.234 may be a thousand there too.
    doubt_points = sample.delimiter == ";" or layout.format == "criteo"
    style = NumberStyle(layout.decimal or find_decimal_mark(numbers), doubt_points)
    skipped = sample.rows[above - 1].last_line if above else 0
    *lines_above, rest = first.text.split(b"\n", skipped)
    header_line = None if header is None else lines_above[-1] + b"\n"
    records = Records(
        sample.delimiter,
        layout.quotes,
        width,
        None if header is None else names,
        positions,
        frozenset(c.name for c in numeric if c.role != "floats" and c.width == 1),
        style,
        bad,
        PlainRows(layout, positions, sample.delimiter, width, style, header_line),
    )
    data = itertools.chain([Block(rest, first.first_line + skipped)], blocks)
    yield from records.read(warn_of_total_row(data, bad.file))


def _find_header(sample: Sample, wanted: Sequence[str]) -> int | None:
    names = set(map(plain, wanted))
    for index, row in enumerate(sample.rows[:_ROWS_ABOVE_HEADER]):
        if len(row.cells) >= len(names) and names <= set(map(plain, row.cells)):
            return index
    return None


def _names_by_position(layout: Layout, wanted: Sequence[str], width: int, file: str) -> list[str]:
    names = [column.name for column in layout.columns]
    if layout.label is not None and width == len(names) - 1:
        if layout.label in wanted:
            raise ValueError(
                f"{file} has {width} fields, one fewer than expected ({listing(names)}), so it "
                "seems to have no labels. Training and validation need them."
            )
        names.remove(layout.label)
    return names
