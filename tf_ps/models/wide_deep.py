"""Wide&deep (Cheng et al., 2016)."""

import keras

from tf_ps.models.ranking_model import RankingModel
from tf_ps.models.tower import Tower


class _Tower(Tower):
    """Keras files its weights under the name of this class."""


@keras.saving.register_keras_serializable("tf_ps")
class WideDeep(RankingModel):
    """Wide&deep: the probability of a click, from slots of ids and dense features.

    The input is the ids, a tuple `(ids, dense)`, or a dict of these:

    - `ids`: `[batch, slots]`; or `[batch, slots, ids]`, dense, ragged or sparse, which is pooled.
    - `dense`: `[batch, features]`, optional.
    - `wide_ids`: Like `ids`, for `wide_table`. By default `ids`.
    - `id_weights`, `wide_id_weights`: One for each id, optional.

    Args:
        table: For the vectors. With `wide=True` it also serves the wide part, in the same pull.
        wide_table: A separate table with `dim=1` for the wide part.
        tower: The sizes of ReLU layers, or any layer or model on `[batch, features]`.
        combiner: How a slot's ids are pooled.
        cvm: Gives the tower each slot's two show and click (CVM) columns.
        wide_mode: The wide sum is added to the "logit", or joins the last layer's input ("concat").
        head: "sigmoid" gives `[batch, 1]`, and "softmax" gives `[batch, 2]`.
        features: A layer that makes the input above from the model's own, on the CPU.
        slots: Their number, if the ids' shape does not state it. With 1, `[batch, ids]` is pooled.
        device: The tower's, such as "GPU:1". By default a GPU where there is one.
        normalization: A layer for the tower's input, such as a `DataNorm`.
        tasks: Gives `[batch, tasks]`, to train with a `TaskLoss`. Several tasks share the tower but
            for its last size. The tables count the first binary label as the click.
        experts: Makes this many copies of the shared layers, which each task mixes by a gate: a
            multi-gate mixture of experts (MMoE).
        slot_tables: Other tables, of any width, by the place of their slot along axis 1 of `ids`.
        deep_only: The places of slots that add no wide weight, such as a history of the items.
        dropout: The rate of dropout at each of the ReLU layers.
        batch_norm: Adds batch normalisation to each of them.

    Returns:
        Probabilities `[batch, 1]`, or `[batch, 2]` from a softmax head, or `[batch, tasks]`.

    Raises:
        ValueError: There is no wide part, or two arguments do not go together.

    Examples:
        >>> model = tf_ps.models.WideDeep(tf_ps.Table("ads", dim=4, wide=True), tower=[8])
        >>> model({"ids": np.ones((2, 26), np.int64), "dense": np.ones((2, 13))}).shape
        TensorShape([2, 1])
    """

    _TOWER = _Tower
