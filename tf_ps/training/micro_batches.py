"""The tower's pass over a batch, piece by piece, with the gradients of the whole."""

from typing import Any

import keras
import tensorflow as tf

from tf_ps.distribute.batch_shares import part_of
from tf_ps.ops import statistics, step_context
from tf_ps.training import halves
from tf_ps.training.crossing import Crossing
from tf_ps.training.halves import Batch, TowerPass
from tf_ps.training.pipeline import Pipeline

_MEANS = {"sum_over_batch_size", "mean"}


def tower_pass(
    model: keras.Model, crossing: Crossing, batch: Batch, options: Pipeline
) -> TowerPass:
    """Only one piece's intermediate values are alive at a time."""
    examples = tf.cast(batch.examples, tf.int32)
    size = _size(examples, options)
    sums_loss = _sums_loss(model)
    by_example = crossing.outputs, crossing.notes, batch.x, batch.y, batch.weight
    for value in tf.nest.flatten(by_example):
        _check_batch_axis(value, batch.examples)
    sliced = len(crossing.floats()) - len(crossing.losses)
    shapes: list[TowerPass] = []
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
        given = Crossing(outputs, notes, crossing.losses)
        with step_context.collecting_statistics() as collected:
            passed = halves.tower_pass(model, given, Batch(x, y, weight, count), weigh)
        increments[:] = collected
        shapes.append(passed._replace(predictions=_predictions(passed, sums_loss)))
        d_weights = [g if g is None else tf.convert_to_tensor(g) for g in passed.d_weights]
        return (
            [*passed.d_crossing[:sliced], *tf.nest.flatten(shapes[-1].predictions)],
            [
                passed.loss,
                *(each.value for each in collected),
                *passed.d_crossing[sliced:],
                *d_weights,
            ],
        )

    # The first piece runs outside the loop, and shows what the loop has to carry.
    first, first_sums = piece(tf.constant(0))
    pieces = tf.maximum((examples + size - 1) // size, 1)
    arrays = [_array(value, pieces).write(0, value) for value in _present(first)]

    def body(index: Any, arrays: list[Any], sums: list[Any]) -> Any:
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
        statistics.accumulate(variable, summed.pop(0), decay)
    losses = len(crossing.losses)
    predictions = tf.nest.pack_sequence_as(shapes[0].predictions, joined[sliced:]).unpack()
    return TowerPass(predictions, loss, joined[:sliced] + summed[:losses], summed[losses:])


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


def _predictions(passed: TowerPass, sums_loss: bool) -> Crossing:
    predictions = Crossing.of(passed.predictions)
    if predictions.has_masks() and not sums_loss:
        raise ValueError(
            "The predictions have a mask, so the mean loss of a batch is not that of its pieces. "
            "Use sample weights in its place, or no micro-batches."
        )
    if not all(
        isinstance(one, tf.Tensor) and one.shape.rank for one in tf.nest.flatten(predictions)
    ):
        raise ValueError("With micro-batches, each output must be dense and have a batch axis.")
    return predictions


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
