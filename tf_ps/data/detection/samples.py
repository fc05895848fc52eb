"""The beginning of each file, in whatever form it has."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa

from tf_ps.data.formats.structured.fields import Row
from tf_ps.data.formats.structured.parquet import sample_parquet
from tf_ps.data.formats.structured.tfrecord import parse_record, sample_records
from tf_ps.data.io.byte_stream import is_parquet, open_chunks
from tf_ps.data.io.files import Source
from tf_ps.data.io.record_blocks import is_tfrecord, record_blocks
from tf_ps.data.io.text_blocks import MAX_LINE_BYTES, TOO_LONG, first_with_text, text_blocks
from tf_ps.data.layout import FORMATS, listing
from tf_ps.data.progress import BadLines, Progress, quote

SAMPLE_ROWS = 2000

_MOST_BYTES = 4 * MAX_LINE_BYTES
_OTHER_TEXT = {
    r"\[\s*[{\[]|\[\s*\n|\{\s*\n": "JSON that is not an object in each line. For an array of "
    "objects, use --pipe-command \"jq -c '.[]'\"",
    r"<(\?xml|!doctype|html|\w+[^>\n]*>\s*<)": "XML or HTML. Convert it with --pipe-command",
    r"(%.*\n\s*)*@relation\s": "ARFF. Convert it with --pipe-command",
}


@dataclass(frozen=True)
class Sample:
    """`format` is known for all but text. `problem` is that of the first line left out."""

    source: Source
    format: str | None = None
    text: str = ""
    table: pa.Table | pa.RecordBatch | None = None
    records: Sequence[Row] = ()
    problem: str | None = None

    @cached_property
    def lines(self) -> list[str]:
        return [line for line in self.text.split("\n") if line.strip()]

    def refuse_other_text(self) -> None:
        """Formats that would pass for a table, since they are full of commas."""
        for pattern, kind in _OTHER_TEXT.items():
            if re.match(pattern, self.text[:10_000].lstrip(), re.IGNORECASE):
                raise ValueError(f"{self.source.name} is in no known format: it is {kind}.")


def take_samples(
    sources: Sequence[Source], format: str | None, encoding: str | None, pipe_command: str | None
) -> Iterator[Sample]:
    """Of each file that is not empty. A lone line comes last, as it may be just a header."""
    lone = []
    for source in sources:
        sample = _sample(source, format, encoding, pipe_command)
        if sample and sample.format is None and "\n" not in sample.text.strip():
            lone.append(sample)
        elif sample:
            yield sample
    yield from lone


def _sample(
    source: Source, format: str | None, encoding: str | None, pipe_command: str | None
) -> Sample | None:
    if source.name.endswith(".pbtxt"):
        raise ValueError(f"{source.name} lists slots, and holds no data. Use --data-feed for it.")
    if source.table is not None:
        table = source.table.slice(0, SAMPLE_ROWS)
        return Sample(source, "arrow", table=table) if len(table) else None
    if pipe_command is None and is_parquet(source):
        batch = sample_parquet(source, SAMPLE_ROWS)
        return Sample(source, "parquet", table=batch) if batch else None
    # Bad lines are left for the reader to report, unless there is little else.
    bad = BadLines(source.name, Progress(), skip=True)
    with open_chunks(source, pipe_command, bad.progress) as chunks:
        start = next(chunks, b"")
        chunks = _first_chunks(itertools.chain([start], chunks))
        if format == "tfrecord" or is_tfrecord(start):
            return _records(source, chunks, bad)
        block = first_with_text(text_blocks(chunks, encoding, bad))
    problem = next(iter(bad.progress.problems), None)
    sample = Sample(source, text=block.text.decode() if block else "", problem=problem)
    if problem and (1 in bad.blanked or len(bad.blanked) > len(sample.lines)):
        if b"\0" not in start[:10_000] or TOO_LONG in problem:
            raise ValueError(problem)
        raise ValueError(
            f"{source.name} is in no known format: it is not text, and begins with "
            f"{quote(start[:12].decode('ascii', 'replace'))}. Convert it with --pipe-command. The "
            f"formats are {listing(FORMATS)}."
        )
    return sample if sample.text else None


def _first_chunks(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """The end of a line that is too long may be gigabytes away."""
    size = 0
    while size < _MOST_BYTES and (chunk := next(chunks, b"")):
        size += len(chunk)
        yield chunk


def _records(source: Source, chunks: Iterator[bytes], bad: BadLines) -> Sample | None:
    bad.unit = "record"
    records: list[bytes] = []
    for block in record_blocks(chunks, bad):
        records += block.records(SAMPLE_ROWS - len(records))
        if len(records) == SAMPLE_ROWS or sum(map(len, records)) > MAX_LINE_BYTES:
            break
    if rows := sample_records(records):
        return Sample(source, "tfrecord", records=rows)
    try:
        for record in records:
            parse_record(record)
    except ValueError as error:
        raise ValueError(f"{source.name}, record 1: {error}. See --pipe-command.") from None
    if bad.progress.problems:
        raise ValueError(bad.progress.problems[0])
    return None
