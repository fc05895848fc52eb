"""What the first lines of slot files show about their format and their slots."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from tf_ps.data.detection.data_feed import Declared
from tf_ps.data.detection.roles import LABEL_NAMES, Found
from tf_ps.data.formats.labels import is_usual_label
from tf_ps.data.formats.names import name_and_type, plain
from tf_ps.data.formats.slot_lines import split_groups
from tf_ps.data.layout import check_column_count
from tf_ps.data.raw_inputs import NUMBER

PREFIXES = ("ins_id", "content", "logkey")

_LINES_TO_COMPARE = 200
_INTEGER = re.compile(r"-?\d*", re.ASCII)
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?|nan|", re.ASCII | re.IGNORECASE)
_TRIPLE = re.compile(rf"\w+:\d+:{NUMBER}")


def find_slot_format(lines: Sequence[str], file: str) -> str | None:
    """None if the lines are not slot text."""
    lines = [line for line in lines if not line.startswith("#")][:_LINES_TO_COMPARE]
    if any(all(name_and_type(name)[1] for name in line.split()) for line in lines[:1]):
        return None
    rows = [line.partition(" #")[0].split() for line in lines]
    paired = [row for row in rows if _is_pairs(row)]
    has_header = bool(rows) and "\t" in lines[0] and ":" not in lines[0]
    # A libsvm line without features is just its label.
    bare = sum(len(row) == 1 and is_usual_label(row[0]) for row in rows)
    if 2 * len(paired) > len(rows) - bare and not has_header:
        return _pair_format(paired, file)
    sizes = Counter(len(groups) for line in lines if (groups := split_groups(line)))
    size, count = sizes.most_common(1)[0] if sizes else (0, 0)
    spaced = all("\t" not in line.strip() for line in lines)
    if size > 1 and (2 * count > len(lines) if spaced else count == len(lines) > 3):
        return "multislot"
    return None


def count_groups(lines: Sequence[str]) -> int:
    sizes = Counter(len(groups) for line in lines if (groups := split_groups(line)))
    return max(sizes, key=sizes.__getitem__, default=0)


def multislot_columns(
    lines: Sequence[str], declared: Sequence[Declared] | None, prefixes: Sequence[str], file: str
) -> list[Found]:
    size = count_groups(lines)
    if size == 0:
        raise ValueError(
            f"{file} is not MultiSlot text, in which each slot is a count and that many values. "
            "Check --format."
        )
    check_column_count(size, file)
    examples = [groups for line in lines if len(groups := split_groups(line) or []) == size]
    slots = list(zip(*examples, strict=True))
    if not prefixes:
        room = min(len(PREFIXES), size - len(declared or [None]))
        prefixes = PREFIXES[
            : next((i for i in range(room) if not _is_text(slots[i])), max(room, 0))
        ]
    if declared is None:
        declared = [Declared(str(i)) for i in range(size - len(prefixes))]
    if len(prefixes) + len(declared) != size:
        raise ValueError(
            f"{file} has {size} slots in a line, but {len(prefixes) + len(declared)} are declared. "
            "Declare every slot, used or not. If the lines begin with an instance id or content, "
            "use --prefixes ins_id or --prefixes ins_id,content."
        )
    first = [Declared(name, "id" if name == "ins_id" else "ignored") for name in prefixes]
    return [_found(slot, rows) for slot, rows in zip([*first, *declared], slots, strict=True)]


def pair_columns(
    lines: Sequence[str],
    format: str,
    declared: Sequence[Declared] | None,
    label: Sequence[str],
    file: str,
) -> tuple[list[Found], str | None]:
    """The columns, and the name of the one that is a line's first token."""
    firsts = [first for line in lines if ":" not in (first := line.split()[0]) and first[0] != "#"]
    leading = Found("label", "label", [[first] for first in firsts])
    if format == "libsvm":
        return [leading, Found("features", "slot", [])], leading.name

    rows: dict[str, list[list[str]]] = defaultdict(list)
    for line in lines:
        values = defaultdict(list)
        for token in (line.partition("#")[0] if format == "libffm" else line).split():
            if format == "slot:value":
                name, colon, value = token.partition(":")
            elif format == "libffm":
                name, (_, colon, value) = token.partition(":")[0], token.rpartition(":")
            else:
                value, colon, name = token.rpartition(":")
            if name and colon:
                values[name].append(value)
        for name, each in values.items():
            rows[name].append(each)
    check_column_count(len(declared or rows), file)
    names = declared or [Declared(name) for name in sorted(rows, key=_natural_order)]
    if format == "libffm":
        return [leading, *(_field(slot, rows[slot.name]) for slot in names)], leading.name
    listed = {slot.name for slot in names}
    unlisted = [name for name in rows if name not in listed and _is_label_name(name, label)]
    found = [_found(slot, rows[slot.name]) for slot in [*map(Declared, unlisted), *names]]
    has_label = any(_is_label_name(column.name, label) for column in found)

    if not has_label and format == "value:slot" and _are_labels(rows["1"], len(lines)):
        others = [column for column in found if column.name != "1"]
        found, has_label = [Found("1", "label", rows["1"]), *others], True
    if 2 * len(firsts) <= len(lines):
        return found, None
    if has_label or len(set(firsts)) > 2 + len(firsts) // 10:
        leading = replace(leading, name="ins_id", role="id")
    return [leading, *found], leading.name


def _field(slot: Declared, rows: Sequence[Sequence[str]]) -> Found:
    """A libffm field holds ids with weights, whose `rows` are what --numeric would read."""
    return Found(slot.name, slot.role or "slot", rows, width=slot.width)


def _is_pairs(tokens: Sequence[str]) -> bool:
    pairs = tokens if tokens and ":" in tokens[0] else tokens[1:]
    is_table_row = bool(tokens) and re.search("[,;]|::", tokens[0]) is not None
    return bool(pairs) and not is_table_row and 10 * sum(":" in t for t in pairs) > 5 * len(pairs)


def _pair_format(rows: Sequence[Sequence[str]], file: str) -> str:
    pairs = [token.partition(":") for row in rows for token in row if ":" in token]
    if 10 * sum(bool(_TRIPLE.fullmatch("".join(pair))) for pair in pairs) > 9 * len(pairs):
        return "libffm"
    left = {pair[0] for pair in pairs} - {"qid"}
    right = {pair[2] for pair in pairs}
    left_integers, right_integers = _mostly(_INTEGER, left), _mostly(_INTEGER, right)
    if not _mostly(_NUMBER, left):
        return (
            "slot:value" if _mostly(_NUMBER, right, 0.5) or len(left) < len(right) else "value:slot"
        )
    if not _mostly(_NUMBER, right, 0.5):
        return "value:slot"
    firsts = {row[0] for row in rows}
    if left_integers and sum(":" not in row[0] for row in rows) * 2 > len(rows):
        labels = sum(is_usual_label(row[0]) for row in rows)
        if 2 * labels > len(rows) or len(firsts) * 4 <= len(rows):
            return "libsvm"
    if left_integers != right_integers:
        return "slot:value" if left_integers else "value:slot"
    # Slots are few and recur in every line, and values are many.
    if 2 * min(len(left), len(right)) <= max(len(left), len(right)):
        return "slot:value" if len(left) < len(right) else "value:slot"
    raise ValueError(
        f"{file}: cannot tell which side of {''.join(pairs[-1]):.60} is the slot. Use --format "
        "slot:value, --format value:slot or --format libsvm."
    )


def _mostly(pattern: re.Pattern[str], values: set[str], share: float = 1) -> bool:
    return sum(1 for value in values if pattern.fullmatch(value)) >= share * len(values)


def _is_text(rows: Sequence[Sequence[str]]) -> bool:
    single = all(len(row) == 1 for row in rows)
    return single and not _mostly(_NUMBER, {row[0] for row in rows}, 0.5)


def _is_label_name(name: str, label: Sequence[str]) -> bool:
    return plain(name) in map(plain, label or LABEL_NAMES)


def _are_labels(rows: Sequence[Sequence[str]], lines: int) -> bool:
    return 10 * sum(len(row) == 1 and is_usual_label(row[0]) for row in rows) >= 9 * lines


def _found(slot: Declared, rows: Sequence[Sequence[str]]) -> Found:
    role = slot.role
    if role is None:
        values = [value for row in rows for value in row]
        floats = [v for v in values if not v.isdecimal() and not _INTEGER.fullmatch(v)]
        floats = [value for value in floats if _NUMBER.fullmatch(value)]
        # One fraction among many ids is a fault, to be reported with its line.
        role = "numeric" if len(floats) > (len(values) > 10) else "slot"
        role = "id" if slot.name == "ins_id" else role
    if slot.name == "show" and all(list(row) == ["1"] for row in rows):
        role = "ignored"
    if role == "numeric" and any(len(row) > 1 for row in rows):
        rows = [row for row in rows if list(row) != ["0"]]
    return Found(slot.name, role, rows, width=slot.width)


def _natural_order(name: str) -> list[tuple[int, str]]:
    """C2 comes before C10."""
    return [(len(part) * (i % 2), part) for i, part in enumerate(re.split(r"(\d+)", name))]
