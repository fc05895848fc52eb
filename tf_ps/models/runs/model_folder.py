"""The folder that `tf-ps train --out` writes."""

import fcntl
import json
import logging
import math
import os
import tempfile
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import keras

from tf_ps.client.cluster import Cluster, embedded
from tf_ps.config.snapshots import Snapshots
from tf_ps.data import Layout
from tf_ps.distribute.asynchronous.shared_optimizer import shared_optimizer_of
from tf_ps.errors import TableError
from tf_ps.jobs.job import Job
from tf_ps.layers import table_config
from tf_ps.layers.table_state import rewinding
from tf_ps.models.runs.building import ready_to_train
from tf_ps.models.runs.click_model import ClickModel
from tf_ps.storage import locks
from tf_ps.storage.folder import Folder
from tf_ps.storage.json_text import parse_json
from tf_ps.storage.replacing import check_writable
from tf_ps.table import keras_file, snapshots
from tf_ps.table.table import Table, placed_of, rows_now

_logger = logging.getLogger("tf_ps")

_MODEL, _LAYOUT, _RUN, _TABLES = "model.keras", "layout.json", "run.json", "tables"
_RUN_VERSION = 1


class ModelFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.model_file, self.tables_directory = path / _MODEL, path / _TABLES

    def holds_a_model(self) -> bool:
        return self.model_file.is_file()

    def check_can_save(self) -> None:
        for name in (_MODEL, _LAYOUT, _RUN):
            check_writable(self.path / name, None)
        if os.path.lexists(self.tables_directory):
            check_writable(self.tables_directory / _MODEL, None)

    @contextmanager
    def held(self, is_resumed: bool) -> Iterator[None]:
        """Until a run has saved here. One that resumes would undo what others wrote meanwhile."""
        operation = (fcntl.LOCK_EX if is_resumed else fcntl.LOCK_SH) | fcntl.LOCK_NB
        with ExitStack() as stack:
            try:
                stack.enter_context(locks.holding(str(self.model_file), operation))
            except BlockingIOError:
                raise TableError(
                    f"Another command is changing the model in {self.path}. Wait for it to end, "
                    "or give this run another --out."
                ) from None
            yield

    def save(self, trained: ClickModel, flags: Mapping[str, Any]) -> None:
        """`flags` are what a later run must not change."""
        folder, tables = self.path, self.path.resolve() / _TABLES
        folder.mkdir(parents=True, exist_ok=True)
        for table in trained.tables:
            table.snapshots = Snapshots(directory=str(tables))
        run = {
            "version": _RUN_VERSION,
            "flags": flags,
            "table_ids": {table.name: _id_of(table) for table in trained.tables},
        }
        # Written aside and moved, so that a failure leaves an earlier model whole.
        with tempfile.TemporaryDirectory(dir=folder, prefix=".saving-") as scratch:
            trained.model.save(Path(scratch, _MODEL))
            Path(scratch, _LAYOUT).write_text(trained.layout.to_json(), encoding="utf-8")
            Path(scratch, _RUN).write_text(json.dumps(run, indent=1), encoding="utf-8")
            replaced = keras_file.checkpoints_of(folder / _MODEL)
            for name in (_MODEL, _LAYOUT, _RUN):
                os.replace(Path(scratch, name), folder / name)
        for name in replaced:
            _delete(tables, name)

    def layout(self) -> Layout:
        for name in (_MODEL, _LAYOUT):
            if not (self.path / name).is_file():
                raise TableError(
                    f"{self.path} has no {name}. Name the --out folder of `tf-ps train`."
                )
        return Layout.from_json((self.path / _LAYOUT).read_text(encoding="utf-8"))

    def flags(self) -> dict[str, Any]:
        return self._run().get("flags", {})

    def _run(self) -> dict[str, Any]:
        """Empty for a folder of the first format."""
        if not (self.path / _RUN).exists():
            return {}
        run = parse_json((self.path / _RUN).read_bytes())
        if not isinstance(run, dict) or run.get("version") != _RUN_VERSION:
            raise TableError(f"{self.path / _RUN} is damaged, or needs a newer tf_ps.")
        return run

    def load(self) -> ClickModel:
        """To predict with."""
        layout = self.layout()
        with self._loading_into(embedded()):
            return ClickModel(layout, keras.models.load_model(self.model_file, compile=False))

    def resume(self, job: Job, learning_rate: float | None, **options: Any) -> ClickModel:
        """With its tables and its optimiser as they were saved. Every process of the job calls it.

        Args:
            options: For the model, where they may differ from run to run.
        """
        layout, saved = self.layout(), self._config()
        is_live = self._is_on_the_servers(job.cluster)
        _barrier(job)
        before = saved["compile_config"]["optimizer"]["config"]["learning_rate"]
        kind = keras.saving.get_registered_object(saved["registered_name"])
        with warnings.catch_warnings(), self._loading_into(job.cluster):
            warnings.filterwarnings("ignore", "Skipping variable loading for optimizer")
            model = kind.from_config(saved["config"] | options)
            resumed = ready_to_train(layout, model, before, saved["compile_config"]["loss_weights"])
            with model.distribute_strategy.scope():
                model.optimizer.build(model.trainable_variables)
            with rewinding(job.is_chief and not is_live):
                model.load_weights(self.model_file)
        was_shared = saved["compile_config"]["optimizer"]["class_name"] == "SharedOptimizer"
        if was_shared != bool(shared_optimizer_of(model)) and job.is_chief:
            _logger.warning(
                "The tower's optimiser starts afresh: asynchronous workers keep its state on the "
                "servers, and only one of the two runs had such workers."
            )
        model.optimizer.learning_rate = before if learning_rate is None else learning_rate
        _barrier(job)
        for table in resumed.tables:
            len(table)  # learns of the chief's load
        return resumed

    def _table_configs(self) -> dict[str, dict[str, Any]]:
        model = self._config()["config"]
        users = model, *model.get("slot_tables", ())
        return {user["table"]["name"]: user["table"] for user in users}

    @contextmanager
    def _loading_into(self, cluster: Cluster) -> Iterator[None]:
        configs = self._table_configs().items()
        tables = {name: table_config.table_of(config, cluster) for name, config in configs}
        with table_config.using(tables), snapshots.found_in(str(self.tables_directory)):
            yield

    def _config(self) -> dict[str, Any]:
        try:
            with zipfile.ZipFile(self.model_file) as archive:
                return parse_json(archive.read("config.json"))
        except (KeyError, zipfile.BadZipFile) as error:
            raise TableError(f"{self.model_file} is damaged: {error}") from None

    def _is_on_the_servers(self, cluster: Cluster) -> bool:
        """Servers that outlive a run still have its rows. Any others there must not be lost."""
        present = self._table_configs().keys() & (cluster.tables() if cluster.addresses else ())
        tables = {name: Table.attach(name, cluster=cluster) for name in present}
        if not any(map(rows_now, tables.values())):
            return False
        live = {n: (_id_of(t), t.stats()["steps"], rows_now(t)) for n, t in tables.items()}
        ids = self._run().get("table_ids", {})
        with keras_file.reading(self.model_file, self.tables_directory) as folders:
            manifests = [folder.manifest() for folder in folders]
        saved = {each.table: (ids.get(each.table), each.step, each.rows) for each in manifests}
        if other := [name for name in self._table_configs() if live.get(name) != saved[name]]:
            raise TableError(
                f"Table '{other[0]}' is not the same on the servers as in {self.path}, and "
                "--resume would replace its rows in one of the two. Use other servers; or, to go "
                f"on from the folder's rows, run `tf-ps tables drop` for {', '.join(sorted(live))}."
            )
        return True


def _id_of(table: Table) -> str:
    return f"{placed_of(table).id:016x}"


def _barrier(job: Job) -> None:
    if job.role == "worker":
        job.barrier("resume", timeout=math.inf)


def _delete(tables: Path, name: str) -> None:
    """The new model is safe by now, so what cannot be deleted is no failure."""
    with suppress(OSError, TableError):
        Folder(tables / name).delete()
        for parent in (tables / name).parents[:2]:
            parent.rmdir()  # only if it is empty
