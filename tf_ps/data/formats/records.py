"""Splits blocks of CSV or TSV text into columns.

pyarrow does the work. It cannot name a line, and it accepts a stray quotation mark that swallows
rows, so a block with anything unusual in it goes to Python's slower `csv` module.
"""

import csv
import io
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from tf_ps.data.formats.cells import Cells
from tf_ps.data.formats.dialect import csv_reader, filled
from tf_ps.data.formats.empty_rows import EmptyRows
from tf_ps.data.formats.numbers import MISSING, NumberStyle
from tf_ps.data.io.text_blocks import MAX_LINE_BYTES, Block
from tf_ps.data.progress import BadLines

_QUOTE_ADVICE = "If quotation marks are ordinary characters here, use --no-quotes"


@dataclass(frozen=True)
class Records:
    """Splits the rows of one file. `positions` are those of the columns to keep."""

    delimiter: str
    quotes: bool
    width: int
    header: Sequence[str] | None
    positions: dict[str, int]
    numeric: frozenset[str]
    style: NumberStyle
    bad: BadLines
    empty: EmptyRows
    short_cut: Callable[[Block], Cells | None]

    def read(self, blocks: Iterable[Block]) -> Iterator[Cells]:
        unfinished = None
        for block in blocks:
            if unfinished is not None:
                block = Block(unfinished.text + block.text, unfinished.first_line)
            cells, unfinished = self.short_cut(block) or self._split_quickly(block), None
            if cells is None:
                cells, unfinished = self._split_carefully(block, is_last=False)
            yield cells
        if unfinished is not None:
            yield self._split_carefully(unfinished, is_last=True)[0]

    def _split_quickly(self, block: Block) -> Cells | None:
        quoted = self.quotes and b'"' in block.text
        if quoted and not _quotes_are_regular(block.text, self.delimiter):
            return None
        # Whole numbers mean the same under either decimal mark.
        doubtful = self.style.mark is None and self.style.doubt_points
        for number_type in (pa.int64() if doubtful else pa.float32(), pa.string()):
            try:
                columns = self._arrow_columns(block.text, quoted, number_type)
            except pa.ArrowInvalid:
                continue
            if _may_have_blank_row(columns.values()) or self._may_repeat_header(columns):
                return None
            return Cells(columns, lambda: self._split_carefully(block, True)[0].lines(), self.style)
        return None

    def _arrow_columns(
        self, text: bytes, quoted: bool, numbers: pa.DataType
    ) -> dict[str, pa.Array]:
        types = {
            str(position): numbers if name in self.numeric else pa.string()
            for name, position in self.positions.items()
        }
        table = pyarrow.csv.read_csv(
            pa.BufferReader(text),
            pyarrow.csv.ReadOptions(
                use_threads=False,
                block_size=len(text) + 1,
                column_names=[str(position) for position in range(self.width)],
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self.delimiter,
                quote_char=quoted and '"',
                newlines_in_values=quoted,
                ignore_empty_lines=self.width > 1,
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False,
                column_types=types,
                include_columns=list(types),
                null_values=MISSING,
                decimal_point=self.style.mark or ".",
            ),
        )
        arrays = [c.chunk(0) if c.num_chunks == 1 else c.combine_chunks() for c in table.columns]
        return dict(zip(self.positions, arrays, strict=True))

    def _may_repeat_header(self, columns: dict[str, pa.Array]) -> bool:
        name = next(name for name in columns if name not in self.numeric)
        if self.header is None:
            return False
        return bool(pc.any(pc.equal(columns[name], self.header[self.positions[name]])).as_py())

    def _split_carefully(self, block: Block, is_last: bool) -> tuple[Cells, Block | None]:
        """Also returns the record, if any, whose quoted cell goes on in the next block."""
        lines = io.StringIO(block.text.decode()).readlines()
        rows, numbers = [], []
        unfinished = None
        for index, row, problem in self._records(lines, block.first_line):
            if problem is None:
                rows.append(row)
                numbers.append(block.first_line + index)
                continue
            if row is None and not is_last:
                rest = "".join(lines[index:]).encode()
                if len(rest) <= MAX_LINE_BYTES:
                    unfinished = Block(rest, block.first_line + index)
                    break
            self.bad.report(block.first_line + index, problem)
        columns = {
            name: pa.array([row[position] for row in rows if row], pa.string())
            for name, position in self.positions.items()
        }
        return Cells(columns, lambda: numbers, self.style), unfinished

    def _records(
        self, lines: list[str], first_line: int
    ) -> Iterator[tuple[int, list[str] | None, str | None]]:
        """(first line, cells, problem). The cells are None if the lines end within a quoted cell.

        After a problem it goes on at the record's second line, which a stray quote may have taken.
        """
        index = 0
        while index < len(lines):
            start = index
            rest = map(lines.__getitem__, itertools.count(start))
            reader = csv_reader(rest, self.delimiter, self.quotes, strict=True)
            try:
                for row in (cells or [""] for cells in reader):
                    if self._is_record(row, first_line + index):
                        if len(row) != self.width:
                            yield index, row, self._wrong_width(row)
                            break
                        yield index, row, None
                    index = start + reader.line_num
            except IndexError:
                if index < len(lines):
                    yield index, None, f"a quotation mark is never closed. {_QUOTE_ADVICE}"
            except csv.Error:
                yield index, [], f"a quoted cell is not closed at its end. {_QUOTE_ADVICE}"
            index += 1

    def _is_record(self, row: list[str], line: int) -> bool:
        if any(map(str.strip, row)):
            return row != self.header  # joined files repeat it
        if len(row) == 1 < self.width:
            return False
        return self.empty.is_example(line, len(row) == self.width)

    def _wrong_width(self, row: list[str]) -> str:
        problem = f"expected {self.width} fields, found {len(row)}"
        if len(row) > self.width and filled(row[self.width :]) and self.quotes:
            problem += f". A cell that holds {self.delimiter!r} must be in quotes"
        return problem


def _quotes_are_regular(text: bytes, delimiter: str) -> bool:
    """Whether each pair of quotes encloses a whole cell, or is next to another pair."""
    characters = np.frombuffer(text, np.uint8)
    quotes = np.flatnonzero(characters == ord('"'))
    if len(quotes) % 2:
        return False
    # Index -1 is the final line feed, which suits a quote at the very start.
    outside = np.concatenate([characters[quotes[::2] - 1], characters[quotes[1::2] + 1]])
    return bool(np.isin(outside, list(f'{delimiter}\n"'.encode())).all())


def _may_have_blank_row(columns: Iterable[pa.Array]) -> bool:
    blank = None
    for column in columns:
        empty = column.is_null()
        if column.type == pa.string():
            empty = pc.equal(pc.utf8_trim_whitespace(column), "")
        blank = empty if blank is None else pc.and_(blank, empty)
        if not pc.any(blank).as_py():
            return False
    return True
