"""The Lookup op: any number of features, from their ids to their activations, in one request."""

import json
import math
from collections.abc import Collection, Sequence
from functools import partial
from typing import NamedTuple

import tensorflow as tf

from tf_ps.graph.ids import Ids, no_splits, pooling_splits, values_of, weights_like, with_values
from tf_ps.graph.placement import check_reachable, on_cpu, orders_of
from tf_ps.ops import unknown_keys
from tf_ps.ops.filling import check_poolable, weights_gradient
from tf_ps.ops.library import native_ops
from tf_ps.ops.pack import Pack, rows_of
from tf_ps.ops.step import step_context
from tf_ps.ops.step.training_pull import Learner, Source, attach_gradient
from tf_ps.table.table import Table, handle_of


class Request(NamedTuple):
    """One feature of one batch."""

    name: str  # for errors
    table: Table
    ids: Ids  # int64
    combiner: str | None
    cvm: bool
    weights: Ids | None = None
    slots: int = 1  # the bags that make one line of the output
    sums_wide: bool = True  # over a line's bags
    extra: tf.Tensor | None = None  # further columns for each line
    training: bool = False  # an unknown key reads as its first values
    learner: Learner | None = None  # if its gradient trains the table
    features: Sequence[str] = ()  # what metrics call each of the `slots`

    @property
    def width(self) -> int:
        extra = 0 if self.extra is None else self.extra.shape[1]
        return self.slots * (2 * self.cvm + self.table.dim) + extra

    @property
    def has_splits(self) -> bool:
        return bool(self.combiner) and not isinstance(self.ids, tf.Tensor)


class Lines(NamedTuple):
    """What some requests give together. There is a line for each bag, or each `slots` bags."""

    requests: Sequence[Request]
    deep: tf.Tensor  # their vectors, side by side
    wide: list[tf.Tensor | None]  # for each, a column if its table has a wide weight

    def apart(self) -> list["Lines"]:
        """Undoes `side_by_side`."""
        parts, end = [], 0
        for joined, wide in zip(self.requests, self.wide, strict=True):
            request = joined._replace(slots=1, extra=None)
            start, end = end, end + joined.slots * request.width
            bags = tf.reshape(self.deep[:, start:end], [-1, request.width])
            parts.append(Lines([request], bags, [wide]))
        return parts


def side_by_side(requests: Sequence[Request], extra: Ids | None) -> list[Request] | None:
    """A group in which all bags of an example make one line, which ends in `extra`, if one can."""
    group = []
    for request in requests:
        axes = request.ids.shape.as_list()[: -1 if request.combiner else None]
        is_regular = isinstance(request.ids, tf.Tensor) or (request.combiner and len(axes) == 1)
        # The op for the gradient of the ids' weights takes a line's wide weights as summed.
        needs_sums = request.weights is not None and request.table.wide and len(axes) > 1
        if needs_sums or not (axes and is_regular and all(axes[1:])):
            return None
        group.append(request._replace(slots=math.prod(axes[1:]), sums_wide=False))
    if extra is not None and not (isinstance(extra, tf.Tensor) and extra.shape[1]):
        return None
    return [*group[:-1], group[-1]._replace(extra=extra)]


def lookup(groups: Sequence[Sequence[Request]]) -> list[Lines]:
    """Looks all requests up at once. Those of one group are written into one tensor."""
    requests = [request for group in groups for request in group]
    outputs = [number for number, group in enumerate(groups) for _ in group]
    tables = list(dict.fromkeys(request.table for request in requests))
    for table in tables:
        check_reachable(table)
    described = {table: handle_of(table).op_line() for table in tables}
    features = "\n".join(
        _describe(request, output, described[request.table])
        for request, output in zip(requests, outputs, strict=True)
    )
    step = step_context.current()
    with on_cpu():
        ids = [values_of(request.ids) for request in requests]
        inputs = _inputs(requests)
        found = native_ops.tf_ps_lookup(
            ids,
            *inputs,
            orders_of(tables),
            features=features,
            W=sum(request.table.wide for request in requests),
            D=len(groups),
            ahead=bool(step and step.is_ahead),
        )
        found.keys.set_shape([None])
        found.places.set_shape([len(requests), 4])
        for deep, group in zip(found.deep, groups, strict=True):
            deep.set_shape([None, sum(request.width for request in group)])
        for wide in found.wide:
            wide.set_shape([None, 1])
        values, wide_place, sources = [*found.deep, *found.wide], len(groups), []
        for i, (request, index) in enumerate(zip(requests, found.index, strict=True)):
            index.set_shape(ids[i].shape)
            own = (outputs[i], wide_place)[: 1 + request.table.wide]
            wide_place += request.table.wide
            if request.features:
                rows = partial(rows_of, found.rows, found.places, i)
                unknown_keys.note(request.features, request.ids, rows, index)
            if request.learner:
                shaped = with_values(request.ids, index)
                sources.append(Source(i, request.table, shaped, request.learner, own))

        def to_rows(gradients: list[tf.Tensor], wanted: Collection[int]) -> tf.Tensor:
            return native_ops.tf_ps_lookup_grad(
                found.index,
                *inputs,
                found.rows,
                found.places,
                gradients[len(groups) :],
                gradients[: len(groups)],
                features=features,
                wanted="".join(str(int(i in wanted)) for i in range(len(requests))),
            )

        if sources:
            has_inputs = any(r.weights is not None or r.extra is not None for r in requests)
            pack = Pack(found.keys, found.epochs, found.places)
            values = attach_gradient(pack, sources, values, to_rows, passes_on=has_inputs)
    wides = iter(values[len(groups) :])
    return [
        Lines(group, deep, [next(wides) if request.table.wide else None for request in group])
        for group, deep in zip(groups, values, strict=False)
    ]


def _describe(request: Request, output: int, table: str) -> str:
    """A line of the attribute that cc/ops/lookup_ops.cc reads."""
    inputs = request.weights is not None, request.has_splits, request.extra is not None
    flags = *inputs, request.cvm, request.table.wide
    numbers = *map(int, flags), request.table.dim, request.slots
    numbers += int(request.sums_wide), int(request.training)
    name = json.dumps(request.name)[1:-1]
    return "\t".join(map(str, (name, output, request.combiner or "none", *numbers, table)))


def _inputs(requests: Sequence[Request]) -> tuple[list[tf.Tensor], ...]:
    """The lists of splits, weights and extra columns."""
    regular, no_weights, no_extra = no_splits(), tf.zeros([0]), tf.zeros([0, 0])
    splits, weights = [], []
    for request in requests:
        check_poolable(request.ids, request.combiner, request.weights)
        splits.append(pooling_splits(request.ids) if request.has_splits else regular)
        given = request.weights
        weights.append(no_weights if given is None else weights_like(request.ids, given))
    return splits, weights, [no_extra if r.extra is None else r.extra for r in requests]


@tf.RegisterGradient("TfPsLookup")
def _gradient(op: tf.Operation, *gradients: tf.Tensor) -> list[tf.Tensor | None]:
    """For the ids' weights and the extra columns. The rows' is not TensorFlow's to take."""
    count, lines = op.get_attr("N"), op.get_attr("features").decode().split("\n")
    d_inputs: list[tf.Tensor | None] = [None] * len(op.inputs)
    ends, wides = [0] * op.get_attr("D"), 0
    _, rows, places, _ = op.outputs[count : (first_wide := count + 4)]

    def gradient_of(output: int) -> tf.Tensor:
        given = gradients[output]
        return tf.zeros_like(op.outputs[output]) if given is None else tf.convert_to_tensor(given)

    with on_cpu():  # gradients do not inherit the forward op's device
        for i, line in enumerate(lines):
            _, number, combiner, *numbers = line.split("\t")[:10]
            output, (weighted, _, _, cvm, wide, dim, slots) = int(number), map(int, numbers)
            splits, weights, extra = (op.inputs[k * count + i] for k in (1, 2, 3))
            start, wides = ends[output], wides + wide
            ends[output] += slots * (2 * cvm + dim) + extra.shape[1]
            if not (weighted or extra.shape[1]):
                continue
            d_deep = gradient_of(first_wide + op.get_attr("W") + output)[:, start : ends[output]]
            if extra.shape[1]:
                d_inputs[3 * count + i] = d_deep[:, -extra.shape[1] :]
            if weighted:
                d_wide = gradient_of(first_wide + wides - 1) if wide else d_deep[:, :0]
                given = rows_of(rows, places, i), op.outputs[i], splits, weights, extra
                flags = {"has_counts": bool(cvm), "cvm": bool(cvm), "has_wide": bool(wide)}
                d_inputs[2 * count + i] = weights_gradient(
                    [*given, d_deep, d_wide], combiner=combiner, dim=dim, slots=slots, **flags
                )
    return d_inputs
