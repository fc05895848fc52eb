"""Finds and removes the rows that a user has named, and says which names have none."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from tf_ps.cli.options.row_names import NamedKey
from tf_ps.cli.options.tables_place import Place

if TYPE_CHECKING:
    from tf_ps.storage.records import Keys
    from tf_ps.storage.saved_rows import SavedRows
    from tf_ps.table.table import Table


class Found(NamedTuple):
    named: NamedKey
    table: str
    row: dict[str, Any]


def find_rows(
    tables: Sequence[tuple[str, "Table | SavedRows"]], wanted: Sequence[NamedKey]
) -> list[Found]:
    """Keys come in their order, and then raw values in the order given."""
    rows = [
        (name, {row["key"]: row for row in table.rows(_keys(wanted)).to_pylist()})
        for name, table in tables
    ]
    found = [
        Found(named, table, by_key[named.key])
        for named in sorted(wanted, key=lambda named: 2**64 if named.is_raw_value else named.key)
        for table, by_key in rows
        if named.key in by_key
    ]
    with_rows = {each.named.name for each in found}
    for name in dict.fromkeys(named.name for named in wanted if named.name not in with_rows):
        click.echo(f"{name} has no row.", err=True)
    return found


def remove_rows(place: Place, table: str, wanted: Sequence[NamedKey]) -> int:
    """Returns how many rows went. Those of a folder's earlier saves go too, and are not counted."""
    from tf_ps.storage.saved_rows import SavedRows
    from tf_ps.table.removal import remove_saved

    keys = _keys(wanted)
    if not place.is_folder(table):
        with place.live(table) as live:
            found, removed = find_rows([(table, live)], wanted), live.remove(keys)
        _report(found)
        return removed
    saved = place.saved_tables(table)
    with saved.editing() as folders:
        chosen = place.choose(table, folders)
        tables = [(rows.manifest.table, rows) for rows in map(SavedRows, chosen)]
        names = [name for name, _ in tables]
        plain = [named.name for named in wanted if not named.is_hashed]
        if plain and len(names) > 1 and not place.chosen:
            raise click.UsageError(
                f"{plain[0]} may mean something else in each of the tables {', '.join(names)}. "
                "Give --table for each that it is to go from."
            )
        found = find_rows(tables, wanted)
        removed = sum(remove_saved(folder, keys) for folder in chosen)
        done = {folder.path for folder in folders}
        for folder in saved.earlier_saves():
            # A table that has since been renamed or left out may have a hashed key's row too.
            is_meant = folder.manifest().table in names or not (plain or place.chosen)
            if is_meant and folder.path not in done:
                remove_saved(folder, keys)
    _report(found)
    if remains := saved.what_remains():
        click.echo(remains, err=True)
    return removed


def _keys(wanted: Sequence[NamedKey]) -> "Keys":
    from tf_ps.table.arrays import as_keys

    return as_keys([named.key for named in wanted])


def _report(removed: Sequence[Found]) -> None:
    for named, table, _ in removed:
        click.echo(f"Removed {named.name} from table '{table}'.", err=True)
