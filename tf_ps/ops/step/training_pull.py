"""A pull whose gradient updates the table."""

import warnings
import weakref
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_ps.compat import private_api
from tf_ps.graph.ids import Ids
from tf_ps.graph.placement import on_cpu
from tf_ps.jobs.job import current_job
from tf_ps.ops import slots
from tf_ps.ops.pack import Pack
from tf_ps.ops.pushing import Contribution, Counted, count_keys, examples_in, is_finite, push_all
from tf_ps.ops.step import step_context
from tf_ps.ops.step.optimizers import scales_loss, unwrapped
from tf_ps.ops.step.step_context import Step
from tf_ps.table.table import Table, settings_of


class Learner(NamedTuple):
    """What a layer adds to a pull that is to train its table."""

    anchor: keras.Variable  # a trainable scalar: a gradient towards it trains the rows
    needs_clicks: bool
    loss_is_mean: bool
    may_be_scaled: bool
    add_loss: Callable[[tf.Tensor], None]
    slots: Sequence[int] | None
    key_observers: Sequence[Callable[[Table, tf.Tensor], None]]  # told of the keys that train


class Source(NamedTuple):
    """A pull of a pack that is to train its table."""

    pull: int
    table: Table
    index: Ids
    learner: Learner
    values: Collection[int] = (0,)  # the places of those that are made from it


# By graph, the tables that it updates outside a step context.
_updated: weakref.WeakKeyDictionary[tf.Graph, weakref.WeakSet[Table]] = weakref.WeakKeyDictionary()


def attach_gradient(
    pack: Pack,
    sources: Sequence[Source],
    values: Sequence[tf.Tensor],
    to_rows: Callable[[list[tf.Tensor], Collection[int]], tf.Tensor],
    passes_on: bool = False,
) -> list[tf.Tensor]:
    """The same `values`, whose gradient now trains the pulled rows that they were made from.

    Within a step context the gradient is recorded, and otherwise it is pushed at once. With no
    context to state a loss scale, a zero is added to the loss, and its gradient is the scale.

    Args:
        sources: One trains nothing unless some of its values have a gradient.
        to_rows: From the gradients of the values to that of the pack's rows, which is zero but for
            the given pulls.
        passes_on: The values have other inputs too, which need their gradient.
    """
    step, model = _usable(step_context.current()), private_api.outermost_layer()
    optimizer = getattr(model, "optimizer", None)
    learners = [source.learner for source in sources]
    probes = step is None and (scales_loss(optimizer) or any(one.may_be_scaled for one in learners))
    if step is None and optimizer is not None:
        _warn_of_own_tower(model, unwrapped(optimizer))
    given = step or Step(None, None, None, None)
    # A gradient inside tf.cond or a nested tf.function cannot hand its tensors to the outer graph.
    records = step is not None and step.graph is private_api.trace()
    replicas = tf.distribute.get_strategy().num_replicas_in_sync
    with on_cpu():
        counted = _without_gradients(pack, sources, given, replicas, sums_its_loss(model))
        stated_scale = None if given.loss_scale is None else tf.identity(given.loss_scale)
    anchors = {id(one.anchor): one.anchor for one in learners}
    is_asked_for = {
        id(one.learner.anchor): _asking_for(one.learner.anchor, model, one.table.name)
        for one in sources
    }
    reached: set[int] = set()
    all_or_none = all(len(source.values) == len(values) for source in sources)

    def train(gradients: list[tf.Tensor], d_probe: tf.Tensor) -> dict[int, tf.Tensor]:
        """Gives the gradients of the anchors that were asked for."""
        asked = {key for key, is_asked in is_asked_for.items() if is_asked()}
        trained = [
            one
            for one in sources
            if id(one.learner.anchor) in asked and (all_or_none or reached & {*one.values})
        ]
        reached.clear()
        if not trained:
            return {}
        for source in trained:
            _check_has_clicks(source.table, source.learner, given)
            for observe in source.learner.key_observers:
                observe(source.table, pack.keys_of(source.pull))
        tables = {source.pull: source.table for source in trained}
        part = counted._replace(tables=tables, gradients=to_rows(gradients, tables))
        loss_scale = d_probe * replicas if probes else stated_scale
        if records and step_context.current() is given:
            given.record(train, part)
            zero = tf.zeros([])
        else:
            _warn_of_double_decay(set(tables.values()))
            zero = push_all([part], loss_scale)
        if loss_scale is not None and isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            # The optimiser then skips the step too, and lowers the scale.
            zero += tf.where(is_finite(part.gradients), 0.0, float("nan"))
        return dict.fromkeys(asked, zero)

    @tf.custom_gradient
    def forward(*inputs: tf.Tensor) -> Any:
        def backward(d_probe: tf.Tensor, *d_values: tf.Tensor) -> list[tf.Tensor | None]:
            with on_cpu():
                dense = [tf.convert_to_tensor(one) for one in d_values]
                found = train(dense, d_probe)
                return [
                    *(found.get(key, tf.zeros([])) for key in anchors),
                    *(one if passes_on else None for one in dense),
                ]

        return [tf.zeros([]), *map(tf.identity, inputs[len(anchors) :])], backward

    with on_cpu():
        probe, *results = forward(*map(tf.convert_to_tensor, anchors.values()), *values)
        if not all_or_none:
            results = [_noting(one, partial(reached.add, i)) for i, one in enumerate(results)]
    if probes:
        learners[0].add_loss(probe)
    return results


def _without_gradients(
    pack: Pack, sources: Sequence[Source], step: Step, replicas: int, loss_is_sum: bool
) -> Contribution:
    examples = [tf.ones([])] * pack.pulls
    of_step = None if step.examples is None else tf.cast(step.examples * replicas, tf.float32)
    counted, labelled = [], []
    for pull, _, index, learner, _ in sources:
        counted.append(Counted(pull, index, learner.needs_clicks or not step.click_is_guess))
        if learner.slots is not None:
            labelled.append((pull, index, learner.slots))
        if learner.loss_is_mean and not loss_is_sum:
            if (own := of_step) is None:
                own = tf.cast(examples_in(index) * replicas, tf.float32)
            examples[pull] = tf.reshape(own, []) if own.shape.rank else own
    counts = count_keys(pack, counted, step.show, step.click)
    labels = slots.of_keys(pack, labelled) if labelled else None
    return Contribution({}, pack, None, counts, tf.stack(examples), labels)


def _noting(value: tf.Tensor, note: Callable[[], None]) -> tf.Tensor:
    """Calls `note` if a gradient comes this way. A tape gives zeros to outputs that have none."""

    @tf.custom_gradient
    def forward(given: tf.Tensor) -> Any:
        def backward(gradient: tf.Tensor) -> tf.Tensor:
            note()
            return gradient

        return tf.identity(given), backward

    return forward(value)


def _check_has_clicks(table: Table, learner: Learner, step: Step) -> None:
    if learner.needs_clicks and step.click is None:
        raise ValueError(
            f"Table '{table.name}' needs clicks, for its CVM columns or its score policy, and "
            "this step has none. Use tf_ps.Model with one label for each example or with "
            "`click=...`, or put your own step inside `with tf_ps.step(click=...)`."
        )


def _asking_for(anchor: keras.Variable, model: keras.Model, table_name: str) -> Callable[[], bool]:
    """Tells in a backward pass whether it is towards `anchor`. A tape runs all, whatever it is."""
    graph, forms = private_api.trace(through_control_flow=True), forms_of(anchor)

    def is_among(sources: list[Any]) -> bool:
        asked = set(map(id, sources))
        if asked.intersection(map(id, forms)):
            return True
        # A layer that its model does not track, as in a Lambda, trains when the whole model does.
        weights = model.trainable_weights if model else []
        is_hidden = bool(weights) and not any(weight is anchor for weight in weights)
        return is_hidden and all(asked.intersection(map(id, forms_of(w))) for w in weights)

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


def forms_of(variable: keras.Variable) -> list[keras.Variable | tf.Variable]:
    """What a tape may be given for it, also in a stateless call or under a strategy."""
    value = variable.value
    return [variable, value, *getattr(value, "values", ())]


def _warn_of_own_tower(model: keras.Model, optimizer: keras.optimizers.Optimizer) -> None:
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


def _warn_of_double_decay(tables: set[Table]) -> None:
    if (graph := private_api.trace()) is None:
        return
    earlier = _updated.setdefault(graph, weakref.WeakSet())
    for table in tables:
        if table in earlier and settings_of(table).has_dense_decay:
            warnings.warn(
                f"Each call of a layer updates table '{table.name}', so its `dense_decay` acts "
                "more than once in a step. Use tf_ps.Model, an EmbeddingCollection or tf_ps.step.",
                stacklevel=2,
            )
        earlier.add(table)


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


def sums_its_loss(model: keras.Model) -> bool:
    losses = [each for each in keras.tree.flatten(getattr(model, "loss", None)) if each is not None]
    reductions = {getattr(each, "reduction", "") for each in losses}
    return bool(losses) and reductions <= {"sum", "none", None}
