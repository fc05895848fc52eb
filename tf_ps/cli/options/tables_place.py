"""What the TABLE of `tf-ps tables` names: a table on servers, or a saved one."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import click

import tf_ps

if TYPE_CHECKING:
    from tf_ps.storage.files import StorageOptions
    from tf_ps.storage.saved_rows import SavedRows


@dataclass(frozen=True)
class Place:
    """Where the command's tables are: on servers if there are any, and otherwise in folders."""

    servers: str | None
    storage_options: "StorageOptions"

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

    def saved(self, path: str) -> "SavedRows":
        from tf_ps.storage.folder import Folder
        from tf_ps.storage.saved_rows import SavedRows

        return SavedRows(Folder(path, self.storage_options))

    @contextmanager
    def reading(self, table: str) -> Iterator["tf_ps.Table | SavedRows"]:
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
