"""The pulls of a forward pass whose ids follow from the batch alone, and so can be made early."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_ps.ops import pulling
from tf_ps.ops.placement import on_cpu
from tf_ps.ops.pulling import Request
from tf_ps.ops.tracing import tensors_in
from tf_ps.table.table import Table
from tf_ps.training.tracing import specs_of, trace

_ONLY_READS_A_VOCABULARY = "LookupTableFindV2"


class EarlyPulls:
    """Traces `forward` for batches that fit `specs`, and cuts out the ops that lead to the ids.

    Attributes:
        requests: For each pull of the pass, in order. None for one that must wait for its turn.
    """

    def __init__(self, forward: Callable[[Any], Any], specs: Any, tables: list[Table]) -> None:
        inputs: list[tf.Tensor] = []

        def forward_flat(*tensors: tf.Tensor) -> None:
            given = iter(tensors)
            inputs.extend(tensors)
            parts = tf.nest.flatten(specs, expand_composites=True)
            parts = [None if part is None else next(given) for part in parts]
            forward(tf.nest.pack_sequence_as(specs, parts, expand_composites=True))

        whole = tf.compat.v1.wrap_function(forward_flat, tensors_in(specs))
        by_handle = {table._handle.id: table for table in tables}
        self.requests: list[Request | None] = []
        ids = []
        for op in whole.graph.get_operations():
            if op.type != "TfPsPull":
                continue
            table = by_handle.get(op.get_attr("handle"))
            if table is None or not _follows_from_inputs(op.inputs[1]):
                self.requests.append(None)
                continue
            self.requests.append(
                Request(table, op.get_attr("training"), op.get_attr("with_counts"))
            )
            ids.append(op.inputs[1])
        self._ids_of: Any = whole.prune(inputs, ids) if ids else lambda *_: []

    def with_ids(self, data: Any) -> list[tuple[Request, tf.Tensor]]:
        early = filter(None, self.requests)
        return list(zip(early, self._ids_of(*tensors_in(data)), strict=True))


class PullStages:
    """The early pulls as two stages of a pipeline.

    Attributes:
        dedup: From a batch to each pull's keys and index.
        fetch: From those to all four outputs of each pull.
        specs: Of the latter.
    """

    def __init__(self, pulls: EarlyPulls, specs: Any) -> None:
        early = list(filter(None, pulls.requests))

        def dedup(data: Any) -> Any:
            with on_cpu():
                return [pulling.deduplicate(one.table, ids) for one, ids in pulls.with_ids(data)]

        def fetch(distinct: Any) -> Any:
            pairs = zip(early, distinct, strict=True)
            return [(keys, index, *pulling.fetch(one, keys)) for one, (keys, index) in pairs]

        self.requests, self.dedup = pulls.requests, trace(dedup, specs)
        side_by_side = trace(fetch, specs_of(self.dedup.structured_outputs))
        self.specs = specs_of(side_by_side.structured_outputs)
        # A graph waits in one of TensorFlow's few threads, which the other stages need.
        self.fetch = side_by_side if len(early) > 1 else fetch


def _follows_from_inputs(ids: tf.Tensor) -> bool:
    """Ids that are random, learnt or made by Python might be others in the step itself."""
    todo, seen = [ids.op], set()
    while todo:
        if (op := todo.pop()) in seen:
            continue
        seen.add(op)
        if op.op_def.is_stateful and op.type != _ONLY_READS_A_VOCABULARY:
            return False
        todo += [tensor.op for tensor in op.inputs]
    return True
