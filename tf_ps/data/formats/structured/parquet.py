"""Reads a Parquet file, or an Arrow table in memory, a few rows at a time."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import pyarrow as pa
import pyarrow.parquet

from tf_ps.data.formats.cells import Cells, is_list
from tf_ps.data.formats.names import Header
from tf_ps.data.formats.numbers import NumberStyle
from tf_ps.data.io.byte_stream import CHUNK_BYTES, naming_errors
from tf_ps.data.io.files import Source
from tf_ps.data.layout import Layout
from tf_ps.data.progress import Progress, quote

_BLOCK_ROWS = 8192


def read_parquet(
    source: Source, layout: Layout, wanted: Sequence[str], progress: Progress
) -> Iterator[Cells]:
    with naming_errors(source), source.filesystem.open_input_file(source.path) as stream:
        file = _open(stream)
        stored = _stored_names(file.schema_arrow, layout, wanted, source.name)
        batches = file.iter_batches(_BLOCK_ROWS, columns=[*stored.values()], use_threads=False)
        yield from _cells(batches, stored, file.metadata.num_rows, source, layout, progress)


def read_table(
    source: Source, layout: Layout, wanted: Sequence[str], progress: Progress
) -> Iterator[Cells]:
    table: pa.Table = source.table
    stored = _stored_names(table.schema, layout, wanted, source.name)
    table = table.select([*stored.values()])
    batches = (
        batch
        for start in range(0, len(table), _BLOCK_ROWS)
        for batch in table.slice(start, _BLOCK_ROWS).combine_chunks().to_batches()
    )
    return _cells(batches, stored, len(table), source, layout, progress)


def _stored_names(
    schema: pa.Schema, layout: Layout, wanted: Sequence[str], file: str
) -> dict[str, str]:
    positions = Header(schema.names, file).positions(wanted)
    fields = {name: schema.field(i) for name, i in positions.items()}
    _check_types(fields, layout, file)
    return {name: field.name for name, field in fields.items()}


def _cells(
    batches: Iterable[pa.RecordBatch],
    stored: dict[str, str],
    all_rows: int,
    source: Source,
    layout: Layout,
    progress: Progress,
) -> Iterator[Cells]:
    rows = counted = 0
    for batch in batches:
        numbers = partial(range, rows + 1, rows + len(batch) + 1)
        rows += len(batch)
        position = source.size * rows // all_rows
        progress.bytes_read += position - counted
        counted = position
        columns = {name: batch.column(stored_name) for name, stored_name in stored.items()}
        yield Cells(columns, numbers, NumberStyle(layout.decimal))
    progress.bytes_read += source.size - counted


def sample_parquet(source: Source, rows: int) -> pa.RecordBatch | None:
    with naming_errors(source), source.filesystem.open_input_file(source.path) as stream:
        return next(_open(stream).iter_batches(rows, use_threads=False), None)


def is_readable(kind: pa.DataType) -> bool:
    return not pa.types.is_nested(kind.value_type if is_list(kind) else kind)


def _open(stream: pa.NativeFile) -> pyarrow.parquet.ParquetFile:
    # By default pyarrow loads whole row groups, and keeps all that it has read.
    return pyarrow.parquet.ParquetFile(stream, buffer_size=CHUNK_BYTES // 4, pre_buffer=False)


def _check_types(fields: dict[str, pa.Field], layout: Layout, file: str) -> None:
    several = {c.name for c in layout.columns if c.multi_value or c.width > 1 or c.role == "floats"}
    several.update(layout.names("ignored"))
    for name, field in fields.items():
        if not is_readable(field.type) or (is_list(field.type) and name not in several):
            raise ValueError(
                f"{file}: column {quote(name)} has the type {field.type}, but must hold "
                f"{'a list of plain values' if name in several else 'one plain value'} in each "
                "row. Convert it, or name it with --ignore."
            )
