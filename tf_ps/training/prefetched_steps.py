"""The pipeline of a model without a cut: the rows of coming batches are fetched ahead."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_ps.data.prefetch import hint
from tf_ps.ops import meters, private_api
from tf_ps.ops.placement import on_cpu
from tf_ps.ops.tracing import build_by_tracing
from tf_ps.training.halves import Batch
from tf_ps.training.lanes import Ticket
from tf_ps.training.pipeline import Pipeline
from tf_ps.training.staged_steps import StagedSteps
from tf_ps.training.tracing import Traces, trace


class PrefetchedSteps(StagedSteps):
    mode = "prefetched"

    def __init__(self, model: keras.Model, options: Pipeline, step: Callable[[Any], Any]) -> None:
        """`step` is Keras' own train function."""
        super().__init__(model, options)
        self._plain_step, self._hints = step, Traces(self._make_hints)

    def _make_hints(self, specs: Any) -> Callable[..., Any]:
        """Cuts the ops that lead to each pull's ids out of a forward pass."""
        model = self.model
        flat = [one for one in tf.nest.flatten(specs, expand_composites=True) if one is not None]
        inputs: list[tf.Tensor] = []

        def forward(data: Any) -> None:
            x = keras.utils.unpack_x_y_sample_weight(data)[0]
            model(x, training=True) if private_api.takes_training(model) else model(x)

        def forward_flat(*tensors: tf.Tensor) -> None:
            given = iter(tensors)
            inputs.extend(tensors)
            parts = tf.nest.flatten(specs, expand_composites=True)
            parts = [None if part is None else next(given) for part in parts]
            forward(tf.nest.pack_sequence_as(specs, parts, expand_composites=True))

        if not all(layer.built for layer in private_api.all_layers(model)):
            build_by_tracing(forward, specs)
        tables = {table._handle.id: table for table in model.tables}
        whole = tf.compat.v1.wrap_function(forward_flat, flat)
        pulls = [
            op
            for op in whole.graph.get_operations()
            if op.type == "TfPsPull" and op.get_attr("handle") in tables and op.get_attr("training")
        ]
        pulls = [op for op in pulls if _follows_from_inputs(op.inputs[1])]
        ids_of: Any = (
            whole.prune(inputs, [op.inputs[1] for op in pulls]) if pulls else lambda *_: []
        )

        def hints(data: Any) -> None:
            with on_cpu():
                tensors = [
                    t for t in tf.nest.flatten(data, expand_composites=True) if t is not None
                ]
                for op, ids in zip(pulls, ids_of(*tensors), strict=True):
                    hint(tables[op.get_attr("handle")], ids, self.options.depth, len(pulls))

        return trace(hints, specs)

    def _trace(self, data: Any) -> None:
        self._hints.of(data)

    def _prepare(self, data: Ticket, *gates: Ticket) -> Ticket:
        def fetch(data: Any) -> Any:
            # Tracing here would disturb the caller's: both call the model.
            if self._depth and (hints := self._hints.ready_for(data)):
                hints(data)
            return data

        return self._lanes.submit("front", fetch, data)

    def _train(self, prepared: Any) -> tuple[Any, list[Ticket]]:
        self._trace(prepared)
        with self.clock.timing("step"):
            logs = self._plain_step(iter([prepared]))
        meters.count_batch(Batch.of(prepared).examples)
        return logs, []


def _follows_from_inputs(ids: tf.Tensor) -> bool:
    """Random or learnt ids would be others in the step itself."""
    todo, seen = [ids.op], set()
    while todo:
        if (op := todo.pop()) in seen:
            continue
        seen.add(op)
        if op.type in ("ReadVariableOp", "ResourceGather", "TfPsPull") or "Random" in op.type:
            return False
        todo += [tensor.op for tensor in op.inputs]
    return True
