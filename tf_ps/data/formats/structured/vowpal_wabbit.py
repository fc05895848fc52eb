"""Reads Vowpal Wabbit's text with simple labels: `1 0.5 'tag |user 196 |item 242 price:3.5`.

A namespace is a column of lists. A feature whose name is that of a numeric column, alone or after
its namespace and a point, is that column's number. Any other keeps its value as a weight.
"""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tf_ps.data.examples import Array, offsets_of
from tf_ps.data.formats.cells import Cells
from tf_ps.data.formats.names import plain
from tf_ps.data.formats.structured.fields import Fields
from tf_ps.data.io.text_blocks import Block
from tf_ps.data.layout import Column, Layout
from tf_ps.data.progress import BadLines, quote
from tf_ps.data.raw_inputs import NUMBER

_logger = logging.getLogger("tf_ps")

UNNAMED = "features"
HEAD = ("label", "importance", "tag")

_START = re.compile(rf" *(?:(?:{NUMBER} +){{1,3}}(?:'[^\s|]* *|[^\s|]*)|'[^\s|]* *|)\|[^\s|]* +\S")
_HEAD = (
    r"^\s*(?:(?P<label>[^\s']\S*)\s+(?:(?P<importance>[^\s']\S*)\s+(?:0(?:\.0*)?\s+)?)?)?"
    r"(?:'(?P<quoted>\S*)\s*|(?P<tag>\S*))$"
)


def is_vowpal_wabbit(lines: Sequence[str], needs_namespace: bool = False) -> bool:
    """A table with bars between its cells has a header, or ends each line with a bar.

    One without a header may look like lines without namespaces.
    """
    fits = [bool(_START.match(line)) and not line.rstrip().endswith("|") for line in lines[:20]]
    if needs_namespace and not any(re.search(r" \|[^\s|]+ \S", line) for line in lines[:1]):
        return False
    return any(fits[:1]) and 2 * sum(fits) > len(fits)


@dataclass(frozen=True)
class Lines:
    """The lines of a block that are not blank, taken apart.

    `head` has the columns `HEAD`. Of each feature, `rows` has the line, `spaces` the place of its
    namespace in `namespaces`, and `values` the number after its colon, or else NaN.
    """

    numbers: Array
    head: dict[str, pa.Array]
    namespaces: list[str]
    rows: Array
    spaces: Array
    names: pa.Array
    values: Array
    problems: dict[int, str]


def split_lines(block: Block) -> Lines:
    lines = pc.split_pattern(pa.array([block.text], pa.binary()).view(pa.string()), "\n").flatten()
    filled = np.flatnonzero(pc.not_equal(pc.ascii_trim_whitespace(lines), ""))
    parts = pc.split_pattern(lines.take(filled), "|")
    starts, problems = parts.offsets.to_numpy(), {}
    for row in np.flatnonzero(np.diff(starts) == 1).tolist():
        problems[row] = "it has no | before its features"
    head = _split_heads(parts.values.take(starts[:-1]), problems)

    sections = np.delete(np.arange(len(parts.values)), starts[:-1])
    section_rows = pc.list_parent_indices(parts).to_numpy()[sections]
    # A section that begins with a space has an empty first word, and so no namespace.
    words = pc.ascii_split_whitespace(parts.values.take(sections))
    firsts, owners = words.offsets.to_numpy()[:-1], pc.list_parent_indices(words).to_numpy()
    names, values = _names_and_values(words.values, section_rows[owners], problems)
    namespaces = names.take(firsts).dictionary_encode()

    is_feature = pc.binary_length(words.values).to_numpy() > 0
    is_feature[firsts] = False
    features = np.flatnonzero(is_feature)
    owners, scales, values = owners[features], values[firsts][owners[features]], values[features]
    with np.errstate(over="ignore", invalid="ignore"):
        scaled = np.where(np.isnan(scales), values, scales * np.nan_to_num(values, nan=1))
    for row in section_rows[owners[np.abs(scaled) > np.finfo(np.float32).max]].tolist():
        problems.setdefault(row, "the value of a feature is too large for float32")
    return Lines(
        filled + block.first_line,
        head,
        [name or UNNAMED for name in namespaces.dictionary.to_pylist()],
        section_rows[owners],
        namespaces.indices.to_numpy()[owners],
        names.take(features),
        scaled,
        problems,
    )


def _split_heads(heads: pa.Array, problems: dict[int, str]) -> dict[str, pa.Array]:
    found = pc.extract_regex(heads, _HEAD)
    for row in np.flatnonzero(found.is_null()).tolist():
        problem = f"it begins with {quote(heads[row].as_py())}, not a label, importance and tag"
        problems.setdefault(row, problem)
    label, importance, quoted, tag = (each.fill_null("") for each in found.flatten())
    return {
        "label": label,
        "importance": pc.if_else(pc.equal(importance, ""), "1", importance),
        "tag": pc.binary_join_element_wise(quoted, tag, ""),
    }


def _names_and_values(
    words: pa.Array, rows: Array, problems: dict[int, str]
) -> tuple[pa.Array, Array]:
    halves = pc.split_pattern(words, ":", max_splits=1)
    starts = halves.offsets.to_numpy()
    valued = np.flatnonzero(np.diff(starts) == 2)
    texts = halves.values.take(starts[valued] + 1)
    is_number = pc.match_substring_regex(texts, f"^{NUMBER}$").to_numpy(zero_copy_only=False)
    for word in valued[~is_number].tolist():
        problem = f"it has {quote(words[word].as_py())}, but only a number may follow a colon"
        problems.setdefault(int(rows[word]), problem)
    values = np.full(len(words), np.nan)
    values[valued[is_number]] = texts.filter(is_number).cast(pa.float64()).to_numpy()
    return halves.values.take(starts[:-1]), values


def read_vowpal_wabbit(
    blocks: Iterable[Block], layout: Layout, wanted: Sequence[str], bad: BadLines
) -> Iterator[Cells]:
    # What is no namespace of the file comes from the head of a line, whatever the layout calls it.
    names = (layout.leading or layout.label, layout.weight, layout.id)
    head = {name: part for name, part in zip(names, HEAD, strict=True) if name}
    head |= {name: name.lstrip("_") for name in layout.names("ignored") if name.lstrip("_") in HEAD}
    head = {name: part for name, part in head.items() if name in wanted}
    known = {plain(column.name): column.name for column in layout.columns}
    known |= {column.name: column.name for column in layout.columns}
    fields, warns = None, layout.weight is None and layout.label in wanted
    for block in blocks:
        lines = split_lines(block)
        if not len(lines.numbers):
            continue
        keys, places, is_number = _places(lines, layout, known)
        if fields is None:
            head = {name: part for name, part in head.items() if name not in keys}
            fields = Fields(layout, wanted, {*keys, *head}, bad)
        fields.notice(keys)
        if warns and pc.any(pc.not_equal(lines.head["importance"], "1")).as_py():
            warns = False
            _logger.warning("%s has importances that are left out. See --weight.", bad.file)
        order = np.argsort(places, kind="stable")
        groups = dict(zip(keys, np.split(order, np.cumsum(np.bincount(places))), strict=False))
        columns = {
            name: lines.head[head[name]]
            if name in head
            else _lists(lines, groups.get(name, order[:0]), is_number, name, layout)
            for name in wanted
        }
        yield fields.cells(columns, lines.numbers, lines.problems)
    if fields:
        fields.finish()


def _places(lines: Lines, layout: Layout, known: dict[str, str]) -> tuple[list[str], Array, Array]:
    """The columns in use; and of each feature, its column and whether it is just a number."""

    def column_named(name: str) -> str | None:
        return known.get(name) or known.get(plain(name))

    keys = [column_named(name) or name for name in lines.namespaces]
    places, valued = lines.spaces.astype(np.int64), np.flatnonzero(~np.isnan(lines.values))
    is_number = np.zeros(len(places), bool)
    names = lines.names.take(valued).dictionary_encode()
    words = names.dictionary.to_pylist()
    pairs = places[valued] * len(words) + names.indices.to_numpy()
    pairs, owners = np.unique(pairs, return_inverse=True)
    own_places = np.full(len(pairs), -1)
    for i, pair in enumerate(pairs.tolist()):
        space, word = lines.namespaces[pair // len(words)], words[pair % len(words)]
        # `|price :3.5` has a number without a name.
        name = column_named(f"{space}.{word}") or column_named(word or space)
        if name and not _holds_categories(layout.column(name), layout):
            own_places[i] = len(keys)
            keys.append(name)
    is_number[valued] = own_places[owners] >= 0
    places[is_number] = own_places[owners][is_number[valued]]
    used = np.flatnonzero(np.bincount(places)).tolist()
    distinct = {name: i for i, name in enumerate(dict.fromkeys(keys[place] for place in used))}
    renumbered = np.array([distinct.get(name, 0) for name in keys], np.int64)
    return list(distinct), renumbered[places], is_number


def _holds_categories(column: Column, layout: Layout) -> bool:
    """Detection makes a list of each namespace, but not of a number that --categorical names."""
    return column.role == "slot" and (column.multi_value or layout.format != "vw")


def _lists(lines: Lines, features: Array, is_number: Array, name: str, layout: Layout) -> pa.Array:
    rows, values, texts = lines.rows[features], lines.values[features], lines.names.take(features)
    weighted = ~is_number[features] & ~np.isnan(values) & (values != 1)
    if is_number[features].any() or weighted.any():
        numbers = pa.array(values).cast(pa.string())
        texts = pc.if_else(weighted, pc.binary_join_element_wise(texts, numbers, ":"), texts)
        texts = pc.if_else(is_number[features], numbers, texts)
    for i in np.flatnonzero(weighted).tolist() if layout.format != "vw" else ():
        problem = f"it has {quote(texts[i].as_py())}, but the layout has no weights for {name!r}"
        lines.problems.setdefault(int(rows[i]), problem)
    offsets = offsets_of(np.bincount(rows, minlength=len(lines.numbers))).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, texts)
