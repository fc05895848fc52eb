"""Reads JSON Lines: an object in each line. The "id" within "user" is the column "user.id".

pyarrow does the work once it is told each column's type. It cannot name a line, nor read a column
that has numbers and strings, so a block that it refuses goes to Python's slower `json` module.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from tf_ps.data.examples import Array
from tf_ps.data.formats.cells import Cells, is_list
from tf_ps.data.formats.structured.fields import FIRST_ROWS, LATER_ROWS, Fields, Row, split_lone
from tf_ps.data.io.python_values import EXACT_IN_FLOAT
from tf_ps.data.io.text_blocks import Block, first_lines
from tf_ps.data.layout import Layout
from tf_ps.data.progress import BadLines

KeyPath = tuple[str, ...]


def is_json_lines(lines: Sequence[str]) -> bool:
    """Whether most of a file's first lines are objects. A table's header never is one."""
    objects = len(sample_rows(line for line in lines[:5] if line.lstrip().startswith("{")))
    return objects > 0 and 2 * objects >= len(lines[:5]) + (not lines[0].lstrip().startswith("{"))


def sample_rows(lines: Iterable[str], paths: dict[str, KeyPath] | None = None) -> list[Row]:
    """Without the bad lines, and without the objects whose members are columns."""
    rows, objects = [], set[str]()
    for line in lines:
        try:
            rows.append(row := _parse(line, {} if paths is None else paths))
        except ValueError:
            continue
        objects.update(key for key, value in row.items() if type(value) is dict)
    objects -= {key for row in rows for key in objects & row.keys() if not _is_object(row[key])}
    return (
        [{key: row[key] for key in row if key not in objects} for row in rows] if objects else rows
    )


def read_json_lines(
    blocks: Iterable[Block], layout: Layout, wanted: Sequence[str], bad: BadLines
) -> Iterator[Cells]:
    reader = None
    for block in blocks:
        if block.text.isspace():
            continue
        reader = reader or _Reader(block, layout, wanted, bad)
        yield reader.read(block)
    if reader:
        reader.fields.finish()


class _Reader:
    def __init__(self, first: Block, layout: Layout, wanted: Sequence[str], bad: BadLines) -> None:
        self._layout, self._bad = layout, bad
        self._paths: dict[str, KeyPath] = {}
        rows = sample_rows(first_lines(first, FIRST_ROWS), self._paths)
        self.fields = Fields(layout, wanted, {key for row in rows for key in row}, bad)
        self.fields.notice(key for row in rows for key in row)
        self._types = dict.fromkeys(wanted, pa.null())
        self._learn(self.fields.from_rows(rows)[0])

    def read(self, block: Block) -> Cells:
        rows = sample_rows(first_lines(block, LATER_ROWS))
        self.fields.notice({key for row in rows for key in row if row[key] is not None})
        return self._read_quickly(block) or self._read_carefully(block)

    def _learn(self, columns: dict[str, pa.Array]) -> None:
        self._types |= {name: each.type for name, each in columns.items() if each.type != pa.null()}
        # pyarrow refuses a value where it expects null, so one in a new place is not overlooked.
        leaves = {
            path: pa.null() for key in self.fields.keys.values() for path in [(key,), _split(key)]
        }
        leaves |= {self._path(name): kind for name, kind in self._types.items()}
        self._schema = _schema(leaves)

    def _path(self, name: str) -> KeyPath:
        key = self.fields.keys[name]
        return self._paths.get(key, (key,))

    def _read_quickly(self, block: Block) -> Cells | None:
        numbers = _object_lines(block)
        if numbers is None or self._schema is None:
            return None
        try:
            table = pyarrow.json.read_json(
                pa.BufferReader(block.text),
                pyarrow.json.ReadOptions(use_threads=False, block_size=len(block.text) + 1),
                pyarrow.json.ParseOptions(self._schema, unexpected_field_behavior="ignore"),
            )
        except pa.ArrowException:
            return None
        if table.num_rows != len(numbers):
            return None
        columns = {}
        for name in self._types:
            top, *inner = self._path(name)
            chunks = table.column(top)
            column = chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()
            columns[name] = pc.struct_field(column, inner) if inner else column
            if self._layout.column(name).role != "dense" and _may_be_rounded(columns[name]):
                return None
        return self.fields.cells(columns, numbers, {})

    def _read_carefully(self, block: Block) -> Cells:
        rows, numbers = [], []
        for number, line in enumerate(block.text.decode().split("\n"), block.first_line):
            try:
                if line.strip():
                    rows.append(_parse(line, self._paths))
                    numbers.append(number)
            except ValueError as error:
                self._bad.report(number, str(error))
        columns, problems = self.fields.from_rows(rows)
        self._learn(columns)
        for name, key in self.fields.keys.items():
            if is_list(columns[name].type):
                lone = np.array([type(row.get(key)) is str for row in rows])
                column, separator = self._layout.column(name), self._layout.separator
                columns[name] = split_lone(column, separator, columns[name], lone)
        return self.fields.cells(columns, np.array(numbers), problems)


def _parse(line: str, paths: dict[str, KeyPath]) -> Row:
    """Notes in `paths` where it found the members of inner objects."""
    try:
        row = json.loads(line)
        if type(row) is not dict:
            raise ValueError('it is JSON, but not an object such as {"click": 1}')
        if dict in map(type, row.values()):
            row = dict(_members(row, (), paths))
    except json.JSONDecodeError as error:
        reason = error.msg.removesuffix(" at").lower()
        raise ValueError(
            f"it is not one JSON object: {reason} at character {error.colno}"
        ) from None
    except RecursionError:
        raise ValueError("its objects or lists are nested too deeply") from None
    return row


def _members(row: Row, above: KeyPath, paths: dict[str, KeyPath]) -> Iterator[tuple[str, Any]]:
    for key, value in row.items():
        name = ".".join(path := (*above, key))
        if above:
            paths[name] = path
        yield name, value
        if type(value) is dict:
            yield from _members(value, path, paths)


def _is_object(value: object) -> bool:
    return value is None or type(value) is dict


def _split(key: str) -> KeyPath:
    return tuple(key.split("."))


def _schema(leaves: dict[KeyPath, pa.DataType]) -> pa.Schema | None:
    """None if one of the columns would lie within another."""
    tree: dict[str, Any] = {}
    for path, kind in sorted(leaves.items(), key=lambda leaf: len(leaf[0])):
        branch = tree
        for key in path[:-1]:
            if not isinstance(branch := branch.setdefault(key, {}), dict):
                return None
        branch[path[-1]] = kind

    def fields(branch: dict[str, Any]) -> dict[str, pa.DataType]:
        return {k: pa.struct(fields(v)) if isinstance(v, dict) else v for k, v in branch.items()}

    return pa.schema(fields(tree))


def _object_lines(block: Block) -> Array | None:
    """The numbers of the lines that are not empty, if they all begin an object."""
    text = np.frombuffer(block.text, np.uint8)
    firsts = np.append(text[0], text[np.flatnonzero(text[:-1] == ord("\n")) + 1])
    filled = np.flatnonzero(firsts != ord("\n"))
    return filled + block.first_line if (firsts[filled] == ord("{")).all() else None


def _may_be_rounded(column: pa.Array) -> bool:
    """A long id among numbers with fractions would lose digits."""
    values = column.flatten() if is_list(column.type) else column
    return values.type == pa.float64() and (pc.max(pc.abs(values)).as_py() or 0) >= EXACT_IN_FLOAT
