"""The dense part's pass over a batch, piece by piece, with the gradients of the whole."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_ps.compat import private_api
from tf_ps.distribute.sync.batch_shares import part_of
from tf_ps.ops.step import statistics, step_context
from tf_ps.training.activations import Activations
from tf_ps.training.batch import Batch, DensePass
from tf_ps.training.pipeline import Pipeline
from tf_ps.training.split import overrides
from tf_ps.training.xla import waits_for_other_replicas

_MEANS = {"sum_over_batch_size", "mean"}

OnePass = Callable[[Activations, Batch, Callable[[tf.Tensor], tf.Tensor]], DensePass]


def dense_pass(
    one_pass: OnePass, model: keras.Model, activations: Activations, batch: Batch, options: Pipeline
) -> DensePass:
    """Only one piece's intermediate values are alive at a time."""
    _check_replicas(model)
    examples = tf.cast(batch.examples, tf.int32)
    size = _size(examples, options)
    sums_loss = _sums_loss(model)
    x = batch.x if overrides(model, "compute_loss") else None
    by_example = activations.outputs, activations.notes, x, batch.y, batch.loss_weight
    for value in tf.nest.flatten(by_example):
        _check_batch_axis(value, batch.examples)
    sliced = len(activations.floats()) - len(activations.losses)
    shapes: list[DensePass] = []
    increments: list[statistics.Increment] = []

    def piece(start: tf.Tensor) -> tuple[list[Any], list[Any]]:
        """What is joined over the pieces, and what is summed. Either may hold None."""
        count = tf.minimum(size, examples - start)
        share = tf.cast(count, tf.float32) / tf.cast(tf.maximum(examples, 1), tf.float32)

        def weigh(loss: tf.Tensor) -> tf.Tensor:
            part = tf.cast(share, loss.dtype)
            if not sums_loss:
                return loss * part
            added = sum(tf.cast(tf.reduce_sum(one), loss.dtype) for one in model.losses)
            return loss - added * (1 - part)

        outputs, notes, x, y, weight = part_of(by_example, start, start + count)
        given = Activations(outputs, notes, activations.losses, {})
        with step_context.collecting_statistics() as collected:
            passed = one_pass(given, Batch(x, y, weight, weight, count), weigh)
        increments[:] = collected
        _check_predictions(passed.predictions, sums_loss)
        shapes.append(passed)
        d_weights = [g if g is None else tf.convert_to_tensor(g) for g in passed.d_weights]
        return (
            [*passed.d_activations[:sliced], *tf.nest.flatten(shapes[-1].predictions)],
            [
                passed.loss,
                *(each.value for each in collected),
                *passed.d_activations[sliced:],
                *d_weights,
            ],
        )

    # The first piece runs outside the loop, and shows what the loop has to carry.
    first, first_sums = piece(tf.constant(0))
    pieces = tf.maximum((examples + size - 1) // size, 1)
    arrays = [_array(value, pieces).write(0, value) for value in _present(first)]

    def body(index: tf.Tensor, arrays: list[tf.TensorArray], sums: list[Any]) -> Any:
        with tf.control_dependencies(sums):
            start = index * size
        joined, added = map(_present, piece(start))
        return (
            index + 1,
            [array.write(index, value) for array, value in zip(arrays, joined, strict=True)],
            [tf.ensure_shape(a + b, a.shape) for a, b in zip(sums, added, strict=True)],
        )

    carried = 1, arrays, _present(first_sums)
    _, arrays, sums = tf.while_loop(lambda i, *_: i < pieces, body, carried, parallel_iterations=1)
    joined = _in_place_of(first, [array.concat() for array in arrays])
    loss, *summed = _in_place_of(first_sums, sums)
    for variable, _, decay in increments:
        step_context.accumulate(variable, summed.pop(0), decay)
    losses = len(activations.losses)
    predictions = tf.nest.pack_sequence_as(shapes[0].predictions, joined[sliced:])
    return DensePass(predictions, loss, joined[:sliced] + summed[:losses], summed[losses:])


def _size(examples: tf.Tensor, options: Pipeline) -> tf.Tensor:
    size, steps = options.micro_batch_size, options.accumulate_steps
    if size is None:
        return tf.maximum((examples + steps - 1) // steps, 1)
    if steps is not None:
        message = f"A batch is larger than micro_batch_size * accumulate_steps = {size} * {steps}."
        tf.debugging.assert_less_equal(examples, min(size * steps, 2**31 - 1), message)
    return tf.minimum(size, tf.maximum(examples, 1))


def _sums_loss(model: keras.Model) -> bool:
    losses = [loss for loss in keras.tree.flatten(model.loss) if loss is not None]
    reductions = [getattr(loss, "reduction", "mean") for loss in losses]
    if reductions != ["sum"] and not _MEANS.issuperset(reductions):
        raise ValueError(
            f"The pieces of a batch do not add up to it under the loss reductions {reductions}. "
            "Use the default, or one loss that sums, or no micro-batches."
        )
    return reductions == ["sum"]


def _check_predictions(predictions: Activations, sums_loss: bool) -> None:
    if predictions.has_masks() and not sums_loss:
        raise ValueError(
            "The predictions have a mask, so the mean loss of a batch is not that of its pieces. "
            "An embedding without a combiner makes one. Pool it, use sample weights in its place, "
            "or use no micro-batches."
        )
    if not all(
        isinstance(one, tf.Tensor) and one.shape.rank for one in tf.nest.flatten(predictions)
    ):
        raise ValueError("With micro-batches, each output must be dense and have a batch axis.")


def _check_replicas(model: keras.Model) -> None:
    """Within a loop, a replica cannot wait for the others."""
    if tf.distribute.get_strategy().num_replicas_in_sync == 1:
        return
    for layer in private_api.all_layers(model):
        averages = isinstance(layer, keras.layers.BatchNormalization) and layer.trainable
        if averages or waits_for_other_replicas(layer):
            raise ValueError(
                f"The replicas keep the statistics of '{layer.name}' together, which they cannot "
                "do for each micro-batch. Leave one of the two out."
            )


def _check_batch_axis(value: Any, examples: tf.Tensor) -> None:
    message = "With micro-batches, all that the tower and the loss get must have a batch axis."
    if value is not None and value.shape.rank == 0:
        raise ValueError(message)
    if isinstance(value, tf.Tensor):
        tf.debugging.assert_equal(tf.shape(value)[0], tf.cast(examples, tf.int32), message)


def _array(like: tf.Tensor, size: tf.Tensor) -> tf.TensorArray:
    shape = [None, *like.shape[1:]]
    return tf.TensorArray(like.dtype, size, infer_shape=False, element_shape=shape)


def _present(values: list[Any]) -> list[Any]:
    return [value for value in values if value is not None]


def _in_place_of(values: list[Any], new: list[Any]) -> list[Any]:
    given = iter(new)
    return [None if value is None else next(given) for value in values]
