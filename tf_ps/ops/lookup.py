"""The Lookup op: any number of features, from their ids to their activations, in one request."""

import json
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_ps.ops import unknown_keys
from tf_ps.ops.filling import check_poolable, weights_gradient
from tf_ps.ops.ids import Ids, no_splits, pooling_splits, values_of, weights_like, with_values
from tf_ps.ops.library import native_ops
from tf_ps.ops.placement import check_reachable, on_cpu, orders_of
from tf_ps.ops.pulling import Pulled
from tf_ps.ops.step import step_context
from tf_ps.ops.step.training_pull import Learner, attach_gradient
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
    extra: tf.Tensor | None = None  # further columns for each line
    training: bool = False  # an unknown key reads as its first values
    learner: Learner | None = None  # if its gradient trains the table
    features: Sequence[str] = ()  # what metrics call each of the `slots`

    @property
    def width(self) -> int:
        extra = 0 if self.extra is None else self.extra.shape[1]
        return self.slots * (2 * self.cvm + self.table.dim) + extra


class Lines(NamedTuple):
    """What some requests give together. There is a line for each bag, or each `slots` bags."""

    requests: Sequence[Request]
    deep: tf.Tensor  # their vectors, side by side
    wide: list[tf.Tensor]  # for each, `[lines, 1]`, or `[lines, 0]` without a wide weight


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
            D=len(groups),
            ahead=bool(step and step.is_ahead),
        )
        learning = []
        for i, request in enumerate(requests):
            found.wide[i].set_shape([None, int(request.table.wide)])
            if request.features:
                unknown_keys.note(request.features, request.ids, found.rows[i], found.index[i])
            if request.learner:
                found.index[i].set_shape(ids[i].shape)
                index, rows = with_values(request.ids, found.index[i]), found.rows[i]
                pulled = Pulled(
                    request.table, found.keys[i], rows, index, request.cvm, found.epochs[i]
                )
                learning.append((i, pulled, request.learner))
        for deep, group in zip(found.deep, groups, strict=True):
            deep.set_shape([None, sum(request.width for request in group)])
        places = [
            [i for i, output in enumerate(outputs) if output == n] for n in range(len(groups))
        ]
        values = [
            [deep, *(found.wide[i] for i in own if requests[i].table.wide)]
            for deep, own in zip(found.deep, places, strict=True)
        ]

        def to_rows(gradients: list[list[tf.Tensor]]) -> list[tf.Tensor]:
            d_wide = list(found.wide)  # not read where there is no wide weight
            for own, (_, *wides) in zip(places, gradients, strict=True):
                for i, gradient in zip(
                    (i for i in own if requests[i].table.wide), wides, strict=True
                ):
                    d_wide[i] = gradient
            d_deep = [group[0] for group in gradients]
            d_rows = native_ops.tf_ps_lookup_grad(
                found.rows, found.index, *inputs, d_wide, d_deep, features=features
            )
            return [d_rows[i] for i, *_ in learning]

        if learning:
            has_inputs = any(r.weights is not None or r.extra is not None for r in requests)
            sources = [(pulled, learner, outputs[i]) for i, pulled, learner in learning]
            values = attach_gradient(sources, values, to_rows, passes_on=has_inputs)

    lines = []
    for group, own, (deep, *wides) in zip(groups, places, values, strict=True):
        wide = [wides.pop(0) if requests[i].table.wide else found.wide[i] for i in own]
        lines.append(Lines(group, deep, wide))
    return lines


def _describe(request: Request, output: int, table: str) -> str:
    """A line of the attribute that cc/ops/lookup_ops.cc reads."""
    flags = request.weights is not None, request.cvm, request.table.wide
    numbers = *map(int, flags), request.table.dim, request.slots, int(request.training)
    name = json.dumps(request.name)[1:-1]
    return "\t".join(map(str, (name, output, request.combiner or "none", *numbers, table)))


def _inputs(requests: Sequence[Request]) -> tuple[list[tf.Tensor], ...]:
    """The lists of splits, weights and extra columns."""
    regular, no_weights, no_extra = no_splits(), tf.zeros([0]), tf.zeros([0, 0])
    splits, weights = [], []
    for request in requests:
        check_poolable(request.ids, request.combiner, request.weights)
        is_uneven = request.combiner and not isinstance(request.ids, tf.Tensor)
        splits.append(pooling_splits(request.ids) if is_uneven else regular)
        given = request.weights
        weights.append(no_weights if given is None else weights_like(request.ids, given))
    return splits, weights, [no_extra if r.extra is None else r.extra for r in requests]


@tf.RegisterGradient("TfPsLookup")
def _gradient(op: tf.Operation, *gradients: tf.Tensor) -> list[tf.Tensor | None]:
    """For the ids' weights and the extra columns. The rows' is not TensorFlow's to take."""
    count, lines = op.get_attr("N"), op.get_attr("features").decode().split("\n")
    d_inputs: list[tf.Tensor | None] = [None] * len(op.inputs)
    ends = [0] * op.get_attr("D")
    with on_cpu():  # gradients do not inherit the forward op's device
        for i, line in enumerate(lines):
            _, number, combiner, *numbers = line.split("\t")[:8]
            output, (weighted, cvm, wide, dim, slots) = int(number), map(int, numbers)
            splits, weights, extra = (op.inputs[k * count + i] for k in (1, 2, 3))
            start, ends[output] = (
                ends[output],
                ends[output] + slots * (2 * cvm + dim) + extra.shape[1],
            )
            if not (weighted or extra.shape[1]):
                continue
            d_deep, d_wide = (
                tf.zeros_like(op.outputs[k]) if gradients[k] is None else gradients[k]
                for k in (5 * count + output, 4 * count + i)
            )
            d_deep = tf.convert_to_tensor(d_deep)[:, start : ends[output]]
            if extra.shape[1]:
                d_inputs[3 * count + i] = d_deep[:, -extra.shape[1] :]
            if weighted:
                given = op.outputs[2 * count + i], op.outputs[count + i], splits, weights, extra
                flags = {"has_counts": bool(cvm), "cvm": bool(cvm), "has_wide": bool(wide)}
                d_inputs[2 * count + i] = weights_gradient(
                    [*given, d_deep, d_wide], combiner=combiner, dim=dim, slots=slots, **flags
                )
    return d_inputs
