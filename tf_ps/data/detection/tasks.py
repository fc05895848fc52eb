"""What is to be learnt from each label."""

import logging
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tf_ps.data.detection.roles import Found
from tf_ps.data.formats.labels import find_negative, is_usual_label
from tf_ps.data.formats.names import Header
from tf_ps.data.formats.numbers import find_decimal_mark, readings
from tf_ps.data.layout import Column, listing
from tf_ps.data.progress import quote


def label_names(given: Sequence[str], found: Sequence[Found], file: str) -> list[str]:
    """As the file spells them."""
    header = Header([column.name for column in found], file)
    # --label splits at commas, but one column's name may have them.
    names = [",".join(given)] if given and ",".join(given) in header else given
    return list(dict.fromkeys(found[header.position(name)].name for name in names))


def with_tasks(
    found: Sequence[Found],
    task: str | Mapping[str, str] | None,
    threshold: float | Mapping[str, float] | None,
    file: str,
) -> list[Column]:
    columns = [column.as_column() for column in found]
    labels = [i for i, column in enumerate(found) if column.role == "label"]
    header = Header([column.name for column in found], file)

    def by_position(given: Any, flag: str, by_default: Sequence[int]) -> dict[int, Any]:
        if not isinstance(given, Mapping):
            if given is not None and not labels:
                raise ValueError(
                    f"{flag} needs a label. Name one of {listing(header.names)} with --label."
                )
            return {} if given is None else dict.fromkeys(by_default, given)
        for name in given:
            if header.position(name) not in labels:
                raise ValueError(
                    f"{flag} names {quote(name)}, which is no label. Add it to --label."
                )
        return {header.position(name): value for name, value in given.items()}

    tasks = by_position(task, "--task", labels)
    # Beside a rating, a threshold is not meant for a click or for a regression.
    graded = [
        i
        for i in labels
        if tasks.get(i, "binary") == "binary"
        and not all(is_usual_label(value) for row in found[i].rows for value in row)
    ]
    thresholds = by_position(threshold, "--label-threshold", graded or labels)
    for i in labels:
        least = float(thresholds[i]) if i in thresholds else None
        columns[i] = replace(columns[i], task=tasks.get(i, "binary"), threshold=least)
        if columns[i].task == "regression":
            columns[i] = _with_statistics(columns[i], found[i])
    return columns


def _with_statistics(column: Column, found: Found) -> Column:
    cells = [value for row in found.rows for value in row]
    mark = find_decimal_mark(cells) or "."
    numbers = [each[mark] for each in map(readings, cells) if mark in each]
    # Reading refuses the others, with their lines.
    numbers = [number for number in numbers if abs(number) < 1e38] or [0.0]
    mean = statistics.fmean(numbers)
    if len(numbers) > 1 and min(numbers) == max(numbers):
        logging.getLogger("tf_ps").warning(
            "The label %s is %g in all of the first rows, which therefore do not show its scale. "
            "If a model's predictions stay near that, put typical rows first.",
            quote(column.name),
            mean,
        )
    return replace(
        column, mean=mean, scale=max(statistics.pstdev(numbers) or abs(mean) or 1.0, 1e-30)
    )


def negative_of(
    found: Sequence[Found], columns: Sequence[Column], positive: str | None, file: str
) -> str | None:
    """The word that stands beside `positive`."""
    if positive is None:
        return None
    labels = [(f, c) for f, c in zip(found, columns, strict=True) if c.role == "label"]
    of_words = [f for f, c in labels if c.task == "binary" and c.threshold is None]
    if labels and not of_words:
        raise ValueError("--positive does not go with --label-threshold or a regression.")
    return find_negative([v for f in of_words for row in f.rows for v in row], positive, file)
