"""`tf-ps tables`: inspects and maintains tables, on servers or in their files."""

import functools
import json
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import click

import tf_ps
from tf_ps.cli.options.named_rows import find_rows, remove_rows
from tf_ps.cli.options.row_names import named_keys
from tf_ps.cli.options.storage_option import storage_option
from tf_ps.cli.options.tables_place import Place
from tf_ps.cli.output.tables_output import Printed, as_text

if TYPE_CHECKING:
    from tf_ps.config.table_settings import TableSettings
    from tf_ps.storage.files import StorageOptions

Command = Callable[..., Printed]


@click.group()
def tables() -> None:
    """Inspect and maintain tables.

    TABLE is a name on the --servers, or a folder: a saved table, a model of `tf-ps train`, or an
    online job's output. While servers are given, write a folder with a slash, as in ./day1.
    """


def _command(name: str) -> Callable[[Command], click.Command]:
    def register(function: Command) -> click.Command:
        @click.option("--servers", envvar="TF_PS_SERVERS", metavar="HOST:PORT,...")
        @storage_option
        @click.option("--json", "as_json", is_flag=True, help="Print JSON.")
        @functools.wraps(function)
        def run(
            servers: str | None, storage_options: "StorageOptions", as_json: bool, **given: Any
        ) -> None:
            result = function(Place(servers, storage_options, given.pop("chosen", ())), **given)
            click.echo(json.dumps(result) if as_json else as_text(result))

        return tables.command(name)(run)

    return register


_table = click.argument("table")
_chosen = click.option(
    "--table", "chosen", multiple=True, metavar="NAME", help="Of a folder that has several."
)
_yes = click.option("--yes", is_flag=True, help="Do not ask first.")


def _rows(function: Command) -> Command:
    names = click.argument("keys", nargs=-1, required=True, metavar="KEY|COLUMN=VALUE...")
    layout = click.option(
        "--layout",
        metavar="PATH",
        help="How values became keys: a layout.json, a model folder or a job's output. By default "
        "the folder's own, and without one as in FeatureKeys.",
    )
    return names(layout(function))


def _live_rows(function: Command) -> Command:
    score = click.option("--min-score", default=0.0, help="Leave out rows that score less.")
    days = click.option("--max-unseen-days", type=int, help="And rows unseen for longer.")
    return score(days(function))


@_command("list")
@click.argument("folders", nargs=-1, metavar="[FOLDER]...")
def list_tables(place: Place, folders: Sequence[str]) -> Printed:
    """List the servers' tables, or those saved in the folders."""

    from tf_ps.table.table import rows_now, settings_of

    def line(name: str, rows: int, settings: "TableSettings") -> dict[str, Any]:
        shown = ("dim", "wide", "precision", "optimizer")
        return {"name": name, "rows": rows, **{key: settings.schema()[key] for key in shown}}

    if folders:
        manifests = []
        for path in folders:
            with place.saved_tables(path).reading() as saved:
                manifests += [folder.manifest() for folder in saved]
        return [{**line(m.table, m.rows, m.settings), "kind": m.kind} for m in manifests]
    with place.cluster() as cluster:
        live = [tf_ps.Table.attach(name) for name in cluster.tables()]
        return [line(table.name, rows_now(table), settings_of(table)) for table in live]


@_command("stats")
@_table
@_chosen
def stats(place: Place, table: str) -> Printed:
    """Show a table's sizes and totals."""
    with place.reading(table) as rows:
        return rows.stats()


@_command("top")
@_table
@_chosen
@click.option("-n", "--count", default=10, type=click.IntRange(1), show_default=True)
def top(place: Place, table: str, count: int) -> Printed:
    """Show the rows with the most shows."""
    with place.reading(table) as rows:
        return rows.top(count).to_pylist()


@_command("lookup")
@_table
@_chosen
@_rows
def lookup(place: Place, table: str, keys: Sequence[str], layout: str | None) -> Printed:
    """Show the rows of these keys or raw values, as in user=196."""
    wanted = named_keys(keys, lambda: place.layouts(table, layout))
    with place.reading_all(table) as tables:
        found = find_rows(tables, wanted)
    has_values = any(named.is_raw_value for named in wanted)
    return [
        ({"value": named.name} if has_values else {})
        | ({"table": name} if len(tables) > 1 else {})
        | row
        for named, name, row in found
    ]


@_command("remove")
@_table
@_chosen
@_rows
def remove(place: Place, table: str, keys: Sequence[str], layout: str | None) -> Printed:
    """Remove the rows of these keys or raw values, as in user=196.

    The next delta takes them out of serving. On servers, follow it with `purge`.
    """
    wanted = named_keys(keys, lambda: place.layouts(table, layout))
    return {"removed": remove_rows(place, table, wanted)}


@_command("purge")
def purge(place: Place) -> Printed:
    """Take the bytes of removed rows out of the servers' data directories."""
    with place.cluster() as cluster:
        cluster.purge()
        return {"purged": list(cluster.addresses)}


@_command("shrink")
@_table
@_chosen
def shrink(place: Place, table: str) -> Printed:
    """Age, decay and evict, by the table's retention."""
    with place.editing(table) as target:
        return {"evicted": target.shrink(), "rows": len(target)}


@_command("clear")
@click.argument("table", required=False)
@_chosen
@click.option("--all", "every", is_flag=True, help="Every table on the servers.")
@_yes
def clear(place: Place, table: str | None, every: bool, yes: bool) -> Printed:
    """Remove every row."""
    if bool(table) == every:
        raise click.UsageError("Name one TABLE, or give --all.")
    with place.editing(table) if table else place.cluster() as target:
        names = [table] if isinstance(target, tf_ps.Table) else target.tables()
        if not yes:
            click.confirm(
                f"Remove every row of {', '.join(map(str, names))}?", abort=True, err=True
            )
        target.clear()
        return {"cleared": names}


@_command("drop")
@_table
@_yes
def drop(place: Place, table: str, yes: bool) -> Printed:
    """Remove a table from the servers, schema and all."""
    with place.cluster() as cluster:
        if not yes and table in cluster.tables():
            click.confirm(f"Drop {table} with all its rows?", abort=True, err=True)
        cluster.drop(table)
        return {"dropped": table}


def _written(place: Place, path: str) -> dict[str, Any]:
    manifest = place.saved(path).manifest
    return {"path": path, "kind": manifest.kind, "id": manifest.id, "rows": manifest.rows}


@_command("save")
@_table
@_chosen
@click.argument("path")
def save(place: Place, table: str, path: str) -> Printed:
    """Write a checkpoint."""
    with place.editing(table, saves_back=False) as source:
        source.save(path)
    return _written(place, path)


@_command("save-base")
@_table
@_chosen
@click.argument("path")
@_live_rows
def save_base(place: Place, table: str, path: str, **limits: Any) -> Printed:
    """Export the rows for serving, and start a chain of deltas."""
    with place.editing(table, saves_back=False) as source:
        source.save_base(path, **limits)
    return _written(place, path)


@_command("save-delta")
@_table
@click.argument("path")
@_live_rows
@click.option("--min-delta-score", default=0.0, help="What a row must gain to be sent again.")
def save_delta(place: Place, table: str, path: str, **limits: Any) -> Printed:
    """Export what changed on the servers since the last base or delta."""
    with place.live(table) as source:
        source.save_delta(path, **limits)
    return _written(place, path)


@_command("save-hot")
@_table
@_chosen
@click.argument("path")
@click.option("-n", "--count", required=True, type=click.IntRange(1))
def save_hot(place: Place, table: str, path: str, count: int) -> Printed:
    """Export the most shown rows, for a cache."""
    with place.editing(table, saves_back=False) as source:
        source.save_hot(path, count)
    return _written(place, path)


@_command("load")
@_table
@click.argument("path")
@click.option("--weights-only", is_flag=True, help="A warm start: the optimisers begin afresh.")
def load(place: Place, table: str, path: str, weights_only: bool) -> Printed:
    """Replace a table's rows on the servers with a checkpoint's."""
    with place.receiving(table, path) as target:
        target.load(path, weights_only=weights_only)
        return {"table": table, "rows": len(target)}


@_command("apply")
@_table
@click.argument("paths", nargs=-1, required=True, metavar="PATH...")
def apply(place: Place, table: str, paths: Sequence[str]) -> Printed:
    """Take a base and deltas, in order, into a table on the servers."""
    with place.receiving(table, paths[0]) as target:
        for path in paths:
            target.apply(path)
        return {"table": table, "rows": len(target)}


_RULE = click.Choice(["naive", "adagrad", "std_adagrad", "adam", "shared_adam"])


@_command("convert")
@click.argument("source")
@click.argument("path")
@click.option("--dim", required=True, type=click.IntRange(0), help="Paddle's embedx_dim.")
@click.option("--rule", default="adagrad", type=_RULE, show_default=True, help="The vector's.")
@click.option("--wide-rule", type=_RULE, help="embed_w's. By default, --rule.")
@click.option("--accessor", help="Such as CtrDoubleAccessor. By default the values tell it.")
@click.option("--name", default="paddle", show_default=True, help="The table's name.")
@click.option("--padding-id", type=int, help="By default there is none, as in Paddle.")
def convert(place: Place, source: str, path: str, **options: Any) -> Printed:
    """Make a checkpoint of the sparse table that PaddlePaddle saved in SOURCE."""
    from tf_ps.table.saving import convert_paddle

    convert_paddle(source, path, place.storage_options, **options)
    return _written(place, path)
