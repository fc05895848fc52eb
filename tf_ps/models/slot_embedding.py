"""All slots of an example, embedded straight into the tower's input."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from tf_ps.config.checks import integer
from tf_ps.graph.ids import Ids
from tf_ps.graph.placement import on_cpu
from tf_ps.layers.feature import Feature
from tf_ps.layers.table_layer import Groups, SingleTableLayer
from tf_ps.layers.table_state import TableState
from tf_ps.models.slot_features import take_slots
from tf_ps.table.table import Table


class SlotEmbedding(SingleTableLayer):
    """Gives `[batch, slots * width + dense]` and the sum of the wide weights, `[batch, 1]`.

    The op writes the dense features beside the slots, which saves a concatenation of the whole
    input and the slicing of its gradient.
    """

    def __init__(
        self,
        table: Table,
        combiner: str,
        cvm: bool,
        slots: int | None,
        slot_tables: Mapping[int, Table] | None = None,
        deep_only: Sequence[int] = (),
        **kwargs: Any,
    ) -> None:
        given = {} if slot_tables is None else slot_tables
        if not isinstance(given, Mapping) or not all(
            isinstance(place, int) and place >= 0 and isinstance(each, Table)
            for place, each in given.items()
        ):
            raise TypeError(f"`slot_tables` must map places to Tables, but is {slot_tables!r}.")
        super().__init__(table, cvm, "mean", [*given.values()], **kwargs)
        self.combiner, self._slots = combiner, slots
        self.deep_only = tuple(integer("deep_only", place, 0, 2**31) for place in deep_only)
        self.slot_labels: Sequence[int] | None = None
        self.slot_names: Sequence[str] = ()
        self._slot_tables = tuple(sorted(given.items()))
        if others := [
            each for each in dict.fromkeys(self.slot_tables.values()) if each is not table
        ]:
            self.other_table_states = [TableState.of(each) for each in others]

    @property
    def slot_tables(self) -> dict[int, Table]:
        return dict(self._slot_tables)

    def _slots_of(self, ids: Ids) -> tuple[int, bool]:
        """The number of slots, and whether each is a list of ids."""
        shape = tuple(ids.shape)
        if len(shape) == 2 and self._slots == 1:
            return 1, True
        fits = len(shape) == 3 or (len(shape) == 2 and isinstance(ids, tf.Tensor))
        if not fits or not (slots := shape[1] or self._slots):
            raise ValueError(
                f"The ids must have shape [batch, slots] or [batch, slots, ids], but have {shape}. "
                "Give the number of slots as `slots=`, which is 1 for one list of ids an example."
            )
        if shape[1] is None:
            ragged = isinstance(ids, tf.RaggedTensor)
            found = tf.cast(ids.row_lengths() if ragged else tf.shape(ids)[1], tf.int32)
            tf.debugging.assert_equal(found, slots, f"Every example must have {slots} slots.")
        return slots, len(shape) == 3

    def _features(self) -> Sequence[Feature]:
        tables = dict.fromkeys([self.table, *self.slot_tables.values()])
        return [Feature(table, self.combiner, self.cvm, slots=self.slot_labels) for table in tables]

    def _runs(self, slots: int) -> list[tuple[Table, list[int]]]:
        """Neighbouring slots of one table, all with or all without their wide weights."""
        tables, deep_only = self.slot_tables, set(self.deep_only)
        for name, places in (("slot_tables", tables), ("deep_only", deep_only)):
            if max(places, default=0) >= slots:
                raise ValueError(f"`{name}` names slot {max(places)}, but there are {slots}.")
        runs = itertools.groupby(
            range(slots), lambda place: (tables.get(place, self.table), place in deep_only)
        )
        return [(table, list(places)) for (table, _), places in runs]

    def vectors_in(self, deep: tf.Tensor) -> tf.Tensor:
        """`[batch, slots, dim]` of this layer's output, with narrower vectors padded by zeros."""
        runs, counts = self._runs(len(self.slot_labels or ())), 2 * self.cvm
        widest, start, parts = max(table.dim for table, _ in runs), 0, []
        for table, places in runs:
            end = start + len(places) * (counts + table.dim)
            part = tf.reshape(deep[:, start:end], [-1, len(places), counts + table.dim])
            parts.append(tf.pad(part[..., counts:], [[0, 0], [0, 0], [0, widest - table.dim]]))
            start = end
        return tf.concat(parts, axis=1)

    def _requests(
        self,
        ids: Ids,
        weights: Ids | None = None,
        dense: tf.Tensor | None = None,
        training: bool | None = None,
    ) -> Groups:
        with on_cpu():
            slots, pooled = self._slots_of(ids)
            extra = None if dense is None else tf.cast(dense, tf.float32)
        if self.slot_labels is None or len(self.slot_labels) != slots:
            self.slot_labels = range(slots)
        requests, names = [], self.slot_names or [f"{self.name} {place}" for place in range(slots)]
        for table, places in self._runs(slots):
            labels = [self.slot_labels[place] for place in places]
            feature = Feature(table, self.combiner if pooled else None, self.cvm, slots=labels)
            with on_cpu():
                own, own_weights = (take_slots(each, places, slots) for each in (ids, weights))
            more = {"weights": own_weights, "slots": len(places)}
            more["features"] = [names[place] for place in places]
            more["extra"] = extra if places[-1] == slots - 1 else None
            requests.append(self._request(f"Layer '{self.name}'", feature, own, training, **more))
        return [requests]

    @tf.autograph.experimental.do_not_convert
    def call(
        self,
        ids: Ids,
        weights: Ids | None = None,
        dense: tf.Tensor | None = None,
        training: bool | None = None,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        (lines,) = self._look_up(ids, weights, dense, training)
        with on_cpu():
            runs = zip(lines.wide, self._runs(len(self.slot_labels or ())), strict=True)
            sums = [s for s, (_, run) in runs if s is not None and run[0] not in self.deep_only]
            wide = tf.add_n(sums) if sums else tf.zeros([tf.shape(lines.deep)[0], 1])
            return tf.cast(lines.deep, self.compute_dtype), wide
