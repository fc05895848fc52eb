"""tf_ps.Table."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from tf_ps.client import maintenance
from tf_ps.client.cluster import Cluster, connection_of, default_cluster
from tf_ps.client.connection import PlacedTable
from tf_ps.client.maintenance import locked
from tf_ps.config import initializer as initializers
from tf_ps.config import optimizer_config
from tf_ps.config.admission import Admission
from tf_ps.config.checks import integer, number
from tf_ps.config.initializer import InitializerLike
from tf_ps.config.optimizer_config import OptimizerLike
from tf_ps.config.optimizers import LearningRate, Optimizer
from tf_ps.config.retention import Retention, Score
from tf_ps.config.snapshots import Snapshots
from tf_ps.config.table_settings import TableSettings, check_name
from tf_ps.config.tiering import Tiering
from tf_ps.errors import TableError
from tf_ps.jobs.job import current_job
from tf_ps.protos import tf_ps_pb2 as pb
from tf_ps.storage import paddle, records
from tf_ps.storage.files import StorageOptions
from tf_ps.storage.folder import Folder
from tf_ps.table import loading, removal, saving, transfer
from tf_ps.table.arrays import as_keys, as_rows, as_slots, per_key
from tf_ps.table.handle import Handle

logger = logging.getLogger("tf_ps")

Path = str | os.PathLike[str]
_SUMMED = (
    *("rows", "full_rows", "row_bytes", "allocated_bytes", "evicted_for_memory", "show", "click"),
    *("rows_on_disk", "disk_bytes"),
)


class Table:
    """Rows of weights under 64-bit keys, in this process or on servers.

    A row has `width` weights: the wide weight if there is one, and then the `dim` of its vector.
    Any call can raise `ServerUnavailableError` if a server does not answer in time.

    Args:
        name: On servers, the table's identity: the same name attaches to the same rows. Policy
            arguments that are left out then stay as they are.
        dim: The width of the vector.
        wide: Adds one scalar weight to each row. In arrays of rows it is the first column.
        optimizer: From `tf_ps.optimizers`, or the matching Keras optimiser or its name. By default
            `ShowAdagrad(0.1, initial_g2sum=0.3)`.
        wide_optimizer: For the wide weight. By default, `optimizer`.
        initializer: Keras' zeros, constant, uniform, normal or truncated normal. By default uniform
            within 0.01.
        wide_initializer: By default zeros.
        seed: With the key, it decides a row's first values and every random draw.
        padding_id: The id that reads as zeros and never has a row. None makes every id a key.
        precision: How vectors are stored: "float32", "float16", "bfloat16" or "int8".
        counts: False saves 20 bytes a row. The table then keeps no shows, clicks or scores, and
            refuses what needs them.
        admission: From tf_ps.admission. By default a key has its weights from its first push.
        retention: Which rows `shrink` and the memory budget evict. By default none.
        score: How shows and clicks make the score that those policies use.
        tiering: Keeps only the often-used rows in memory, and the others on disk.
        read_only: This handle cannot train or edit the rows. It can still `load` and `apply`.
        snapshots: How Keras' saving carries the table.
        storage_options: For pyarrow's file system, when a path is an object store's URL.
        cluster: Where the table lives. By default the cluster that was opened last, or else this
            process.

    Raises:
        ValueError: An argument is out of range, or the servers have a table of this name with
            another schema.
        TypeError: An argument has the wrong type.

    Examples:
        >>> table = tf_ps.Table("ads", dim=2, optimizer="sgd", initializer="zeros")
        >>> table.push([7, 7], [[100, 0], [0, -200]])
        >>> table.lookup([7, 8]).tolist()
        [[-1.0, 2.0], [0.0, 0.0]]
    """

    snapshots: Snapshots
    storage_options: StorageOptions

    def __init__(
        self,
        name: str,
        dim: int,
        *,
        wide: bool = False,
        optimizer: "OptimizerLike | None" = None,
        wide_optimizer: "OptimizerLike | None" = None,
        initializer: "InitializerLike | None" = None,
        wide_initializer: "InitializerLike | None" = None,
        seed: int = 0,
        padding_id: int | None = 0,
        precision: str = "float32",
        counts: bool = True,
        admission: Admission | None = None,
        retention: Retention | None = None,
        score: Score | None = None,
        tiering: Tiering | None = None,
        read_only: bool = False,
        snapshots: Snapshots | None = None,
        storage_options: StorageOptions = None,
        cluster: Cluster | None = None,
    ) -> None:
        def given(convert: Callable[..., object], **arguments: Any) -> dict[str, Any]:
            return {key: convert(value) for key, value in arguments.items() if value is not None}

        policy = {
            **given(optimizer_config.get, optimizer=optimizer, wide_optimizer=wide_optimizer),
            **given(lambda value: value, admission=admission, retention=retention, score=score),
            **given(lambda value: value, tiering=tiering),
        }
        starts = given(initializers.get, initializer=initializer, wide_initializer=wide_initializer)
        settings = TableSettings(
            dim, wide, precision, seed, padding_id, counts=counts, **starts, **policy
        )
        self._open(name, settings, policy, cluster, read_only)
        self.snapshots, self.storage_options = snapshots or Snapshots(), storage_options

    @classmethod
    def attach(
        cls, name: str, *, read_only: bool = False, cluster: Cluster | None = None
    ) -> "Table":
        """Opens a table that exists on the servers, with the settings that it has there.

        Args:
            name: The table's name.
            read_only: The handle cannot train or edit the rows.
            cluster: Its servers. By default the cluster that was opened last.

        Returns:
            A handle of the table.

        Raises:
            TableError: There is no such table.
        """
        table = cls.__new__(cls)
        table._open(name, None, {}, cluster, read_only)
        return table

    @classmethod
    def open(
        cls,
        path: Path,
        *,
        name: str | None = None,
        storage_options: StorageOptions = None,
        cluster: Cluster | None = None,
    ) -> "Table":
        """Makes a new table with the settings and the rows of a saved one.

        Args:
            path: The folder of a checkpoint, a base or a hot subset.
            name: By default the saved table's name.
            storage_options: Arguments for pyarrow's file system, when a path is an object store's
                URL.
            cluster: Where the table lives. By default the cluster that was opened last, or else
                this process.

        Returns:
            The loaded table.

        Raises:
            TableError: The folder is missing or damaged, or the servers have rows under this name.
        """
        manifest = Folder(path, storage_options).manifest()
        table = cls._from_settings(name or manifest.table, manifest.settings, cluster)
        table.storage_options = storage_options
        with locked("load", table._placed):
            if len(table):
                raise TableError(
                    f"Table '{table.name}' has rows on the servers, which opening {path} would "
                    "replace. Give another `name`, or cluster=tf_ps.embedded(); or attach to it "
                    "and `load`."
                )
            (table.load if manifest.kind == "checkpoint" else table.apply)(path)
        return table

    @classmethod
    def _from_settings(
        cls, name: str, settings: TableSettings, cluster: Cluster | None, read_only: bool = False
    ) -> "Table":
        """A table that exists already keeps its policy."""
        table = cls.__new__(cls)
        table._open(name, settings, {}, cluster, read_only)
        table._handle.use(table._settings.with_rates_of(settings))
        return table

    def _open(
        self,
        name: str,
        settings: TableSettings | None,
        policy: dict[str, Any],
        cluster: Cluster | None,
        read_only: bool,
    ) -> None:
        """What `policy` leaves out stays as it is on the servers."""
        if not isinstance(cluster, Cluster | None):
            raise TypeError(f"`cluster` must come from tf_ps.connect(...), but is {cluster!r}.")
        self._cluster, self.read_only = cluster or default_cluster(), read_only
        self.snapshots = Snapshots()
        self.storage_options = None
        self._placed = connection_of(self._cluster).open(check_name(name), settings)
        if rows := self._placed.rows_when_opened:
            job = current_job()  # the others expect what the chief has put there
            log = logger.warning if job.is_chief or job.rejoined else logger.info
            log("Attached to table '%s', which has %d rows on the servers.", name, rows)
        self._handle = Handle(self._placed, replace(self._placed.settings, **policy))
        if not read_only and self._settings.to_json() != self._placed.settings.to_json():
            self._placed.set_policy(self._settings)

    @property
    def _settings(self) -> TableSettings:
        return self._handle.settings

    @property
    def name(self) -> str:
        """The table's name."""
        return self._placed.name

    @property
    def dim(self) -> int:
        """The width of a row's vector."""
        return self._settings.dim

    @property
    def wide(self) -> bool:
        """Whether a row also has a wide weight."""
        return self._settings.wide

    @property
    def padding_id(self) -> int | None:
        """The id that reads as zeros and never has a row, if any."""
        return self._settings.padding_id

    @property
    def cluster(self) -> Cluster:
        """Where the table lives."""
        return self._cluster

    @property
    def learning_rate(self) -> float:
        """The next update's rate. Set it to a number or a Keras schedule, at any time.

        The wide weight follows it unless there is a `wide_optimizer`.
        """
        return self._handle.rates_now()[0][0]

    @learning_rate.setter
    def learning_rate(self, rate: LearningRate) -> None:
        optimizer = replace(self.optimizer, learning_rate=rate)
        self._handle.use(replace(self._settings, optimizer=optimizer))

    @property
    def optimizer(self) -> Optimizer:
        """The vectors' optimiser. It can be set to another of the same kind."""
        return self._settings.optimizer

    @optimizer.setter
    def optimizer(self, optimizer: OptimizerLike) -> None:
        change_policy(self, optimizer=optimizer_config.get(optimizer))

    @property
    def wide_optimizer(self) -> Optimizer | None:
        """The wide weights' own optimiser, if any. It can be set to another of the same kind."""
        return self._settings.effective_wide_optimizer if self.wide else None

    @wide_optimizer.setter
    def wide_optimizer(self, optimizer: OptimizerLike) -> None:
        change_policy(self, wide_optimizer=optimizer and optimizer_config.get(optimizer))

    @property
    def admission(self) -> Admission | None:
        """When a key gets its weights. It can be set at any time."""
        return self._settings.admission

    @admission.setter
    def admission(self, admission: Admission | None) -> None:
        change_policy(self, admission=admission)

    @property
    def retention(self) -> Retention:
        """Which rows are evicted. It can be set at any time."""
        return self._settings.retention

    @retention.setter
    def retention(self, retention: Retention | None) -> None:
        change_policy(self, retention=retention or Retention())

    @property
    def score(self) -> Score:
        """How a row's score is computed. It can be set at any time."""
        return self._settings.score

    @score.setter
    def score(self, score: Score) -> None:
        change_policy(self, score=score)

    @property
    def tiering(self) -> Tiering | None:
        """How many rows stay in memory. It can be set at any time.

        After it is set to None, the rows that are on disk come back as they are used.
        """
        return self._settings.tiering

    @tiering.setter
    def tiering(self, tiering: Tiering | None) -> None:
        change_policy(self, tiering=tiering)

    def __repr__(self) -> str:
        where = ",".join(self._cluster.addresses) or "embedded"
        return f"<tf_ps.Table '{self.name}' dim={self.dim} wide={self.wide} {where}>"

    def lookup(self, keys: ArrayLike, training: bool = False) -> NDArray[np.float32]:
        """Reads weights, with all of this process's pushes applied. It changes nothing.

        Args:
            keys: Integers of any shape.
            training: A key without a row reads as its initial values, and not as zeros.

        Returns:
            float32 of shape `keys.shape + (width,)`.

        Raises:
            TypeError: The keys are not integers.
        """
        keys = as_keys(keys)
        rows = np.empty((*keys.shape, self._settings.width), np.float32)
        self._handle.client.lookup(keys, bool(training), rows)
        return rows

    def push(
        self,
        keys: ArrayLike,
        gradients: ArrayLike,
        show: ArrayLike | None = None,
        click: ArrayLike | None = None,
        *,
        slot: ArrayLike | None = None,
    ) -> None:
        """Queues one update, which makes rows for new keys. Repeated keys are summed.

        Args:
            keys: Integers of any shape.
            gradients: Of shape `keys.shape + (width,)`.
            show: One number, or one for each key. By default 1.
            click: One number, or one for each key. By default 0.
            slot: The number of the slot that the rows record: one, or one for each key.

        Raises:
            ValueError: A shape does not fit, or a value is not finite. No row has changed.
            TableError: The table is read-only, or an earlier push failed.
        """
        check_writable(self)
        keys = as_keys(keys)
        gradients = as_rows("gradients", gradients, keys, self._settings.width)
        counts = np.empty((keys.size, 2), np.float32)
        counts[:, 0] = 1 if show is None else per_key("show", show, keys, np.float32)
        counts[:, 1] = 0 if click is None else per_key("click", click, keys, np.float32)
        slots = np.zeros(0, np.int32) if slot is None else as_slots(slot, keys)
        rates = self._handle.rates_now()
        with self._placed.catching_up():
            self._handle.client.push(keys, gradients, counts, np.ascontiguousarray(slots), *rates)

    def flush(self) -> None:
        """Waits until this process's pushes are acknowledged.

        Raises:
            TableError: One of them failed.
        """
        self._placed.flush()

    def __len__(self) -> int:
        return sum(info.rows for info in self._placed.describe(after_load=True))

    def __bool__(self) -> bool:
        return True

    def stats(self) -> dict[str, Any]:
        """Counts the table's rows, bytes, shows and clicks.

        Returns:
            A dict with `rows`, `row_bytes`, `allocated_bytes`, `show`, `click` and more. The
            manual's page on tables explains each entry.
        """
        infos = self._placed.describe(with_totals=True, after_load=True)
        by_slot = sum((Counter(dict(info.rows_by_slot)) for info in infos), Counter[int]())
        sums = {name: sum(getattr(info, name) for info in infos) for name in _SUMMED}
        hits, misses = (
            sum(getattr(i, name) for i in infos) for name in ("memory_hits", "disk_hits")
        )
        return {
            **sums,
            "rows_in_memory": sums["rows"] - sums["rows_on_disk"],
            "hit_rate": hits / (hits + misses) if misses else 1.0,
            "rows_by_server": self._placed.rows_by_process(infos),
            "rows_by_slot": dict(sorted(by_slot.items())),
            "steps": max(self._placed.transport.steps, *(info.step for info in infos)),
            "skipped_steps": self._handle.client.skipped_steps,
            "prefetch_hits": self._handle.client.prefetch_hits,
        }

    def rows(self, keys: ArrayLike | None = None) -> pa.Table:
        """Reads whole rows, with their counts.

        Args:
            keys: By default all. Keys without a row are left out.

        Returns:
            An Arrow table in the order of its `key` column, with `weights`, `show`, `click` and the
            other columns of a base.
        """
        dtype = records.record_type(self._settings, False)
        return records.in_key_order(self._blocks(keys, with_state=False), dtype)

    def top(self, count: int) -> pa.Table:
        """Reads the rows with the most shows.

        Args:
            count: How many.

        Returns:
            An Arrow table like that of `rows`, with the most shown row first.

        Raises:
            ValueError: The table keeps no counts.
        """
        self._settings.check_counts("`top`")
        rows = transfer.most_shown(self._placed, integer("count", count, 1, 2**31), pb.Selection())
        return records.to_arrow(rows, False)

    def assign(self, keys: ArrayLike, rows: ArrayLike) -> None:
        """Sets weights, such as pretrained ones, and resets their optimiser state. Counts stay.

        Args:
            keys: Integers of any shape.
            rows: Of shape `keys.shape + (width,)`.

        Raises:
            ValueError: The shapes do not fit, or a weight is not finite. No row has changed.
            TableError: The table is read-only.
        """
        check_writable(self)
        keys = as_keys(keys)
        block = np.zeros(keys.size, records.record_type(self._settings, False))
        block["weights"] = as_rows("rows", rows, keys, self._settings.width)
        block["key"], block["stage"] = keys.reshape(-1), records.STAGE_FULL
        if self.padding_id is not None:
            block = records.select(block, block["key"] != self.padding_id)
        if len(bad := block["key"][~np.isfinite(block["weights"]).all(1)]):
            raise ValueError(f"The row for key {bad[0]} is not finite, so none was assigned.")
        self._write([block], pb.WriteRowsRequest.ASSIGN, with_state=False)

    def remove(self, keys: ArrayLike) -> int:
        """Forgets keys: their weights, optimiser state and counts, also those kept for admission.

        The next delta takes them out of serving. This process's earlier pushes come first, and any
        later push makes a new row. `Cluster.purge` takes the bytes off the servers' disks.

        Args:
            keys: Integers of any shape. `tf_ps.data.keys_of` makes them of raw values.

        Returns:
            The number of rows that were removed. Keys without a row are passed over.

        Raises:
            TableError: The table or the token is read-only, or a server failed. Some rows may have
                gone by then, and the call can be made again.

        Examples:
            >>> table = tf_ps.Table("users", dim=2)
            >>> table.assign([7, 8], [[1, 2], [3, 4]])
            >>> table.remove([7, 9]), len(table)
            (1, 1)
        """
        check_writable(self)
        try:
            return removal.remove(self._placed, as_keys(keys))
        finally:
            self._handle.client.forget_prefetched()

    def shrink(self) -> int:
        """Ages every row by a day, decays its counts, and evicts by the table's `retention`.

        Returns:
            The number of rows that were evicted.

        Raises:
            TableError: The table is read-only.
        """
        return self._shrink(age=True, evict=True)

    def _shrink(self, age: bool, evict: bool) -> int:
        check_writable(self)
        with locked("shrink", self._placed):
            self.flush()
            counts = self._placed.each("Shrink", pb.ShrinkRequest, age=age, evict=evict)
        self._handle.client.forget_prefetched()
        return sum(answer.count for answer in counts)

    def clear(self) -> None:
        """Removes every row."""
        check_writable(self)
        maintenance.clear(self._placed)

    def copy_to(self, other: "Table", keys: ArrayLike | None = None) -> None:
        """Writes rows over another table's. That table's other rows stay.

        Args:
            other: It gets the optimiser state too, if it has the same kinds of optimiser.
            keys: Which rows to copy. By default all.

        Raises:
            ValueError: The two tables' rows have different widths.
        """
        check_writable(other)
        if difference := self._settings.schema_difference(other._settings, ("dim", "wide")):
            raise ValueError(f"Table '{self.name}' does not fit '{other.name}': its {difference}.")
        other._settings.warn_if_hiding(self._settings, other.name)
        optimizers = ("optimizer", "wide_optimizer")
        with_state = not self._settings.schema_difference(other._settings, optimizers)
        with locked("copy", self._placed, other._placed):
            other._write(self._blocks(keys, with_state), pb.WriteRowsRequest.MERGE, with_state)

    def _blocks(self, keys: ArrayLike | None, with_state: bool) -> Iterator[records.Records]:
        if keys is None:
            return transfer.scan(self._placed, with_state)
        return transfer.read(self._placed, as_keys(keys), with_state)

    def _write(
        self,
        blocks: Iterable[records.Records],
        mode: pb.WriteRowsRequest.Mode,
        with_state: bool,
    ) -> None:
        try:
            transfer.overwrite(self._placed, blocks, mode, with_state)
        finally:
            self._handle.client.forget_prefetched()

    def _folder(self, path: Path) -> Folder:
        return Folder(path, self.storage_options)

    def save(self, path: Path) -> None:
        """Writes a checkpoint, exact to the bit. An earlier one stays whole until it is done.

        Args:
            path: A folder, or an object store's URL.

        Raises:
            TableError: The folder holds another table or another kind of save, or a write failed.
        """
        saving.save_checkpoint(self._handle, self._folder(path))

    def load(self, path: Path, *, weights_only: bool = False) -> None:
        """Replaces the rows with a checkpoint's. The table keeps its own policy.

        Args:
            path: A folder that `save` wrote.
            weights_only: The optimisers start afresh, and only `dim` and `wide` must match.

        Raises:
            TableError: The checkpoint is missing or damaged. The table is then as it was.
            ValueError: The checkpoint has another schema.
        """
        loading.load(self._placed, self._folder(path), weights_only)

    def load_paddle(
        self,
        path: Path,
        *,
        rule: str | None = None,
        wide_rule: str | None = None,
        accessor: str | None = None,
    ) -> None:
        """Replaces the rows with those of a sparse table that PaddlePaddle saved as text.

        Args:
            path: The folder of one table's parts, such as "MODEL/000".
            rule: The optimiser that wrote the vectors: naive, adagrad, std_adagrad, adam or
                shared_adam. By default the equivalent of this table's. If it is another, the
                optimiser starts afresh.
            wide_rule: The same for the wide weights.
            accessor: CtrCommonAccessor, CtrDoubleAccessor or CtrDymfAccessor. By default it is
                inferred from the values.

        Raises:
            ValueError: The files do not fit this table, or any accessor.
        """
        options = self.storage_options
        saved = paddle.SavedTable(path, self._settings, rule, wide_rule, options, accessor)
        loading.load_paddle(self._placed, saved)

    def save_base(
        self, path: Path, *, min_score: float = 0, max_unseen_days: int | None = None
    ) -> None:
        """Writes a base for serving: the live rows, without optimiser state.

        Args:
            path: A folder, or an object store's URL.
            min_score: Rows that score less are left out.
            max_unseen_days: Rows that have gone unseen for longer are left out.

        Raises:
            TableError: The folder holds another table or another kind of save, or a write failed.
        """
        self._publish(path, saving.live_rows(min_score, max_unseen_days, kind="BASE"))

    def save_delta(
        self,
        path: Path,
        *,
        min_score: float = 0,
        max_unseen_days: int | None = None,
        min_delta_score: float = 0,
    ) -> None:
        """Writes a delta for serving: what has changed or gone since the last base or delta.

        Args:
            path: A folder, or an object store's URL.
            min_score: Rows that score less are not live, and serving loses them.
            max_unseen_days: Nor are rows that have gone unseen for longer.
            min_delta_score: A row that serving has is sent again once it has gained this score.

        Raises:
            TableError: There has been no base, the folder holds another save, or a write failed.
        """
        gain = number("min_delta_score", min_delta_score)
        rows = saving.live_rows(min_score, max_unseen_days, kind="DELTA", min_delta_score=gain)
        self._publish(path, rows)

    def _publish(self, path: Path, selection: pb.Selection) -> None:
        check_writable(self)
        saving.publish(self._handle, self._folder(path), selection)

    def save_hot(self, path: Path, count: int) -> None:
        """Writes the most shown rows, for a cache. The chain of deltas is not affected.

        Args:
            path: A folder, or an object store's URL.
            count: How many rows.

        Raises:
            ValueError: The table keeps no counts.
        """
        count = integer("count", count, 1, 2**31)
        self._settings.check_counts("`save_hot`")
        saving.save_hot(self._handle, self._folder(path), count)

    def apply(self, path: Path, *, side_by_side: bool = False) -> None:
        """Takes in a base, which replaces the rows, or a delta, which each server shows atomically.

        Args:
            path: A folder that `save_base` or `save_delta` wrote.
            side_by_side: The old rows keep serving while a base loads, which takes memory for both.
                Otherwise lookups wait.

        Raises:
            TableError: The folder is missing or damaged, or the delta is not the next in order.
        """
        with loading.applying(self._placed, self._folder(path), side_by_side):
            pass
        self._handle.client.forget_prefetched()


# What follows is for the rest of tf_ps. As members of Table, they would be promised to users.


def handle_of(table: Table) -> Handle:
    return table._handle


def placed_of(table: Table) -> PlacedTable:
    return table._placed


def settings_of(table: Table) -> TableSettings:
    return table._settings


def table_from_settings(
    name: str, settings: TableSettings, cluster: Cluster | None, read_only: bool = False
) -> Table:
    return Table._from_settings(name, settings, cluster, read_only)


def change_policy(table: Table, **policy: Any) -> None:
    check_writable(table)
    table._handle.describe()
    settings = replace(table._settings, **policy)
    if difference := table._settings.schema_difference(settings):
        raise ValueError(
            f"The schema of table '{table.name}' is fixed: its {difference}. Save it, and load "
            "it into a new table with weights_only=True."
        )
    table._placed.set_policy(settings)
    table._handle.use(settings)


def check_writable(table: Table) -> None:
    if table.read_only:
        raise TableError(f"Table '{table.name}' is read-only.")


def rows_now(table: Table) -> int:
    """Unlike len(), this does not wait for a load, which may be one that will never end."""
    return sum(info.rows for info in table._placed.describe())
