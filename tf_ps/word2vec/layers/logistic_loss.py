"""The LogisticLoss op and its gradient."""

import math

import tensorflow as tf

from tf_ps.graph.placement import on_cpu
from tf_ps.ops.library import native_ops


def logistic_loss(
    inputs: tf.Tensor,
    rows: tf.Tensor,
    index: tf.RaggedTensor,
    answers: tf.Tensor,
    offsets: tf.Tensor | None = None,
    limit: float = math.inf,
) -> tf.Tensor:
    """Each input's summed cross-entropy over its decisions. Differentiable in `inputs` and `rows`.

    Args:
        inputs: `[examples, dim]`.
        rows: `[n, dim]`, or with a bias before each vector.
        index: `[examples, None]`: the row of each decision.
        answers: The right answer to each decision, flat.
        offsets: `[n]`, added to the logits of each row.
        limit: Logits are clipped to it. Their gradient passes through.
    """
    with on_cpu():
        offsets = tf.zeros([0]) if offsets is None else offsets
        losses, _, _ = native_ops.tf_ps_logistic_loss(
            inputs, rows, index.values, index.row_splits, answers, offsets, limit
        )
    return losses


@tf.RegisterGradient("TfPsLogisticLoss")
def _gradient(op: tf.Operation, d_losses: tf.Tensor, *_: object) -> list[tf.Tensor | None]:
    _, slopes, d_inputs = op.outputs
    with on_cpu():
        d_losses = tf.convert_to_tensor(d_losses)
        d_rows = native_ops.tf_ps_logistic_loss_grad(*op.inputs[:4], slopes, d_losses)
        return [d_inputs * d_losses[:, None], d_rows, *[None] * 5]
