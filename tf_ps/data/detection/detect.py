"""Works out a layout from the beginning of the files."""

import itertools
import posixpath
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa
from pyarrow import fs

from tf_ps.data.detection import slot_detection
from tf_ps.data.detection.data_feed import Declared, read_data_feed
from tf_ps.data.detection.key_options import key_groups, warn_if_all_distinct, with_key_options
from tf_ps.data.detection.roles import assign_roles
from tf_ps.data.detection.samples import SAMPLE_ROWS, Sample, take_samples
from tf_ps.data.detection.table_detection import TableDetector
from tf_ps.data.detection.tasks import label_names, negative_of, with_tasks
from tf_ps.data.detection.vowpal_wabbit_detection import vowpal_wabbit_columns
from tf_ps.data.formats.names import plain
from tf_ps.data.formats.spellings import warn_if_grouped, warn_of_possible_list
from tf_ps.data.formats.structured.fields import sample_columns
from tf_ps.data.formats.structured.json_lines import is_json_lines, sample_rows
from tf_ps.data.formats.structured.vowpal_wabbit import is_vowpal_wabbit
from tf_ps.data.io.files import Path, Source, list_files
from tf_ps.data.io.tables import Data, list_sources
from tf_ps.data.layout import SLOT_FORMATS, Layout, check_format, check_marks, listing
from tf_ps.data.progress import NoExamples

Names = str | Sequence[str] | None

# Rare slots are missing from most lines, so the formats of pairs take a larger sample.
_FILES_FOR_SLOT_NAMES = 4
_BINARY = {"parquet": "a Parquet file", "tfrecord": "a TFRecord file", "arrow": "a table in memory"}


def detect(
    files: Data,
    *,
    format: str | None = None,
    label: Names = None,
    positive: str | None = None,
    label_threshold: float | Mapping[str, float] | None = None,
    task: str | Mapping[str, str] | None = None,
    weight: str | None = None,
    id: str | None = None,
    numeric: Names = None,
    categorical: Names = None,
    ignore: Names = None,
    multi_value: Names = None,
    separator: str | Mapping[str, str] = "|",
    share: Sequence[str] | Sequence[Sequence[str]] = (),
    sequence: Mapping[str, int] | None = None,
    columns: Names = None,
    slots: Names = None,
    data_feed: Path | None = None,
    prefixes: Names = None,
    ragged: bool | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    quotes: bool = True,
    pipe_command: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Layout:
    r"""Finds the format of a click log, and the role of each column.

    Each argument overrides what would be detected.

    Args:
        files: Files, folders, globs or URLs; or a pandas DataFrame or Arrow table.
        format: criteo, csv, tsv, parquet, jsonl, tfrecord, vw, multislot, slot:value, value:slot,
            libsvm or libffm.
        label: One column, or several.
        positive: The label of a click, where labels are two words.
        label_threshold: The least value that is positive; or one for each of several labels.
        task: "binary" or "regression"; or one for each of several labels.
        weight: A column of sample weights.
        id: A column that identifies the examples, and is no feature.
        numeric: Columns or slots of numbers.
        categorical: Columns or slots of categories.
        ignore: Columns or slots to leave out.
        multi_value: Columns whose cells hold several values, with `separator` between them.
        separator: One for all columns, or one for each of the columns that it names.
        share: Columns that use the keys of the first of them; or several such groups.
        sequence: List columns that keep their order, each with the length to cut it to.
        columns: The names of all columns, for a table without a header. For JSON Lines, TFRecord
            and Vowpal Wabbit, where the first examples do not have them all.
        slots: The slots of a slot file; for MultiSlot all of them, in order.
        data_feed: A Paddle `.pbtxt` that lists the slots.
        prefixes: Text that comes before a MultiSlot line's slots, such as ["ins_id", "content"].
        ragged: By default True for slot files and for tables with multi-value columns.
        delimiter: What stands between a table's cells.
        decimal: The decimal mark, "." or ",".
        encoding: The text's encoding.
        quotes: False if a quotation mark is an ordinary character.
        pipe_command: As for `read`.
        storage_options: Arguments for pyarrow's file system, when a path is an object store's URL.

    Returns:
        The layout, for `read`.

    Raises:
        ValueError: The files are empty or in no known format, or an argument does not fit them.

    Examples:
        >>> _ = pathlib.Path("clicks.csv").write_text("click,user,price\n1,ann,2.5\n0,bo,1.5\n")
        >>> layout = tf_ps.data.detect("clicks.csv")
        >>> layout.label, layout.slots, layout.dense
        ('click', ('user',), ('price',))
    """
    if format is not None:
        check_format(format)
    separators = {} if isinstance(separator, str) else dict(separator)
    separator = separator if isinstance(separator, str) else "|"
    for each in separators.values():
        check_marks(None, None, each)
    check_marks(delimiter, decimal, separator)
    declared = _declared_slots(_names(slots), data_feed, storage_options)
    sources = list_sources(files, storage_options)
    samples = take_samples(sources, format, encoding, pipe_command)
    first = next(samples, None)
    if first is None:
        raise NoExamples(f"{listing([s.name for s in sources], 4)} is empty: it has no examples.")
    file, is_table = first.source.name, columns is not None or delimiter is not None
    format = _format_of(first, format, is_table)
    format = "multislot" if format is None and declared and not is_table else format
    header, leading = True, None
    lists = None if multi_value is None else _names(multi_value)
    tables = TableDetector(file, lists, [*(sequence or ())], separator, separators, decimal)
    if format not in SLOT_FORMATS and (declared or prefixes):
        raise ValueError(f"{file} is a table, but --slots, --data-feed or --prefixes was given.")
    if format == "jsonl" or format in _BINARY:
        found = tables.from_arrow(_typed_columns(first, _names(columns)))
    elif format == "vw":
        lines = first.lines[:SAMPLE_ROWS]
        found, leading = vowpal_wabbit_columns(lines, _names(columns), _names(numeric), file)
    elif format is None or format not in SLOT_FORMATS:
        try:
            format, header, found = tables.from_text(
                first.text, format, _names(columns) or None, _names(label), delimiter, quotes
            )
        except NoExamples as error:
            raise (ValueError(first.problem) if first.problem else error) from None
    elif format == "multislot":
        groups_in_line = slot_detection.count_groups(first.lines)
        declared = declared or _data_feed_beside(first.source, groups_in_line)
        found = slot_detection.multislot_columns(first.lines, declared, _names(prefixes), file)
    else:
        others = itertools.islice(samples, _FILES_FOR_SLOT_NAMES - 1)
        lines = [line for sample in [first, *others] for line in sample.lines]
        found, leading = slot_detection.pair_columns(lines, format, declared, _names(label), file)

    shared = key_groups(share)
    categories = [*_names(categorical), *itertools.chain(*shared), *(sequence or ())]
    labels = label_names(_names(label), found, file)
    named: dict[str, Names] = {"label": labels, "weight": weight, "id": id}
    groups = {"numeric": numeric, "slot": categories, "ignored": ignore}
    found = assign_roles(found, {role: _names(x) for role, x in (named | groups).items()}, file)
    for column in found if numeric is None and format in ("csv", "tsv") else ():
        if column.role == "numeric":
            warn_if_grouped(column.name, [value for row in column.rows for value in row], file)
    settled = {plain(name) for name in _names(numeric) + _names(categorical)}
    for column in found:
        is_guessed = column.role in ("slot", "numeric") and plain(column.name) not in settled
        if is_guessed and (syntax := column.syntax) and syntax.doubt:
            is_number = column.role == "numeric"
            warn_of_possible_list(column.name, syntax.doubt, syntax.separator, is_number, file)
    warn_if_all_distinct(found, categories, file)
    made = with_tasks(found, task, label_threshold, file)
    made = with_key_options(made, shared, sequence or {}, format not in SLOT_FORMATS, file)
    if ragged is None:
        ragged = format in (*SLOT_FORMATS, "vw") or any(
            c.multi_value and c.role == "slot" for c in made
        )
    positive = None if positive is None else str(positive)
    return Layout(
        format,
        tuple(made),
        ragged=ragged,
        positive=positive,
        negative=negative_of(found, made, positive, file),
        header=header,
        leading=leading,
        ignore_other_slots=bool(declared or (columns and format in ("jsonl", "tfrecord"))),
        separator=separator,
        delimiter=delimiter,
        decimal=decimal,
        encoding=encoding,
        quotes=quotes,
        label_order=tuple(labels) if len(labels) > 1 else (),
    )


def _format_of(sample: Sample, given: str | None, is_table: bool) -> str | None:
    """None for a table in text. `is_table` if the options are those of one."""
    name = sample.source.name
    if given in _BINARY and sample.format is None:
        raise ValueError(f"{name} is not {_BINARY[given]}. Check --format.")
    if sample.format is not None:
        if given not in (None, sample.format, "criteo", "csv", "tsv", "parquet"):
            raise ValueError(f"{name} is {_BINARY[sample.format]}, not {given}. Check --format.")
        return sample.format
    if given is not None:
        return given
    if is_json_lines(sample.lines):
        return "jsonl"
    if is_table:
        return None
    sample.refuse_other_text()
    if is_vowpal_wabbit(sample.lines):
        return "vw"
    return slot_detection.find_slot_format(sample.lines, name)


def _typed_columns(sample: Sample, names: Sequence[str]) -> list[tuple[str, pa.Array]]:
    file = sample.source.name
    if sample.table is not None:
        return list(zip(sample.table.schema.names, sample.table.columns, strict=True))
    rows = sample.records or sample_rows(sample.lines[:SAMPLE_ROWS])
    if not any(rows):
        raise ValueError(f"{file} has no examples with named values. Check --format.")
    return list(sample_columns(rows, names, file).items())


def _names(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else [str(name) for name in names or ()]


def _declared_slots(
    slots: Sequence[str], data_feed: Path | None, options: Mapping[str, Any] | None
) -> list[Declared] | None:
    if data_feed is None:
        return [Declared(name) for name in slots] or None
    if slots:
        raise ValueError("Give the slots either with --slots or with --data-feed, not both.")
    return read_data_feed(list_files(data_feed, options)[0])


def _data_feed_beside(source: Source, groups: int) -> list[Declared] | None:
    """The slots of the only description in the file's folder, if their number fits."""
    folder = source.filesystem.get_file_info(fs.FileSelector(posixpath.dirname(source.path)))
    feeds = [info for info in folder if info.is_file and info.extension == "pbtxt"]
    if len(feeds) != 1:
        return None
    try:
        slots = read_data_feed(
            Source(feeds[0].path, source.filesystem, feeds[0].path, feeds[0].size)
        )
    except ValueError:
        return None
    return slots if 0 <= groups - len(slots) <= len(slot_detection.PREFIXES) else None
