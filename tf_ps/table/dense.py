"""tf_ps.DenseTable."""

import hashlib
import json
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tf_ps.client.cluster import Cluster
from tf_ps.config import optimizer_config
from tf_ps.config.checks import integer
from tf_ps.config.optimizer_config import OptimizerLike
from tf_ps.config.optimizers import LearningRate, Optimizer, ShowAdagrad
from tf_ps.errors import TableError
from tf_ps.protos import tf_ps_pb2 as pb
from tf_ps.storage.files import StorageOptions
from tf_ps.storage.saved_rows import SavedRows
from tf_ps.table.table import Path, Table

# Part of the stored format, as is `_keys_of`: each array in turn is cut into rows of this many
# values, its last one filled up with zeros.
BLOCK = 256
# A request costs a server as much as sending a few of these runs, so none is split further.
_ROWS_IN_A_RUN = 256


class DenseTable:
    """A fixed list of arrays, such as a tower's weights, that many processes read and update.

    It is kept as a `Table` with one row for each block of values, spread over the servers, and has
    that table's guarantees. A read may see one server's blocks before another worker's push, and
    another server's after it.

    Args:
        name: On servers, the table's identity, in the same space as the sparse tables' names.
        shapes: The shape of each array. They are fixed when the table is made.
        optimizer: From tf_ps.optimizers, or the matching Keras optimiser or its name. DecayedSum
            keeps statistics. `clipnorm` is of all the arrays together.
        storage_options: Arguments for pyarrow's file system, when a path is an object store's URL.
        cluster: Where the table lives. By default the cluster that was opened last, or else this
            process.

    Raises:
        ValueError: The shapes hold no values, or differ from those of the table of this name on the
            servers; or the optimiser is `ShowAdagrad`.

    Examples:
        >>> table = tf_ps.DenseTable("tower", [(2,), ()], optimizer=tf_ps.optimizers.SGD(0.5))
        >>> table.assign([[1, 2], 3])
        >>> table.push([[2, 0], -2])
        >>> [array.tolist() for array in table.read()]
        [[0.0, 2.0], 4.0]
    """

    def __init__(
        self,
        name: str,
        shapes: Sequence[Sequence[int]],
        *,
        optimizer: OptimizerLike = "adam",
        storage_options: StorageOptions = None,
        cluster: Cluster | None = None,
    ) -> None:
        self.shapes = tuple(
            tuple(integer("shapes", size, 0, 2**31) for size in shape) for shape in shapes
        )
        self._sizes = [math.prod(shape) for shape in self.shapes]
        if not sum(self._sizes):
            raise ValueError(f"Dense table '{name}' has no values: its shapes are {self.shapes}.")
        chosen = optimizer_config.get(optimizer)
        if isinstance(chosen, ShowAdagrad):
            raise ValueError("A dense table has no shows for ShowAdagrad. Use Adagrad or Adam.")
        ends = np.cumsum([-(-size // BLOCK) for size in self._sizes])
        # The seed is part of a table's schema and is otherwise unused here, so it makes servers,
        # checkpoints and copies refuse values that were laid out for other shapes.
        seed = int.from_bytes(
            hashlib.sha256(json.dumps(self.shapes).encode()).digest()[:6], "little"
        )
        self._all_keys = _keys_of(int(ends[-1]), seed)
        self._keys = np.split(self._all_keys, ends[:-1])  # by array
        try:
            self._blocks = Table(
                name,
                BLOCK,
                optimizer=chosen,
                initializer="zeros",
                seed=seed,
                padding_id=None,
                storage_options=storage_options,
                cluster=cluster,
            )
        except ValueError as error:
            raise self._explained(error, f"Table '{name}' on the servers") from None

    @property
    def name(self) -> str:
        """The table's name."""
        return self._blocks.name

    @property
    def optimizer(self) -> Optimizer:
        """The optimiser that applies the pushes."""
        return self._blocks.optimizer

    @property
    def learning_rate(self) -> float:
        """The rate of this process's next push. Set it to a number or a Keras schedule."""
        return self._blocks.learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: LearningRate) -> None:
        self._blocks.learning_rate = rate

    @property
    def has_values(self) -> bool:
        """False until `assign` or `load`, and after `clear`."""
        return len(self._blocks) == len(self._all_keys)

    def assign(self, arrays: Sequence[ArrayLike], *, keep_state: bool = False) -> None:
        """Sets the values.

        Args:
            arrays: One for each of the table's shapes.
            keep_state: Keeps the optimiser's state, which is otherwise reset.

        Raises:
            ValueError: An array has the wrong shape, or is not finite.
        """
        rows = self._join("arrays", arrays)
        if not (keep_state and self.has_values and np.isfinite(rows).all()):
            return self._blocks.assign(self._all_keys, rows)
        order = np.argsort(self._all_keys)
        for stored in self._blocks._blocks(None, with_state=True):
            changed = stored.copy()
            changed["weights"] = rows[
                order[np.searchsorted(self._all_keys, stored["key"], sorter=order)]
            ]
            self._blocks._write([changed], pb.WriteRowsRequest.MERGE, with_state=True)

    def read(self) -> list[NDArray[np.float32]]:
        """Reads the values, with all of this process's pushes applied.

        Returns:
            A float32 array for each of the table's shapes.
        """
        require_values(self)
        ends = np.cumsum([len(keys) for keys in self._keys])
        pieces = np.split(self._blocks.lookup(self._all_keys), ends[:-1])
        return [
            rows.reshape(-1)[: math.prod(shape)].reshape(shape)
            for rows, shape in zip(pieces, self.shapes, strict=True)
        ]

    def push(self, gradients: Sequence[ArrayLike], *, decay: bool = True) -> None:
        """Queues one update.

        Args:
            gradients: One for each of the table's shapes.
            decay: With False, a `DecayedSum` adds them without decaying first.

        Raises:
            ValueError: A gradient has the wrong shape, or is not finite.
        """
        self._blocks.push(self._all_keys, self._join("gradients", gradients), show=float(decay))

    def flush(self) -> None:
        """Waits until this process's pushes are acknowledged.

        Raises:
            TableError: One of them failed.
        """
        self._blocks.flush()

    def clear(self) -> None:
        """Removes the values and the optimiser's state."""
        self._blocks.clear()

    def copy_to(self, other: "DenseTable") -> None:
        """Writes the values over another dense table's.

        Args:
            other: It gets the optimiser's state too, if it has the same kind of optimiser.

        Raises:
            ValueError: The two tables' shapes differ.
        """
        if other.shapes != self.shapes:
            raise ValueError(
                f"Dense table '{self.name}' does not fit '{other.name}': its shapes are "
                f"{self.shapes}, not {other.shapes}."
            )
        require_values(self)
        self._blocks.copy_to(other._blocks)

    def save(self, path: Path) -> None:
        """Writes a checkpoint of the values and the optimiser's state.

        Args:
            path: A folder, or an object store's URL.
        """
        require_values(self)
        self._blocks.save(path)

    def load(self, path: Path, *, weights_only: bool = False) -> None:
        """Replaces the values with a checkpoint's.

        Args:
            path: A folder that `save` wrote.
            weights_only: The optimiser starts afresh, and may be of another kind.

        Raises:
            ValueError: The checkpoint has other shapes.
            TableError: It is missing or damaged.
        """
        saved = self._blocks._folder(path).manifest().settings
        if difference := saved.schema_difference(self._blocks._settings, ("seed",)):
            raise self._explained(ValueError(difference), f"The checkpoint {path}")
        self._blocks.load(path, weights_only=weights_only)

    def _join(self, what: str, arrays: Sequence[ArrayLike]) -> NDArray[np.float32]:
        given = [np.asarray(array, np.float32) for array in arrays]
        if (shapes := tuple(array.shape for array in given)) != self.shapes:
            raise ValueError(
                f"The {what} for dense table '{self.name}' must have the shapes {self.shapes}, but "
                f"have {shapes}."
            )
        padded = [np.pad(array.reshape(-1), (0, -array.size % BLOCK)) for array in given]
        return np.concatenate(padded).reshape(-1, BLOCK)

    def _explained(self, error: ValueError, whose: str) -> ValueError:
        if "seed is" not in str(error):
            return error
        return ValueError(
            f"{whose} does not hold arrays of the shapes {self.shapes}. Use the same model as "
            "before, or another name."
        )

    def __repr__(self) -> str:
        return f"<tf_ps.DenseTable '{self.name}' of {sum(self._sizes)} values>"


def _keys_of(count: int, seed: int) -> NDArray[np.uint64]:
    """Keys that route each run of rows to one server, and the runs evenly, on any cluster.

    They are the routing function of protos/tf_ps.proto run backwards, from the top 16 bits wanted.
    """
    rows = np.arange(count, dtype=np.uint64)
    golden = np.uint64(0x9E3779B97F4A7C15)
    run = (rows // np.uint64(_ROWS_IN_A_RUN) + np.uint64(seed)) * golden
    x = run & np.uint64(0xFFFF << 48) | rows * golden & np.uint64(2**48 - 1)
    for shift, factor in ((31, 0x94D049BB133111EB), (27, 0xBF58476D1CE4E5B9), (30, 1)):
        x ^= x >> np.uint64(shift) ^ x >> np.uint64(2 * shift)
        x *= np.uint64(pow(factor, -1, 2**64))
    return x


def is_dense(saved: SavedRows) -> bool:
    """Whether a DenseTable wrote it. The key of its first block is no other table's, unless 0."""
    settings = saved.manifest.settings
    first = _keys_of(1, settings.seed)
    return settings.dim == BLOCK and bool(first[0]) and len(saved.rows(first)) > 0


def blocks_of(table: DenseTable) -> Table:
    """The table whose rows hold the arrays."""
    return table._blocks


def keys_by_array(table: DenseTable) -> list[NDArray[np.uint64]]:
    return table._keys


def all_keys(table: DenseTable) -> NDArray[np.uint64]:
    return table._all_keys


def require_values(table: DenseTable) -> None:
    if not table.has_values:
        raise TableError(f"Dense table '{table.name}' has no values. Assign or load them first.")
