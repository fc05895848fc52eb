"""What the first rows of a table show about its columns."""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import pyarrow as pa

from tf_ps.data.detection.roles import LABEL_NAMES, Found
from tf_ps.data.detection.samples import SAMPLE_ROWS
from tf_ps.data.examples import offsets_of
from tf_ps.data.formats.cells import Cells, Values, is_list, split_cells
from tf_ps.data.formats.dialect import Sample, take_sample
from tf_ps.data.formats.labels import is_usual_label
from tf_ps.data.formats.list_syntax import ListSyntax, find_list_syntax
from tf_ps.data.formats.names import Header, name_and_type, plain
from tf_ps.data.formats.numbers import is_missing, readings
from tf_ps.data.formats.spellings import common_form
from tf_ps.data.formats.structured.parquet import is_readable
from tf_ps.data.layout import Column, check_column_count, listing
from tf_ps.data.progress import NoExamples, quote

_ROWS_LIKE_HEADER = 500

_CRITEO_COUNTS = tuple(f"I{i}" for i in range(1, 14))
_CRITEO = ("label", *_CRITEO_COUNTS, *(f"C{i}" for i in range(1, 27)))
_ID_NAMES = ("id", "row_id", "ins_id", "instance_id", "example_id", "impression_id", "index")
# Spreadsheets and data frames save their row numbers under these.
_NO_NAME = re.compile(r"|Unnamed: \d+|__index_level_\d+__")


@dataclass(frozen=True)
class TableDetector:
    """`multi_value` names all list columns, if it is given; `lists` names some.

    `separators` has those that were given for single columns.
    """

    file: str
    multi_value: Sequence[str] | None
    lists: Sequence[str]
    separator: str
    separators: Mapping[str, str]
    decimal: str | None

    def from_text(
        self,
        text: str,
        format: str | None,
        columns: Sequence[str] | None,
        label: Sequence[str],
        delimiter: str | None,
        quotes: bool,
    ) -> tuple[str, bool, list[Found]]:
        """The format, whether files need a header, and the columns."""

        def recognises(sample: Sample) -> bool:
            header = Header(sample.rows[sample.header()].cells, self.file)
            return any(name in header for name in label or LABEL_NAMES)

        sample = take_sample(text, delimiter, quotes, recognises, SAMPLE_ROWS)
        check_column_count(sample.width, self.file)
        if not sample.rows:
            raise NoExamples(f"{self.file} is empty: it has only blank rows.")
        if columns is None and (format == "criteo" or _is_criteo(sample)):
            format, columns = "criteo", _CRITEO[1:] if _criteo_width(sample) == 39 else _CRITEO
        format = format or ("tsv" if sample.delimiter == "\t" else "csv")

        if columns is None:
            header = sample.header()
            names = [name.strip() for name in sample.rows[header].cells]
            rows = [row.cells for row in sample.rows[header + 1 :]]
            has_labels = any(
                plain(name) in LABEL_NAMES and is_usual_label(cell)
                for row in rows[:10]
                for name, cell in zip(names, row, strict=False)
            )
            if not (recognises(sample) if label else has_labels):
                self._require_header(names)
            if not has_labels and _is_like_the_rows(names, rows, recognises(sample)):
                raise self._no_header(names)
            if not rows:
                raise NoExamples(f"{self.file} has a header, but no examples.")
        else:
            names = list(columns)
            rows = [row.cells for row in sample.rows[sample.titles(format == "criteo") :]]
            if format != "criteo" and sample.width != len(names):
                raise ValueError(
                    f"{self.file} has {sample.width} fields, but --columns names {len(names)}."
                )
        headers = {tuple(map(plain, names))}
        rows = [row for row in rows if len(row) >= len(names) - (not names[-1])]
        rows = [row for row in rows if plain(row[0]) != plain(names[0]) or _key(row) not in headers]
        typed = [name_and_type(name) for name in names]
        if not all(kind for name, kind in typed if name) or len(dict(typed)) < len(typed):
            typed = [(name, None) for name in names]
        commas = self.decimal == "," or sample.delimiter == ";"
        found = [
            self._column(name, [row[i] if i < len(row) else "" for row in rows], kind, commas)
            for i, (name, kind) in enumerate(typed)
        ]
        return format, columns is None, self._finish(found)

    def from_arrow(self, columns: Sequence[tuple[str, pa.Array]]) -> list[Found]:
        check_column_count(len(columns), self.file)
        found = []
        for name, array in columns:
            array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
            name, kind = name_and_type(name.strip())
            cells = Cells({"": array}, list)
            if not is_readable(array.type):
                found.append(Found(name, "ignored", []))
            elif is_list(array.type):
                found.append(self._list_column(name, cells.several(Column(""), self.separator)))
            else:
                found.append(self._column(name, _strings(cells.single("").text()), kind))
        return self._finish(found)

    def _list_column(self, name: str, values: Values) -> Found:
        texts = _strings(values.text())
        assert values.counts is not None
        rows = [texts[begin:end] for begin, end in itertools.pairwise(offsets_of(values.counts))]
        # An export takes a list as one string, so no value should hold the separator.
        joined, marks = "".join(texts), (self.separator, *"^;\t\x1f")
        mark = self._named_lists.get(plain(name))
        mark = mark or next((each for each in marks if each not in joined), self.separator)
        syntax = None if mark == self.separator else ListSyntax(mark)
        return Found(name, _likely_role(name, rows), rows, multi_value=True, syntax=syntax)

    def _column(
        self, name: str, cells: Sequence[str], kind: str | None = None, decimal_commas: bool = False
    ) -> Found:
        """`kind` is RecBole's type."""
        cells = [cell.strip() for cell in cells]
        syntax = self._list_syntax(plain(name), cells, kind, decimal_commas)
        rows = [[cell] if cell else [] for cell in cells]
        split = plain(name) in self._named_lists or (syntax is not None and not syntax.doubt)
        if syntax is not None and not syntax.doubt:
            lists = split_cells(pa.array(cells, pa.string()), syntax.separator, syntax.brackets)
            rows = [values or [] for values in lists.to_pylist()]
        if kind is None:
            role = _likely_role(name, rows)
        else:
            role = "slot" if kind.startswith("token") else "numeric"
        syntax = None if syntax == ListSyntax(self.separator) else syntax
        return Found(name, role, rows, split, form=common_form(cells), syntax=syntax)

    @cached_property
    def _named_lists(self) -> dict[str, str | None]:
        """Each with its own separator, if it has one."""
        named = dict.fromkeys([*(self.multi_value or ()), *self.lists]) | dict(self.separators)
        return {plain(name): separator for name, separator in named.items()}

    def _list_syntax(
        self, name: str, cells: Sequence[str], kind: str | None, decimal_commas: bool
    ) -> ListSyntax | None:
        is_named, own = name in self._named_lists, self._named_lists.get(name)
        if kind is not None and kind.endswith("_seq"):
            return ListSyntax(own or " ")
        if not is_named and (kind is not None or self.multi_value is not None):
            return None
        found = find_list_syntax(cells, own or self.separator, decimal_commas and not is_named)
        if not is_named or (found and found.brackets):
            return found
        if own or not found or any(self.separator in cell for cell in cells):
            return ListSyntax(own or self.separator)
        # Digits in a column that is known to hold lists leave no doubt, but words do.
        return found if re.search(r"[^\W\d]", found.doubt or "") else found._replace(doubt=None)

    def _finish(self, found: list[Found]) -> list[Found]:
        header = Header([column.name for column in found], self.file)
        header.positions(self.multi_value or ())
        header.positions(list(self.separators))
        if all(name in header for name in _CRITEO[1:]):
            roles = {name: "numeric" if name in _CRITEO_COUNTS else "slot" for name in _CRITEO[1:]}
            for name, position in header.positions(list(roles)).items():
                found[position] = replace(found[position], role=roles[name])
        for i, column in enumerate(found):
            if _NO_NAME.fullmatch(column.name):
                found[i] = replace(column, name=column.name or f"column {i + 1}", role="ignored")
        for i in [i for i, column in enumerate(found) if column.role == "id"][1:]:
            found[i] = replace(found[i], role="ignored")
        names = [column.name for column in found]
        Header(names, self.file).positions(names)
        return found

    def _require_header(self, names: Sequence[str]) -> None:
        if len(names) == 1:
            raise ValueError(
                f"{self.file} is in no known format: it begins with {quote(names[0])}, and has "
                "neither columns nor slots. Name --format or --delimiter, or use --pipe-command."
            )
        if any(is_usual_label(name) for name in (names[0], names[-1])) or readings(names[0]):
            raise self._no_header(names)

    def _no_header(self, names: Sequence[str]) -> ValueError:
        return ValueError(
            f"{self.file} seems to have no header: its first row is {listing(names, 8)}. Add "
            "one, or name the columns with --columns. If that is the header, name --label."
        )


def _is_like_the_rows(names: Sequence[str], rows: Sequence[Sequence[str]], has_label: bool) -> bool:
    """Whether what should be names looks like the values below."""
    header = _key(names)
    rows = [row for row in rows[:_ROWS_LIKE_HEADER] if len(row) == len(names)]
    rows = [row for row in rows if plain(row[0]) != header[0] or _key(row) != header]
    columns = [(name, [*map(str.strip, cells)]) for name, *cells in zip(names, *rows, strict=True)]
    recurring = [name for name, cells in columns if name and name in cells]
    if has_label:
        # A column of events holds the word "click".
        return any(plain(name) in LABEL_NAMES for name in recurring)
    alike = [
        name
        for name, cells in columns
        if re.search(r"\d", name) and 2 * [*map(_shape, cells)].count(_shape(name)) > len(cells)
    ]
    are_numbers = any("a" not in _shape(name) for name in alike)
    return bool(recurring) or are_numbers or 2 * len(alike) >= len(names)


def _shape(cell: str) -> str:
    """The same for all numbers, for all dates, and for all ids such as U17 or 68fd1e64."""
    if readings(cell):
        return "9"
    cell = re.sub(r"\b[0-9a-fA-F]{8,}\b", "#", cell)
    return re.sub(r"[^\W\d]+", "a", re.sub(r"\d+", "9", cell))


def _key(row: Sequence[str]) -> tuple[str, ...]:
    return tuple(map(plain, row))


def _strings(array: pa.Array) -> list[str]:
    return [value.decode(errors="replace") for value in array.to_pylist()]


def _criteo_width(sample: Sample) -> int:
    return sample.width - (sample.width == 41 and sample.ends_with_delimiter())


def _is_criteo(sample: Sample) -> bool:
    width = _criteo_width(sample)
    if width not in (39, 40):
        return False

    def fits(cells: list[str]) -> bool:
        counts, categories = cells[width - 39 : width - 26], cells[width - 26 :]
        return (
            len(cells) == sample.width
            and (width == 39 or is_usual_label(cells[0]))
            and all(is_missing(cell) or readings(cell) for cell in counts)
            and all(re.fullmatch(r"\w*", cell.strip()) for cell in categories)
        )

    rows = [row.cells for row in sample.rows[sample.titles(True) :][:50]]
    full = [cells for cells in rows if len(cells) == sample.width]
    return bool(full) and fits(full[0]) and 2 * sum(map(fits, rows)) >= len(rows)


def _likely_role(name: str, rows: Sequence[Sequence[str]]) -> str:
    """Whole numbers may be ids, so only fractions make a column numeric."""
    values = [value for row in rows for value in row]
    distinct = {value for value in values if not is_missing(value)}
    if plain(name) in _ID_NAMES and len(distinct) > 0.99 * len(rows):
        return "id"
    if not any("." in value or "," in value or "e-" in value.lower() for value in distinct):
        return "slot"
    # Reading will refuse "$1.50" and "(1.5)", which is better than taking them for categories.
    bare = {value: value.strip("$€£¥%()- \xa0") for value in distinct}
    numbers = {value: found.values() for value in distinct if (found := readings(bare[value]))}
    # A typo among the numbers must be reported, and not turn them all into categories.
    present = [value for value in values if value in distinct]
    others = sum(value not in numbers for value in present)
    mostly_numbers = others <= max(0.1 * len(present), 1) and 2 * others < len(present)
    fractions = any(number % 1 for found in numbers.values() for number in found)
    return "numeric" if mostly_numbers and fractions else "slot"
