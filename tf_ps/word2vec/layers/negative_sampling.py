"""word2vec's negative sampling."""

import keras

from tf_ps.word2vec.layers.sampled_output import SampledOutput


@keras.saving.register_keras_serializable("tf_ps")
class NegativeSampling(SampledOutput):
    """The logistic loss of each label against random classes, which are drawn afresh for each.

    Call it as `layer(inputs, labels, samples=None)`. Inputs are `[batch, ..., dim]`, and each has
    one label, or several along a further axis, which may be ragged. A label of -1 is padding.
    `samples` are negatives to use instead of drawn ones: `[negatives]`, or that many for each
    label.

    Args:
        table: The output weights, with `padding_id=None`. Its wide weight, if any, is the bias.
        counts: How often each class occurs. Or just the number of classes, to draw uniformly.
        power: Classes are drawn in proportion to their count to this power.
        loss_reduction: As for SparseEmbedding.
        negatives: How many classes are drawn for each label.
        seed: For those draws.

    Returns:
        Each input's loss, `[batch, ...]`, summed over its labels.

    Raises:
        ValueError: The table has a padding id, or a number is out of range.

    Examples:
        >>> table = tf_ps.Table("items", dim=4, padding_id=None, initializer="zeros")
        >>> layer = tf_ps.layers.NegativeSampling(table, counts=10**9)
        >>> layer(tf.ones([2, 4]), labels=tf.constant([7, -1])).numpy()
        array([4.158883, 0.      ], dtype=float32)
    """
