"""A pull whose gradient updates the table."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import keras
import tensorflow as tf

from tf_ps.cluster.job import current_job
from tf_ps.ops import private_api, step_context
from tf_ps.ops.optimizers import scales_loss, unwrapped
from tf_ps.ops.placement import on_cpu
from tf_ps.ops.pulling import Pulled
from tf_ps.ops.pushing import Contribution, count_keys, examples_in, is_finite, push_all
from tf_ps.ops.step_context import Step


def attach_gradient(
    pulled: Pulled,
    anchor: keras.Variable,
    *,
    needs_clicks: bool,
    loss_is_mean: bool,
    may_be_scaled: bool,
    add_loss: Callable[[tf.Tensor], None],
    slots: Any = (),
) -> Pulled:
    """Makes the rows depend on `anchor`, a trainable scalar: a gradient towards it trains them.

    Within a step context the gradient is recorded, and otherwise it is pushed at once. With no
    context to state a loss scale, a zero is added to the loss, and its gradient is the scale.
    """
    table, step = pulled.table, _usable(step_context.current())
    model = private_api.outermost_layer()
    optimizer = getattr(model, "optimizer", None)
    loss_is_mean = loss_is_mean and not sums_its_loss(model)
    probes = step is None and (may_be_scaled or scales_loss(optimizer))
    if step is None and optimizer is not None:
        _warn_of_own_tower(model, unwrapped(optimizer))
    given = step or Step(None, None, None, None)
    # A gradient inside tf.cond or a nested tf.function cannot hand its tensors to the outer graph.
    records = step is not None and step.graph is private_api.trace()
    replicas = tf.distribute.get_strategy().num_replicas_in_sync
    with on_cpu():
        strict = needs_clicks or not given.click_is_guess
        counts = count_keys(pulled, given.show, given.click, strict)
        batch = examples_in(pulled) if given.examples is None else given.examples
        examples = tf.cast(batch * replicas if loss_is_mean else 1, tf.float32)
        stated_scale = None if given.loss_scale is None else tf.identity(given.loss_scale)

    is_asked_for = _asking_for(anchor, model, table.name)

    def backward(d_rows: Any, d_probe: Any) -> tf.Tensor:
        if not is_asked_for():
            return tf.zeros([])
        if needs_clicks and given.click is None:
            raise ValueError(
                f"Table '{table.name}' needs clicks, for its CVM columns or its score policy, and "
                "this step has none. Use tf_ps.Model with one label for each example or with "
                "`click=...`, or put your own step inside `with tf_ps.step(click=...)`."
            )
        with on_cpu():
            d_rows = tf.convert_to_tensor(d_rows)
            part = Contribution(pulled.keys, d_rows, counts, examples, pulled.epoch, slots)
            loss_scale = d_probe * replicas if probes else stated_scale
            if records and step_context.current() is given:
                given.record(table, backward, part)
                zero = tf.zeros([])
            else:
                zero = push_all(table, [part], loss_scale)
            if loss_scale is None or not isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
                return zero
            # The optimiser then skips the step too, and lowers the scale.
            return zero + tf.where(is_finite(d_rows), 0.0, float("nan"))

    @tf.custom_gradient
    def forward(anchor: tf.Tensor) -> Any:
        return (tf.identity(pulled.rows), tf.zeros([])), backward

    with on_cpu():
        rows, probe = forward(tf.convert_to_tensor(anchor))
    if probes:
        add_loss(probe)
    return replace(pulled, rows=rows)


def _asking_for(anchor: keras.Variable, model: Any, table_name: str) -> Callable[[], bool]:
    """Tells in a backward pass whether it is towards `anchor`. A tape runs all, whatever it is."""
    graph, forms = private_api.trace(through_control_flow=True), _forms_of(anchor)

    def is_among(sources: list[Any]) -> bool:
        asked = set(map(id, sources))
        if asked.intersection(map(id, forms)):
            return True
        # A layer that its model does not track, as in a Lambda, trains when the whole model does.
        weights = model.trainable_weights if model else []
        is_hidden = bool(weights) and not any(weight is anchor for weight in weights)
        return is_hidden and all(asked.intersection(map(id, _forms_of(w))) for w in weights)

    def is_asked_for() -> bool:
        tapes, now = private_api.gradient_sources(), private_api.trace(through_control_flow=True)
        if graph is None or graph is now:
            return all(map(is_among, tapes))
        # This backward pass is traced once, ahead of whatever is asked. `fit` asks for all weights.
        is_eager = not tapes and private_api.is_called_eagerly(now)
        if is_eager or not getattr(model, "compiled", False):
            warnings.warn(
                f"The layer of table '{table_name}' is traced apart from its tape, so a gradient "
                "towards other weights may train it, and one that is not used may not. Call it in "
                "the tape's own tf.function, and under a persistent tape outside branches and "
                "loops.",
                stacklevel=2,
            )
        return True

    return is_asked_for


def _forms_of(variable: keras.Variable) -> list[Any]:
    """What a tape may be given for it, also in a stateless call or under a strategy."""
    value = variable.value
    return [variable, value, *getattr(value, "values", ())]


def _warn_of_own_tower(model: Any, optimizer: Any) -> None:
    job = current_job()
    if job.workers == 1 or job.heter_workers or tf.distribute.has_strategy():
        return
    is_shared = hasattr(optimizer, "max_staleness")
    if not is_shared and any(len(weight.shape) for weight in model.trainable_weights):
        warnings.warn(
            f"Each worker trains a tower of its own for '{model.name}', on the same tables. Make "
            "it a tf_ps.Model, or compile it with a tf_ps.distribute.SharedOptimizer.",
            stacklevel=2,
        )


def _usable(step: Step | None) -> Step | None:
    if step is None:
        return None
    step.was_seen = True
    if step.graph is not None or private_api.trace() is None:
        return step
    # A tf.function that is called from an eager step would keep that first step's values for ever.
    stated = step.show, None if step.click_is_guess else step.click, step.loss_scale
    if any(value is not None for value in stated) and not private_api.in_symbolic_scope():
        raise ValueError("Put `with tf_ps.step(...)` inside the tf.function, not around its call.")
    return None


def sums_its_loss(model: Any) -> bool:
    losses = keras.tree.flatten(getattr(model, "loss", None))
    return all(getattr(loss, "reduction", "") in ("sum", "none", None) for loss in losses)
