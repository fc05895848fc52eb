"""The KEY or COLUMN=VALUE with which `tf-ps tables` names a row."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import click

from tf_ps.cli.output.tensorflow_output import import_tensorflow


@dataclass(frozen=True)
class NamedKey:
    """
    Attributes:
        name: The key as an unsigned number, or COLUMN=VALUE as the user wrote it.
        is_hashed: Whether the key comes from its column's name too, and so means the same in
            every table. A slot file's id 5 may be a user in one table and an item in another.
    """

    name: str
    key: int
    is_hashed: bool = False

    @property
    def is_raw_value(self) -> bool:
        return "=" in self.name


def named_keys(names: Sequence[str], layouts: Callable[[], list[str]]) -> list[NamedKey]:
    """A value has a key for each of the `layouts` that reads its column in another way."""
    from tf_ps.table.arrays import as_keys

    by_name, by_column = dict[str, list[NamedKey]](), dict[str, list[str]]()
    for name in dict.fromkeys(names):
        column, is_value, value = name.partition("=")
        if is_value:
            by_column.setdefault(column, []).append(value)
            continue
        try:
            number = int(name)
        except ValueError:
            raise click.UsageError(
                f"{name!r} is neither a key nor a column with its value, as in user=196."
            ) from None
        key = int(as_keys([number])[0])
        by_name[name] = [NamedKey(str(key), key)]
    for named in _keys_of_values(by_column, layouts()) if by_column else ():
        by_name.setdefault(named.name, []).append(named)
    return list(dict.fromkeys(named for name in names for named in by_name[name]))


def _keys_of_values(by_column: dict[str, list[str]], saved: list[str]) -> list[NamedKey]:
    import_tensorflow(devices=False)
    from tf_ps.data import Layout, keys_of

    layouts, found = [Layout.from_json(text) for text in saved], []
    for column, values in by_column.items():
        reading: list[Layout | None] = [each for each in layouts if column in each.slots]
        # One that lacks the column refuses it, and says which there are.
        for layout in reading or [next(iter(layouts), None)]:
            for value, key in zip(values, keys_of(column, values, layout).tolist(), strict=True):
                if not value.strip():
                    raise click.UsageError(
                        f"Give a value after {column}=. An empty one has no row."
                    )
                found.append(NamedKey(f"{column}={value}", key, not layout or layout.tabular))
    return found
