"""Carries a table's rows through Keras' and TensorFlow's saving."""

import base64
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import keras
import numpy as np

from tf_ps.compat import private_api
from tf_ps.errors import TableError
from tf_ps.jobs.job import current_job, joins_others
from tf_ps.table import snapshots
from tf_ps.table.table import Table, handle_of, placed_of

_states: weakref.WeakValueDictionary[int, "TableState"] = weakref.WeakValueDictionary()
_rewinds: ContextVar[bool | None] = ContextVar("rewinds", default=None)
_row_loader: ContextVar[Callable[[Table, bytes], None] | None] = ContextVar(
    "row_loader", default=None
)


class TableState(keras.Layer):
    """One for each table, inside all of its layers. Keras saves a shared layer only once."""

    def __init__(self, table: Table) -> None:
        super().__init__(name=f"{table.name}_rows", dtype="float32")
        self.table = table
        self.stand_in = _RowsVariable(table)
        self.checkpointed = _CheckpointedRows(table)
        self._failure = ""
        self.built = True

    @classmethod
    def of(cls, table: Table) -> "TableState":
        state = _states.get(handle_of(table).id)
        if state is None:
            state = _states[handle_of(table).id] = cls(table)
        return state

    @staticmethod
    def has_other_handle(table: Table) -> bool:
        """Whether some layer reaches the same rows through another Table."""
        others = [state.table for state in _states.values() if state.table is not table]
        return any(placed_of(other).id == placed_of(table).id for other in others)

    def save_own_variables(self, store: Any) -> None:
        store["rows"] = np.frombuffer(
            snapshots.pack(self.table, private_api.file_being_saved()), np.uint8
        )

    def load_own_variables(self, store: Any) -> None:
        if "rows" not in store.keys():  # noqa: SIM118 (a store is not a dict)
            # After a failure Keras tries this layer's other paths, and reports only the last.
            raise ValueError(self._failure or f"This file has no rows for '{self.table.name}'.")
        self._failure = ""
        try:
            (_row_loader.get() or load_rows)(self.table, np.asarray(store["rows"]).tobytes())
        except (OSError, TableError, ValueError) as error:
            self._failure = str(error)
            raise


@contextmanager
def rewinding(allowed: bool) -> Iterator[None]:
    """For workers that all load the same weights, of which one may do it to the servers' tables."""
    token = _rewinds.set(allowed)
    try:
        yield
    finally:
        _rewinds.reset(token)


@contextmanager
def loading_rows_with(load: Callable[[Table, bytes], None]) -> Iterator[None]:
    """A model that is loaded meanwhile keeps empty tables, and `load` gets their saved rows."""
    token = _row_loader.set(load)
    try:
        yield
    finally:
        _row_loader.reset(token)


def _may_rewind(table: Table) -> bool:
    job, stated = current_job(), _rewinds.get()
    by_role = job.is_chief and not joins_others(job)
    return not table.cluster.addresses or (by_role if stated is None else stated)


def _leave_live(table: Table) -> None:
    if _rewinds.get() is None:
        warnings.warn(
            f"Table '{table.name}' stays as it is on the servers, where other workers may be "
            "training it. Only a chief that has not rejoined its job restores rows with the "
            "weights; table.load(...) works anywhere.",
            stacklevel=3,
        )


def load_rows(table: Table, blob: bytes, is_live: bool | None = None) -> None:
    """For Keras' hooks: unpacks the rows, unless that would undo other processes' training.

    Args:
        is_live: By default, whether the table has rows.
    """
    if not _may_rewind(table):
        return _leave_live(table)
    on_servers = private_api.is_loading_a_model() and table.cluster.addresses
    if on_servers and (len(table) if is_live is None else is_live):
        warnings.warn(
            f"Table '{table.name}' is live on the servers, so the model is attached to it and the "
            "saved rows are not loaded. To rewind it, call the model's load_weights now.",
            stacklevel=2,
        )
    else:
        snapshots.unpack(table, blob)


def is_stand_in(variable: keras.Variable) -> bool:
    return isinstance(variable, _RowsVariable)


def version(table: Table) -> float:
    """Changes when this process trains, clears or loads the table."""
    transport = placed_of(table).transport
    return float(hash((placed_of(table).id, transport.generation, transport.steps)) % 2**24)


class _WithRows(np.ndarray[Any, Any]):
    rows: snapshots.Temporary | None = None

    def __array_finalize__(self, source: Any) -> None:
        self.rows = getattr(source, "rows", None)

    def __array_wrap__(self, result: Any, *_: object, **__: object) -> Any:
        return np.asarray(result)  # an average of two models' weights has neither one's rows


class _RowsVariable(keras.Variable):
    """The table among a model's weights: `get_weights` snapshots it, `set_weights` restores it."""

    def __init__(self, table: Table) -> None:
        self._table = table
        super().__init__("zeros", (), "float32", trainable=False, autocast=False, name="rows")

    def numpy(self) -> Any:
        value = np.array(version(self._table), np.float32).view(_WithRows)
        if not _may_rewind(self._table):
            return value
        try:
            value.rows = snapshots.Temporary(self._table)
        except TableError as error:  # the other weights are still worth having
            warnings.warn(f"These weights lack table '{self._table.name}': {error}", stacklevel=2)
        return value

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        warnings.warn(
            f"The rows of table '{self._table.name}' cannot be turned into an array, so a legacy "
            ".h5 file will lack them. Save as .keras or .weights.h5.",
            stacklevel=2,
        )
        return np.array(version(self._table), np.float32)

    def assign(self, value: Any) -> Any:
        if not _may_rewind(self._table):
            _leave_live(self._table)
        elif rows := getattr(value, "rows", None):
            snapshots.restore(self._table, rows.path)
        elif isinstance(value, np.ndarray | np.generic) and value != version(self._table):
            warnings.warn(
                f"These weights do not carry the rows of table '{self._table.name}', which stays "
                "as it is. Use the arrays of get_weights() themselves, or a .keras or .weights.h5 "
                "file.",
                stacklevel=2,
            )
        return self.value


class _CheckpointedRows(private_api.WatchesSavedModel):
    """For tf.train.Checkpoint, which takes text."""

    def __init__(self, table: Table) -> None:
        self._table = table

    def serialize(self) -> str:
        return base64.b64encode(snapshots.pack(self._table, "tf.train.Checkpoint")).decode()

    def deserialize(self, text: str | bytes) -> None:
        if _may_rewind(self._table):
            snapshots.unpack(self._table, base64.b64decode(text))
        else:
            _leave_live(self._table)

    def on_saved_model(self) -> None:
        warnings.warn(
            f"This SavedModel will read the live table '{self._table.name}' through tf_ps's ops, "
            "and cannot be served without them. Use tf_ps.export(model, path).",
            stacklevel=2,
        )
