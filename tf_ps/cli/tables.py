"""`tf-ps tables`: inspects and maintains tables, on servers or in their files."""

import functools
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import click

import tf_ps
from tf_ps.cli.storage_option import storage_option

Command = Callable[..., Any]


@dataclass(frozen=True)
class Place:
    """Where the command's tables are: on servers if there are any, and otherwise in folders."""

    servers: str | None
    storage_options: Any

    def _is_folder(self, table: str) -> bool:
        return not self.servers or "/" in table

    @contextmanager
    def cluster(self) -> Iterator["tf_ps.Cluster"]:
        if not self.servers:
            raise click.UsageError("Name the servers with --servers or TF_PS_SERVERS.")
        with tf_ps.connect(self.servers) as cluster:
            yield cluster

    @contextmanager
    def live(self, name: str) -> Iterator["tf_ps.Table"]:
        with self.cluster():
            table = tf_ps.Table.attach(name)
            table.storage_options = self.storage_options
            yield table

    def saved(self, path: str) -> Any:
        from tf_ps.storage.folder import Folder
        from tf_ps.storage.saved_rows import SavedRows

        return SavedRows(Folder(path, self.storage_options))

    @contextmanager
    def reading(self, table: str) -> Iterator[Any]:
        if self._is_folder(table):
            yield self.saved(table)
        else:
            with self.live(table) as live:
                yield live

    @contextmanager
    def editing(self, table: str, saves_back: bool = True) -> Iterator["tf_ps.Table"]:
        if not self._is_folder(table):
            with self.live(table) as live:
                yield live
            return
        opened = tf_ps.Table.open(
            table, storage_options=self.storage_options, cluster=tf_ps.embedded()
        )
        yield opened
        if saves_back:
            opened.save(table)


@click.group()
def tables() -> None:
    """Inspect and maintain tables.

    TABLE is a name on the --servers, or the folder of a saved table. While servers are given, write
    a folder with a slash, as in ./day1.
    """


def _command(name: str) -> Callable[[Command], click.Command]:
    """The function returns a dict or a list of dicts, which is printed."""

    def register(function: Command) -> click.Command:
        @click.option("--servers", envvar="TF_PS_SERVERS", metavar="HOST:PORT,...")
        @storage_option
        @click.option("--json", "as_json", is_flag=True, help="Print JSON.")
        @functools.wraps(function)
        def run(servers: str | None, storage_options: Any, as_json: bool, **given: Any) -> None:
            result = function(Place(servers, storage_options), **given)
            click.echo(json.dumps(result) if as_json else _as_text(result))

        return tables.command(name)(run)

    return register


def _as_text(result: dict[str, Any] | list[dict[str, Any]]) -> str:
    def cell(value: Any) -> str:
        if isinstance(value, dict):
            return " ".join(f"{key}:{cell(each)}" for key, each in value.items())
        if isinstance(value, list):
            return " ".join(map(cell, value))
        return f"{value:.6g}" if isinstance(value, float) else str(value)

    lines = (
        result.items() if isinstance(result, dict) else [*result[:1], *(r.values() for r in result)]
    )
    cells = [list(map(cell, line)) for line in lines]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells) or "(none)"


_table = click.argument("table")
_yes = click.option("--yes", is_flag=True, help="Do not ask first.")


def _live_rows(function: Command) -> Command:
    score = click.option("--min-score", default=0.0, help="Leave out rows that score less.")
    days = click.option("--max-unseen-days", type=int, help="And rows unseen for longer.")
    return score(days(function))


@_command("list")
@click.argument("folders", nargs=-1, metavar="[FOLDER]...")
def list_tables(place: Place, folders: Sequence[str]) -> Any:
    """List the servers' tables, or those saved in the folders."""

    def line(name: str, rows: int, settings: Any) -> dict[str, Any]:
        shown = ("dim", "wide", "precision", "optimizer")
        return {"name": name, "rows": rows, **{key: settings.schema()[key] for key in shown}}

    if folders:
        manifests = [place.saved(folder).manifest for folder in folders]
        return [{**line(m.table, m.rows, m.settings), "kind": m.kind} for m in manifests]
    with place.cluster() as cluster:
        live = [tf_ps.Table.attach(name) for name in cluster.tables()]
        return [line(table.name, _rows_now(table), table._settings) for table in live]


@_command("stats")
@_table
def stats(place: Place, table: str) -> Any:
    """Show a table's sizes and totals."""
    with place.reading(table) as rows:
        return rows.stats()


@_command("top")
@_table
@click.option("-n", "--count", default=10, type=click.IntRange(1), show_default=True)
def top(place: Place, table: str, count: int) -> Any:
    """Show the rows with the most shows."""
    with place.reading(table) as rows:
        return rows.top(count).to_pylist()


@_command("lookup")
@_table
@click.argument("keys", nargs=-1, required=True, type=int, metavar="KEY...")
def lookup(place: Place, table: str, keys: Sequence[int]) -> Any:
    """Show the rows that these keys have."""
    from tf_ps.table.arrays import as_keys

    with place.reading(table) as rows:
        return rows.rows(as_keys(keys)).to_pylist()


@_command("shrink")
@_table
def shrink(place: Place, table: str) -> Any:
    """Age, decay and evict, by the table's retention."""
    with place.editing(table) as target:
        return {"evicted": target.shrink(), "rows": len(target)}


@_command("clear")
@click.argument("table", required=False)
@click.option("--all", "every", is_flag=True, help="Every table on the servers.")
@_yes
def clear(place: Place, table: str | None, every: bool, yes: bool) -> Any:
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
def drop(place: Place, table: str, yes: bool) -> Any:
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
@click.argument("path")
def save(place: Place, table: str, path: str) -> Any:
    """Write a checkpoint."""
    with place.editing(table, saves_back=False) as source:
        source.save(path)
    return _written(place, path)


@_command("save-base")
@_table
@click.argument("path")
@_live_rows
def save_base(place: Place, table: str, path: str, **limits: Any) -> Any:
    """Export the rows for serving, and start a chain of deltas."""
    with place.editing(table, saves_back=False) as source:
        source.save_base(path, **limits)
    return _written(place, path)


@_command("save-delta")
@_table
@click.argument("path")
@_live_rows
@click.option("--min-delta-score", default=0.0, help="What a row must gain to be sent again.")
def save_delta(place: Place, table: str, path: str, **limits: Any) -> Any:
    """Export what changed on the servers since the last base or delta."""
    with place.live(table) as source:
        source.save_delta(path, **limits)
    return _written(place, path)


@_command("save-hot")
@_table
@click.argument("path")
@click.option("-n", "--count", required=True, type=click.IntRange(1))
def save_hot(place: Place, table: str, path: str, count: int) -> Any:
    """Export the most shown rows, for a cache."""
    with place.editing(table, saves_back=False) as source:
        source.save_hot(path, count)
    return _written(place, path)


def _fill(place: Place, name: str, paths: Sequence[str], read: Callable[..., None]) -> Any:
    """Makes the table, if it is absent, with the settings of the first path."""
    manifest = place.saved(paths[0]).manifest
    with place.cluster() as cluster:
        if name in cluster.tables() or manifest.kind == "delta":
            table = tf_ps.Table.attach(name)
        else:
            table = tf_ps.Table._from_settings(name, manifest.settings, cluster)
        table.storage_options = place.storage_options
        for path in paths:
            read(table, path)
        return {"table": name, "rows": len(table)}


@_command("load")
@_table
@click.argument("path")
@click.option("--weights-only", is_flag=True, help="A warm start: the optimisers begin afresh.")
def load(place: Place, table: str, path: str, weights_only: bool) -> Any:
    """Replace a table's rows on the servers with a checkpoint's."""
    return _fill(
        place, table, [path], functools.partial(tf_ps.Table.load, weights_only=weights_only)
    )


@_command("apply")
@_table
@click.argument("paths", nargs=-1, required=True, metavar="PATH...")
def apply(place: Place, table: str, paths: Sequence[str]) -> Any:
    """Take a base and deltas, in order, into a table on the servers."""
    return _fill(place, table, paths, tf_ps.Table.apply)


_RULE = click.Choice(["naive", "adagrad", "std_adagrad", "adam", "shared_adam"])


@_command("convert")
@click.argument("source")
@click.argument("path")
@click.option("--dim", required=True, type=click.IntRange(0), help="Paddle's embedx_dim.")
@click.option("--rule", default="adagrad", type=_RULE, show_default=True, help="The vector's.")
@click.option("--wide-rule", type=_RULE, help="embed_w's. By default, --rule.")
@click.option("--name", default="paddle", show_default=True, help="The table's name.")
@click.option("--padding-id", type=int, help="By default there is none, as in Paddle.")
def convert(
    place: Place, source: str, path: str, dim: int, rule: str, wide_rule: str | None, **named: Any
) -> Any:
    """Make a checkpoint of the sparse table that PaddlePaddle saved in SOURCE."""
    from tf_ps.settings.table_settings import check_name
    from tf_ps.storage import paddle
    from tf_ps.storage.folder import Folder
    from tf_ps.table.saving import save_blocks

    settings = paddle.settings_for(dim, rule, wide_rule or rule, named["padding_id"])
    saved = paddle.SavedTable(source, settings, rule, wide_rule, place.storage_options)
    folder = Folder(path, place.storage_options)
    save_blocks(folder, "checkpoint", check_name(named["name"]), settings, saved.blocks())
    return _written(place, path)


def _rows_now(table: Any) -> int:
    """Unlike len(), this does not wait for a load, which may be one that will never end."""
    return sum(info.rows for info in table._placed.describe())
