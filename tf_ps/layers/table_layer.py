"""What every layer over tables has in common, and how several layers share one lookup."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_ps.compat import private_api
from tf_ps.graph.ids import Ids, as_ids
from tf_ps.graph.placement import on_cpu
from tf_ps.layers import rate_callbacks, table_config
from tf_ps.layers.feature import Feature, labels_of
from tf_ps.layers.table_state import TableState
from tf_ps.ops import slots
from tf_ps.ops.filling import fill_lines
from tf_ps.ops.library import check_backend
from tf_ps.ops.lookup import Lines, Request, lookup, side_by_side
from tf_ps.ops.pack import Pack
from tf_ps.ops.pulling import Pulled, pull
from tf_ps.ops.step import step_context
from tf_ps.ops.step.training_pull import Learner, Source, attach_gradient
from tf_ps.ops.stock import frozen
from tf_ps.table.table import Table, settings_of

Groups = list[list[Request]]  # each gives one tensor
Wanted = list[tuple["TableLayer", Groups]]

_FLATTENS_A_MASK = r"Layer '.*' \(of type (Flatten|Reshape)\) was passed an input with a mask"

# The layer that is about to be called, and its results.
_handed: ContextVar[tuple["TableLayer", list[Lines]] | None] = ContextVar("handed", default=None)


class TableLayer(keras.Layer):
    # Step callbacks set these for their `fit`.
    frozen_tables: frozenset[Table] = frozenset()
    frozen_slots: frozenset[int] = frozenset()
    key_observers: tuple[Callable[[Table, tf.Tensor], None], ...] = ()

    def __init__(self, tables: Sequence[Table], loss_reduction: str, **kwargs: Any) -> None:
        check_backend()
        _refuse_a_regularizer(kwargs.pop("embeddings_regularizer", None))
        # Without autocast, ids that arrive as floats are seen, and per-id weights stay float32.
        super().__init__(**{**kwargs, "autocast": False})
        if loss_reduction not in ("mean", "sum"):
            raise ValueError(f'`loss_reduction` must be "mean" or "sum", not {loss_reduction!r}.')
        for table in tables:
            if not isinstance(table, Table):
                raise TypeError(f"`table` must be a tf_ps.Table, but is {table!r}.")
            table_config.check_not_the_originals(table)
        self.loss_reduction, self.supports_jit = loss_reduction, False
        # Keras differentiates only towards weights, and the rows are not among them.
        with on_cpu():  # read from a GPU, it would make each pull wait for the tower
            self.anchor = self.add_weight(
                name="anchor",
                shape=(),
                initializer="zeros",
                dtype="float32",
                autocast=False,
                trainable=not all(table.read_only for table in tables),
            )

    def build(self, ids_shape: object = None) -> None:
        """There is nothing to size."""

    def count_params(self) -> int:
        """The weights that the tables have now, which `summary` shows. Keras' totals lack them."""
        return sum(len(table) * (table.dim + table.wide) for table in tables_of(self))

    def _features(self) -> Sequence[Feature]:
        """All that it looks up."""
        return ()

    def _requests(self, *args: Any, **kwargs: Any) -> Groups:
        """For the arguments of `call`. A layer that has none cannot share its lookup."""
        return []

    def _look_up(self, *args: Any, **kwargs: Any) -> list[Lines]:
        """The results of `_requests`, which may have been looked up with other layers' already."""
        layer, lines = _handed.get() or (None, [])
        return lines if layer is self else _look_up([(self, self._requests(*args, **kwargs))])[0]

    def _request(
        self, name: str, feature: Feature, ids: Ids, training: bool | None, **more: Any
    ) -> Request:
        table = feature.table
        if private_api.trace() is not None and private_api.in_vectorized_map():
            raise ValueError(
                f"Layer '{self.name}' cannot run in vectorized_map, as TimeDistributed has it do "
                "for sequences of unknown length. Call it directly: it takes ids of any rank."
            )
        with on_cpu():
            request = Request(name, table, as_ids(ids), feature.combiner, feature.cvm, **more)
        is_fixed = table.read_only or table in self.frozen_tables or frozen.is_frozen(table)
        if training is False or not self.trainable or is_fixed:
            return request
        rate_callbacks.watch(private_api.outermost_layer(), table)
        learner = Learner(
            self.anchor,
            needs_clicks=feature.cvm or settings_of(table).needs_clicks,
            loss_is_mean=self.loss_reduction == "mean",
            may_be_scaled=self.compute_dtype == "float16",
            add_loss=self.add_loss,
            slots=labels_of(feature),
            key_observers=self.key_observers,
        )
        # None is what `fit` leaves when a model's own `call` has no `training` argument.
        in_step = bool(training) or step_context.current() is not None
        return request._replace(training=in_step, learner=learner)

    def _needs_its_own_pull(self, request: Request) -> bool:
        """The Lookup op reads neither an export's copy of the rows nor some slots frozen."""
        labels = request.learner.slots if request.learner else None
        return frozen.is_frozen(request.table) or not self.frozen_slots.isdisjoint(labels or ())

    def _pull(self, request: Request) -> Pulled:
        """The rows themselves. Their gradient trains the table, if the request does."""
        table, ids, learner = request.table, request.ids, request.learner
        if frozen.is_frozen(table):
            return frozen.pull(table, ids)
        if learner and learner.slots and self._needs_its_own_pull(request):
            is_frozen = [label in self.frozen_slots for label in learner.slots]
            learning, fixed = slots.pull_apart(table, ids, is_frozen, request.training, request.cvm)
            return slots.join(_trained(learning, learner), fixed)
        pulled = pull(table, ids, training=request.training, counts=request.cvm)
        return _trained(pulled, learner) if learner else pulled


class SingleTableLayer(TableLayer):
    """Its attribute `table_state` is part of the .keras format."""

    def __init__(
        self,
        table: Table,
        cvm: bool,
        loss_reduction: str,
        others: Sequence[Table] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__([table, *others], loss_reduction, **kwargs)
        self.table, self.cvm, self.table_state = table, cvm, TableState.of(table)

    def _features(self) -> Sequence[Feature]:
        return [Feature(self.table, cvm=self.cvm)]

    def _pull_keys(self, keys: Ids, training: bool | None) -> Pulled:
        return self._pull(
            self._request(f"Layer '{self.name}'", self._features()[0], keys, training)
        )


class Call(NamedTuple):
    layer: TableLayer
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


class Neighbours(NamedTuple):
    """Calls of layers with one feature each, whose flattened vectors are wanted side by side."""

    calls: Sequence[Call]
    extra: tf.Tensor | None = None  # float32 columns, to follow them


def can_share_a_lookup(layer: object) -> bool:
    """A subclass's own `call` may change the ids first."""
    if not isinstance(layer, TableLayer):
        return False
    owner = next(cls for cls in type(layer).__mro__ if "call" in vars(cls))
    return "_requests" in vars(owner)


def call_together(calls: Sequence[Call | Neighbours], training: bool | None) -> list[Any]:
    """What each layer's call gives, from one op and one request to each server.

    Neighbours give the list of those, and the joined tensor if the op could write it.
    """

    def requests_of(call: Call) -> tuple[TableLayer, Groups]:
        own = call.kwargs.get("training")
        resolved = {**call.kwargs, "training": training if own is None else own}
        return call.layer, call.layer._requests(*call.args, **resolved)

    def joined(apart: Wanted, extra: tf.Tensor | None) -> Wanted:
        singles = [(layer, request) for layer, ((request,),) in apart]
        if any(layer._needs_its_own_pull(request) for layer, request in singles):
            return []
        group = side_by_side([request for _, request in singles], extra)
        return [(apart[0][0], [group])] if group else []

    wanted: Wanted = []
    are_joined = []
    for each in calls:
        apart = list(map(requests_of, each.calls if isinstance(each, Neighbours) else [each]))
        one = joined(apart, each.extra) if isinstance(each, Neighbours) else []
        wanted += one or apart
        are_joined.append(bool(one))
    found, results = iter(_look_up(wanted)), []
    for each, is_joined in zip(calls, are_joined, strict=True):
        if isinstance(each, Call):
            results.append(_call_with(each, next(found)))
        elif is_joined:
            (whole,) = next(found)
            parts = [[part] for part in whole.apart()]
            results.append((list(map(_call_with, each.calls, parts)), whole.deep))
        else:
            results.append(([_call_with(call, next(found)) for call in each.calls], None))
    return results


def _call_with(call: Call, lines: list[Lines]) -> Any:
    token = _handed.set((call.layer, lines))
    try:  # through Keras, which adds masks, regularisers and names
        return call.layer(*call.args, **call.kwargs)
    finally:
        _handed.reset(token)


def _look_up(wanted: Wanted) -> list[list[Lines]]:
    def is_apart(layer: TableLayer, group: list[Request]) -> bool:
        return any(map(layer._needs_its_own_pull, group))

    together = [g for layer, groups in wanted for g in groups if not is_apart(layer, g)]
    found = iter(lookup(together) if together else ())
    return [
        [_fill_apart(layer, group) if is_apart(layer, group) else next(found) for group in groups]
        for layer, groups in wanted
    ]


def _fill_apart(layer: TableLayer, group: list[Request]) -> Lines:
    with on_cpu():
        filled = [
            fill_lines(layer._pull(r), r.combiner, r.cvm, r.weights, r.slots, r.extra)
            for r in group
        ]
        wides = [own if r.table.wide else None for r, (_, own) in zip(group, filled, strict=True)]
        return Lines(group, tf.concat([deep for deep, _ in filled], 1), wides)


def _trained(pulled: Pulled, learner: Learner) -> Pulled:
    source = Source(0, pulled.table, pulled.index, learner)
    (rows,) = attach_gradient(Pack.of(pulled), [source], [pulled.rows], lambda d, _: d[0])
    return replace(pulled, rows=rows)


def _refuse_a_regularizer(given: object) -> None:
    """Layers share tables, and under most optimisers a decay is not the same, so none is set."""
    if given is None:
        return
    regularizer = keras.regularizers.get(given)
    strength = 0 if getattr(regularizer, "l1", 0) else float(getattr(regularizer, "l2", 0))
    way_out = (
        f"Give the table's optimiser dense_decay={2 * strength:g}. Under SGD without momentum the "
        "weights are then the same as with this L2. Under other optimisers the decay is decoupled, "
        "as AdamW's is, and needs tuning anew. It adds nothing to the reported loss."
        if strength
        else "The table's optimiser has `dense_decay` in place of L2, and Ftrl has L1."
    )
    raise ValueError(
        f"`embeddings_regularizer` would read every row of the table at every step. {way_out}"
    )


def check_declared_ids(owner: str, ids: keras.KerasTensor) -> None:
    if ids.dtype == "int32":
        warnings.warn(
            f"The ids of {owner} are int32, which cuts larger ones short without a word. Declare "
            'the input with dtype="int64".',
            stacklevel=3,
        )


def allow_flattening(features: Sequence[Feature]) -> None:
    """Padding reads as zeros, so nothing is lost with its mask there."""
    if any(not one.combiner and one.table.padding_id is not None for one in features):
        warnings.filterwarnings("ignore", _FLATTENS_A_MASK, UserWarning, r"keras\.")


def table_layers(model: keras.Layer) -> list[TableLayer]:
    return [layer for layer in private_api.all_layers(model) if isinstance(layer, TableLayer)]


def features_of(model: keras.Layer) -> list[Feature]:
    return [feature for layer in table_layers(model) for feature in layer._features()]


def tables_of(model: keras.Layer) -> list[Table]:
    return list(dict.fromkeys(feature.table for feature in features_of(model)))


def dense_variables(model: keras.Layer, seeds: bool = True) -> list[keras.Variable]:
    """Weights and random seeds in a fixed order, without those that only stand for a table."""
    layers = private_api.all_layers(model)
    stand_ins = {id(layer.anchor) for layer in layers if isinstance(layer, TableLayer)}
    stand_ins |= {id(layer.stand_in) for layer in layers if isinstance(layer, TableState)}
    wanted = {id(each) for each in (model.variables if seeds else model.weights)} - stand_ins
    return [each for each in model.variables if id(each) in wanted]
