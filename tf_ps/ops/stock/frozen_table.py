"""A copy of a table's rows, which stock ops can look up."""

import numpy as np
import tensorflow as tf

from tf_ps.ops.stock.host_array import GrowingArray, HostArray
from tf_ps.table import transfer
from tf_ps.table.table import Table, placed_of, settings_of

_FAN_OUT = 16


class FrozenTable(tf.Module):
    """Keys in order, found by a search, so that no key value is reserved.

    A key's place is positive in `full`, and negative in `narrow`, which has the rows that lack a
    vector. Place 0 is zeros in both.
    """

    def __init__(self, table: Table, with_counts: bool) -> None:
        super().__init__()
        self.with_counts, self._dim = with_counts, table.dim
        width = 2 * with_counts + settings_of(table).width
        scalars = width - table.dim
        keys, places = GrowingArray(np.int64), GrowingArray(np.int32)
        full, narrow = GrowingArray(np.float32, width), GrowingArray(np.float32, scalars)
        for rows in (full, narrow):
            rows.add(np.zeros((1, *rows.row_shape)))
        for block in transfer.scan(placed_of(table), with_state=False):
            counts = [block["show"], block["click"]] if with_counts else []
            values = np.column_stack([*counts, block["weights"]]) if counts else block["weights"]
            is_full = values[:, scalars:].any(axis=1)
            is_narrow = values[:, :scalars].any(axis=1) & ~is_full
            for rows, chosen, sign in ((full, is_full, 1), (narrow, is_narrow, -1)):
                keys.add(block["key"][chosen])
                places.add(sign * (len(rows) + np.arange(np.count_nonzero(chosen))))
                rows.add(values[chosen, : rows.row_shape[0]])
            if len(keys) >= 2**31 - _FAN_OUT:
                raise ValueError(
                    f"An export holds at most 2**31 rows, and table '{table.name}' has more. Use "
                    "`tf-ps serve`, or export the tower alone."
                )
        if not keys:
            keys.add(np.zeros(1))
            places.add(np.zeros(1))
        places.array()[:] = places.array()[np.argsort(keys.array())]
        keys.array().sort()
        self.keys, self.places, self.full = _KeyTree(keys), HostArray(places), HostArray(full)
        self.narrow = HostArray(narrow) if len(narrow) > 1 else None

    def rows_of(self, keys: tf.Tensor) -> tf.Tensor:
        found, is_known = self.keys.find(keys)
        places = tf.gather(self.places.read(), found) * tf.cast(is_known, tf.int32)
        rows = tf.gather(self.full.read(), tf.maximum(places, 0))
        if self.narrow is None:
            return rows
        narrow = tf.gather(self.narrow.read(), tf.maximum(-places, 0))
        return rows + tf.pad(narrow, [[0, 0], [0, self._dim]])


class _KeyTree(tf.Module):
    """A B-tree over keys in order, since ONNX and LiteRT lack tf.searchsorted.

    The first level has all keys, and each further one the first key of each node of the one before.
    """

    def __init__(self, keys: GrowingArray) -> None:
        super().__init__()
        self.levels: list[HostArray] = []
        self._sizes: list[int] = []
        while not self.levels or len(keys) > 1:
            self._sizes.append(len(keys))
            keys.add(np.full(-len(keys) % _FAN_OUT, np.iinfo(np.int64).max))
            below, keys = keys, GrowingArray(np.int64)
            keys.add(below.array()[::_FAN_OUT])
            self.levels.append(HostArray(below))

    def find(self, keys: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """A position for each, and whether it is there."""
        found = tf.zeros_like(keys, tf.int32)
        for level, size in zip(self.levels[::-1], self._sizes[::-1], strict=True):
            known = level.read()
            passed = tf.gather(tf.reshape(known, [-1, _FAN_OUT]), found) <= keys[:, None]
            found = found * _FAN_OUT + tf.reduce_sum(tf.cast(passed, tf.int32), 1) - 1
            found = tf.minimum(tf.maximum(found, 0), size - 1)
        return found, tf.equal(tf.gather(known, found), keys)
