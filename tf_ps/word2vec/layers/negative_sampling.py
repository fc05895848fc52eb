"""word2vec's negative sampling."""

import keras

from tf_ps.word2vec.layers.sampled_output import SampledOutput


@keras.saving.register_keras_serializable("tf_ps")
class NegativeSampling(SampledOutput):
    """The logistic loss of each label against `negatives` random classes, drawn afresh for each.

    >>> import tensorflow as tf, tf_ps
    >>> table = tf_ps.Table("items", dim=4, padding_id=None, initializer="zeros")
    >>> NegativeSampling(table, counts=10**9)(tf.ones([2, 4]), labels=tf.constant([7, -1])).numpy()
    array([4.158883, 0.      ], dtype=float32)

    Call it as `layer(inputs, labels, samples=None)`. Inputs are `[batch, ..., dim]`, and each has
    one label, or several along a further axis, which may be ragged. A label of -1 is padding. The
    output is each input's loss, summed over its labels. `samples` are negatives to use instead of
    drawn ones: `[negatives]`, or that many for each label.

    Args:
        table: The output weights, with `padding_id=None`. Its wide weight, if any, is the bias.
        counts: How often each class occurs. Or just the number of classes, to draw uniformly.
        power: Classes are drawn in proportion to their count to this power.
        loss_reduction: As for SparseEmbedding.
    """
