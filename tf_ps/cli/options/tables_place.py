"""What the TABLE of `tf-ps tables` names: a table on servers, or a folder with saved ones."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import click

import tf_ps

if TYPE_CHECKING:
    from tf_ps.cli.options.saved_tables import SavedTables
    from tf_ps.storage.files import StorageOptions
    from tf_ps.storage.folder import Folder
    from tf_ps.storage.saved_rows import SavedRows


@dataclass(frozen=True)
class Place:
    """Where the command's tables are: on servers if there are any, and otherwise in folders."""

    servers: str | None
    storage_options: "StorageOptions"
    chosen: Sequence[str] = ()  # of a folder's tables. By default all are.

    def is_folder(self, table: str) -> bool:
        return not self.servers or "/" in table

    @contextmanager
    def cluster(self) -> Iterator["tf_ps.Cluster"]:
        if not self.servers:
            raise click.UsageError("Name the servers with --servers or TF_PS_SERVERS.")
        with tf_ps.connect(self.servers) as cluster:
            yield cluster

    @contextmanager
    def live(self, name: str) -> Iterator["tf_ps.Table"]:
        if self.chosen:
            raise click.UsageError(f"--table chooses among a folder's tables, and {name} is none.")
        with self.cluster():
            table = tf_ps.Table.attach(name)
            table.storage_options = self.storage_options
            yield table

    def saved(self, path: str) -> "SavedRows":
        from tf_ps.storage.folder import Folder
        from tf_ps.storage.saved_rows import SavedRows

        return SavedRows(Folder(path, self.storage_options))

    def saved_tables(self, path: str) -> "SavedTables":
        from tf_ps.cli.options.saved_tables import saved_tables

        return saved_tables(path, self.storage_options)

    def layouts(self, table: str, given: str | None) -> list[str]:
        """As JSON: those of a layout's file or folder, if one is `given`, or the table's own."""
        if given and os.path.isfile(given):
            return [Path(given).read_text(encoding="utf-8")]
        if not given:
            return self.saved_tables(table).layouts() if self.is_folder(table) else []
        if not (layouts := self.saved_tables(given).layouts()):
            raise click.UsageError(f"{given} has no layout. Name a model folder or a job's output.")
        return layouts

    @contextmanager
    def reading_all(self, table: str) -> Iterator[list[tuple[str, "tf_ps.Table | SavedRows"]]]:
        """Each chosen table, after its name."""
        from tf_ps.storage.saved_rows import SavedRows

        if self.is_folder(table):
            with self.saved_tables(table).reading() as folders:
                saved = map(SavedRows, self.choose(table, folders))
                yield [(each.manifest.table, each) for each in saved]
        else:
            with self.live(table) as live:
                yield [(table, live)]

    @contextmanager
    def reading(self, table: str) -> Iterator["tf_ps.Table | SavedRows"]:
        with self.reading_all(table) as found:
            check_is_one(table, [name for name, _ in found])
            yield found[0][1]

    @contextmanager
    def editing(self, table: str, saves_back: bool = True) -> Iterator["tf_ps.Table"]:
        from tf_ps.table.saving import save_checkpoint
        from tf_ps.table.table import handle_of

        if not self.is_folder(table):
            with self.live(table) as live:
                yield live
            return
        saved = self.saved_tables(table)
        with saved.editing() if saves_back else saved.reading() as folders:
            folder, *_ = chosen = self.choose(table, folders)
            check_is_one(table, [each.manifest().table for each in chosen])
            opened = tf_ps.Table.open(
                folder.path, storage_options=self.storage_options, cluster=tf_ps.embedded()
            )
            yield opened
            if saves_back:  # under its id, by which an online job knows its own saves
                save_checkpoint(handle_of(opened), folder, folder.manifest().id)

    def choose(self, table: str, folders: list["Folder"]) -> list["Folder"]:
        names = [folder.manifest().table for folder in folders]
        if not names:
            raise click.UsageError(f"{table} holds no tables.")
        if unknown := set(self.chosen) - set(names):
            raise click.UsageError(
                f"{table} has no table '{min(unknown)}'. Its tables are {', '.join(names)}."
            )
        wanted = self.chosen or names
        return [folder for folder, name in zip(folders, names, strict=True) if name in wanted]

    @contextmanager
    def receiving(self, name: str, path: str) -> Iterator["tf_ps.Table"]:
        """On the servers. If it is absent, it is made with the settings saved at `path`."""
        from tf_ps.table.table import table_from_settings

        manifest = self.saved(path).manifest
        with self.cluster() as cluster:
            if name in cluster.tables() or manifest.kind == "delta":
                table = tf_ps.Table.attach(name)
            else:
                table = table_from_settings(name, manifest.settings, cluster)
            table.storage_options = self.storage_options
            yield table


def check_is_one(table: str, names: Sequence[str]) -> None:
    if len(names) > 1:
        raise click.UsageError(
            f"{table} has the tables {', '.join(names)}. Choose one with --table."
        )
