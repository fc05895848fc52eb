"""What the first lines of a Vowpal Wabbit file show about its namespaces."""

import math
from collections import defaultdict
from collections.abc import Sequence

from tf_ps.data.detection.roles import Found
from tf_ps.data.formats.names import plain
from tf_ps.data.formats.structured.vowpal_wabbit import HEAD, Lines, split_lines
from tf_ps.data.io.text_blocks import Block
from tf_ps.data.layout import check_column_count

# A namespace with more features that have values is a bag of weighted words.
_MOST_NUMBERS = 64

Feature = tuple[int, str, float]  # its line, name and value


def vowpal_wabbit_columns(
    text: Sequence[str], columns: Sequence[str], numeric: Sequence[str], file: str
) -> tuple[list[Found], str]:
    """Also the name of the label. `columns` names namespaces beyond those of the lines."""
    lines = split_lines(Block("\n".join(text).encode(), 1))
    if 2 * len(lines.problems) > len(text):
        row, problem = min(lines.problems.items())
        raise ValueError(f"{file}, example {row + 1}: {problem}. Check --format.")
    namespaces = _namespaces(lines)
    check_column_count(len(namespaces), file)
    taken, named = set(map(plain, namespaces)), set(map(plain, numeric))
    numbers = {space: _numbers(space, features, named) for space, features in namespaces.items()}
    homes = defaultdict(list)
    for space, features in namespaces.items():
        for name in {name for _, name, value in features if not math.isnan(value)}:
            homes[plain(name)].append(space)

    found = []
    for space, features in namespaces.items():
        lists: dict[int, list[str]] = defaultdict(list)
        for row, name, value in features:
            if name not in numbers[space] or name in ("", space):
                lists[row].append(f"{value}" if name in numbers[space] else name)
        if lists:
            role = "numeric" if numbers[space].keys() & {"", space} else "slot"
            several = role == "slot" or any(len(each) > 1 for each in lists.values())
            found.append(Found(space, role, list(lists.values()), several))
        for name in [name for name in numbers[space] if name not in ("", space)]:
            is_free = plain(name) not in taken and len(homes[plain(name)]) == 1
            rows = [[f"{value}"] for value in numbers[space][name]]
            found.append(Found(name if is_free else f"{space}.{name}", "numeric", rows, width=1))
    taken |= {plain(column.name) for column in found}
    extra = [name for name in columns if plain(name) not in taken and name not in HEAD]
    found += [Found(name, "slot", [], multi_value=True) for name in extra]
    head = _head(lines, taken)
    return head + found, head[0].name


def _namespaces(lines: Lines) -> dict[str, list[Feature]]:
    namespaces = defaultdict(list)
    features = zip(lines.rows.tolist(), lines.names.to_pylist(), lines.values.tolist(), strict=True)
    for space, feature in zip(lines.spaces.tolist(), features, strict=True):
        if feature[0] not in lines.problems:
            namespaces[lines.namespaces[space]].append(feature)
    return namespaces


def _numbers(space: str, features: Sequence[Feature], named: set[str]) -> dict[str, list[float]]:
    """The values of the features that are columns of their own."""
    values = defaultdict(list)
    for _, name, value in features:
        values[name].append(value)
    valued = [name for name, each in values.items() if not any(map(math.isnan, each))]
    are_few = len(valued) <= _MOST_NUMBERS and not any(map(str.isdecimal, valued))
    # Names that always have the value 1 are categories, unless the others beside them are numbers.
    varying = {name for name in valued if set(values[name]) != {1}}
    likely = set(valued if 2 * len(varying) > len(valued) else varying) if are_few else set()
    return {
        name: values[name]
        for name in valued
        if name in likely or not name or named & {plain(name), plain(f"{space}.{name}")}
    }


def _head(lines: Lines, taken: set[str]) -> list[Found]:
    found = []
    for name, role, absent in zip(HEAD, ("label", "weight", "id"), ("", "1", ""), strict=True):
        rows = [[value] for value in lines.head[name].to_pylist() if value != absent]
        free = "_" + name if name in taken else name
        found.append(Found(free, role if rows else "ignored", rows))
    return found
