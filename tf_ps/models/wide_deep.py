"""Wide&deep (Cheng et al., 2016)."""

import keras

from tf_ps.models.ranking_model import RankingModel
from tf_ps.models.tower import Tower


class _Tower(Tower):
    """Keras files its weights under the name of this class."""


@keras.saving.register_keras_serializable("tf_ps")
class WideDeep(RankingModel):
    """The probability of a click from slots of ids and dense features.

    >>> from tf_ps import Table
    >>> model = WideDeep(Table("ads", dim=4, wide=True), tower=[8], dropout=0.1)
    >>> model(keras.ops.ones((2, 26), "int64")).shape
    TensorShape([2, 1])

    The input is the ids, a tuple `(ids, dense)`, or a dict:

        ids: `[batch, slots]`; or `[batch, slots, ids]`, dense, ragged or sparse, which is pooled.
        dense: `[batch, features]`, optional.
        wide_ids: Like `ids`, for `wide_table`. By default `ids`.
        id_weights, wide_id_weights: One for each id, optional.

    Args:
        table: For the vectors. With `wide=True` it also serves the wide part, in the same pull.
        wide_table: A separate table with `dim=1` for the wide part.
        tower: The sizes of ReLU layers, or any layer or model on `[batch, features]`.
        combiner: How a slot's ids are pooled.
        cvm: Shows the tower each slot's CVM columns.
        wide_mode: The wide sum is added to the "logit", or joins the last layer's input ("concat").
        head: "sigmoid" gives `[batch, 1]`, and "softmax" gives `[batch, 2]`.
        features: A layer that makes the input above from the model's own, on the CPU.
        slots: Their number, if the ids' shape does not state it. With 1, `[batch, ids]` is pooled.
        device: The tower's, such as "GPU:1". By default a GPU where there is one.
        normalization: A layer for the tower's input, such as a `DataNorm`.
        dropout, batch_norm: For each of the ReLU layers.
        tasks: Gives `[batch, tasks]`, to train with a `TaskLoss`. Several tasks share the tower but
            for its last size. The tables count the first binary label as the click.
        experts: The shared layers exist so many times, and each task mixes them by a gate (MMoE).
        slot_tables: Other tables, of any width, by the place of their slot along axis 1 of `ids`.
        deep_only: The places of slots that add no wide weight, such as a history of the items.

    Raises:
        ValueError: There is no wide part, or two arguments do not go together.
    """

    _TOWER = _Tower
