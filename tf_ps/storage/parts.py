"""Parquet files of rows, written and read a block at a time."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tf_ps.config.table_settings import TableSettings
from tf_ps.errors import TableError
from tf_ps.protos.tf_ps_pb2 import Part
from tf_ps.storage import files, records
from tf_ps.storage.files import StorageOptions
from tf_ps.storage.filesystem import resolve
from tf_ps.storage.folder import Folder
from tf_ps.storage.manifest import Manifest
from tf_ps.storage.records import Records


def _schema(settings: TableSettings, with_state: bool, with_stamps: bool) -> pa.Schema:
    empty = np.zeros(0, records.record_type(settings, with_state, with_stamps))
    schema = records.to_arrow(empty, with_state).schema
    return pa.schema(field.with_nullable(False) for field in schema)


def write(
    path: str,
    blocks: Iterable[Records],
    settings: TableSettings,
    with_state: bool,
    options: StorageOptions,
    with_stamps: bool = False,
) -> Part:
    schema, rows = _schema(settings, with_state, with_stamps), 0
    with files.create(path, options) as file, _writer(file, schema) as writer:
        for block in filter(len, blocks):
            columns = records.to_arrow(block, with_state).columns
            writer.write_table(pa.table(columns, schema=schema))
            rows += len(block)
    return Part(path=path, rows=rows, bytes=file.size, sha256=file.sha256)


def verify(
    part: Part,
    settings: TableSettings,
    with_state: bool,
    options: StorageOptions,
    with_stamps: bool = False,
) -> None:
    files.verify(part.path, part.bytes, part.sha256, options)
    filesystem, inside = resolve(part.path, options)
    with filesystem.open_input_file(inside) as file:
        try:
            parquet = pq.ParquetFile(file)
        except pa.ArrowInvalid:
            raise TableError(f"{part.path} is not a Parquet file.") from None
        found = {field.name: field.type for field in parquet.schema_arrow}
        if parquet.metadata.num_rows != part.rows or any(
            found.get(field.name) != field.type
            for field in _schema(settings, with_state, with_stamps)
        ):
            raise TableError(f"{part.path} does not have the rows and columns of its manifest.")


def read(
    path: str,
    settings: TableSettings,
    with_state: bool,
    options: StorageOptions,
    with_stamps: bool = False,
) -> Iterator[Records]:
    dtype = records.record_type(settings, with_state, with_stamps)
    columns = records.column_names(dtype, with_state)
    filesystem, inside = resolve(path, options)
    with filesystem.open_input_file(inside) as file:
        parquet = pq.ParquetFile(file)
        # A group at a time: iter_batches() holds on to what it has read.
        for group in range(parquet.num_row_groups):
            table = parquet.read_row_group(group, columns, use_threads=False)
            for batch in table.to_batches(records.BLOCK_BYTES // dtype.itemsize * 2):
                if len(batch):
                    yield records.from_arrow(batch, dtype)


def read_all(folder: Folder, manifest: Manifest) -> Iterator[Records]:
    """Without the optimisers' state. Each part is verified first."""
    for file in manifest.parts:
        path = folder.file(file.name)
        part = Part(path=path, rows=file.rows, bytes=file.bytes, sha256=file.sha256)
        verify(part, manifest.settings, False, folder.options)
        yield from read(path, manifest.settings, False, folder.options)


def rewrite(
    source: str, path: str, edit: Callable[[pa.Table], pa.Table], options: StorageOptions
) -> Part:
    """Copies a part through `edit`, a group of rows at a time, with whatever columns it has."""
    (filesystem, inside), rows = resolve(source, options), 0
    with filesystem.open_input_file(inside) as old, files.create(path, options) as file:
        parquet = pq.ParquetFile(old)
        with _writer(file, parquet.schema_arrow) as writer:
            for group in range(parquet.num_row_groups):
                if len(edited := edit(parquet.read_row_group(group, use_threads=False))):
                    writer.write_table(edited)
                    rows += len(edited)
    return Part(path=path, rows=rows, bytes=file.size, sha256=file.sha256)


def _writer(file: files.DigestingWriter, schema: pa.Schema) -> pq.ParquetWriter:
    # Snappy skips weights quickly, and removes the zeros that stand for what a row has not earned.
    layout = {"compression": "snappy", "use_dictionary": False, "write_statistics": False}
    return pq.ParquetWriter(file, schema, write_batch_size=8192, **layout)
