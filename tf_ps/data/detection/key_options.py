"""Columns that share keys, that are sequences, or that should have no keys at all."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tf_ps.data.detection.roles import Found
from tf_ps.data.formats.names import Header, plain
from tf_ps.data.layout import Column
from tf_ps.data.progress import quote

_logger = logging.getLogger("tf_ps")

_LEAST_VALUES = 200
_NEARLY_ALL = 0.95


def key_groups(share: Sequence[str] | Sequence[Sequence[str]]) -> list[list[str]]:
    is_one_group = all(isinstance(each, str) for each in share)
    groups = [[str(name) for name in group] for group in ([share] if is_one_group else share)]
    names = [plain(name) for group in groups for name in group]
    if isinstance(share, str) or (share and min(map(len, groups)) < 2):
        raise ValueError(f"--share takes two or more columns, as in item,history, not {share!r}.")
    if len(set(names)) < len(names):
        raise ValueError("--share names a column twice. List all that share keys in one group.")
    return groups if share else []


def with_key_options(
    columns: Sequence[Column],
    shared: Sequence[Sequence[str]],
    sequences: Mapping[str, int],
    tabular: bool,
    file: str,
) -> list[Column]:
    columns, header = list(columns), Header([column.name for column in columns], file)
    # The ids of a slot file are keys already, and the same in every slot.
    for first, *others in shared if tabular else ():
        for i in map(header.position, others):
            columns[i] = replace(columns[i], key_space=columns[header.position(first)].name)
    for name, length in sequences.items():
        i = header.position(name)
        columns[i] = replace(columns[i], multi_value=tabular, sequence=length)
    return columns


def warn_if_all_distinct(found: Sequence[Found], meant: Sequence[str], file: str) -> None:
    """The user has named the columns in `meant` as categories."""
    exempt = set(map(plain, meant))
    for column in found:
        if column.role != "slot" or plain(column.name) in exempt:
            continue
        values = [value for row in column.rows for value in row]
        share = len(set(values)) / len(values) if len(values) >= _LEAST_VALUES else 0
        if share >= _NEARLY_ALL:
            _logger.warning(
                "%s: %.0f%% of the first %s values of %s are distinct, as those of a request id or "
                "a timestamp are. Each would take a row of the table and teach the model little. "
                "Name it with --ignore or --numeric, or with --categorical if it is meant.",
                file,
                100 * share,
                f"{len(values):,}",
                quote(column.name),
            )
