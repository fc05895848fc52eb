"""The FillCvm op and its gradient."""

from typing import Any, NamedTuple

import tensorflow as tf

from tf_ps.graph.ids import Ids, arrange, no_splits, pooling_splits, values_of, weights_like
from tf_ps.graph.placement import on_cpu
from tf_ps.ops.library import native_ops
from tf_ps.ops.pulling import Pulled
from tf_ps.ops.stock import frozen

COMBINERS = (None, "sum", "mean", "sqrtn", "max")
_ATTRIBUTES = ("combiner", "weighted", "has_counts", "cvm", "has_wide", "dim", "slots")


class Filled(NamedTuple):
    """What `fill_cvm` returns.

    Attributes:
        deep: The vectors, after the show and click columns if those were asked for.
        wide: The wide weights, with a last axis of width 1. None if the table has none.

    Examples:
        >>> pulled = tf_ps.ops.pull(tf_ps.Table("ads", dim=4, wide=True), np.array([7, 9]))
        >>> deep, wide = tf_ps.ops.fill_cvm(pulled)
        >>> deep.shape, wide.shape
        (TensorShape([2, 4]), TensorShape([2, 1]))
    """

    deep: Any
    wide: Any


def check_combiner(combiner: str | None) -> None:
    if combiner not in COMBINERS:
        raise ValueError(f"`combiner` must be one of {COMBINERS}, but is {combiner!r}.")


def check_poolable(ids: Ids, combiner: str | None, weights: Ids | None) -> None:
    if combiner and ids.shape.rank < 2:
        raise ValueError(
            f"A combiner pools the last axis of each example, but the ids have shape {ids.shape}. "
            "Add an axis, or leave the combiner out."
        )
    if combiner == "max" and weights is not None:
        raise ValueError('The "max" combiner takes no `weights`. Use "sum", "mean" or "sqrtn".')


@tf.autograph.experimental.do_not_convert
def fill_cvm(
    pulled: Pulled, combiner: str | None = None, *, cvm: bool = False, weights: Ids | None = None
) -> Filled:
    """Puts each id's row in the id's place. Differentiable in `pulled.rows` and `weights`.

    Args:
        pulled: What `pull` returned.
        combiner: "sum", "mean", "sqrtn" or "max" pools the last axis. Padding does not count.
        cvm: Puts ln(show+1) and ln(click+1) - ln(show+1) before the vector. Pooled, they are of the
            plainly summed counts. Without it, counts that were pulled stay hidden.
        weights: One for each id, in a tensor of the same kind.

    Returns:
        `deep` of shape `ids.shape + [dim]`, less the pooled axis and plus 2 for `cvm`, and `wide`
        of the same shape with width 1.

    Raises:
        ValueError: The combiner is unknown, or `cvm` is asked of rows that were pulled without
            counts.

    Examples:
        >>> ids = np.array([[7, 9], [7, 0]])
        >>> pulled = tf_ps.ops.pull(tf_ps.Table("ads", dim=4), ids, counts=True)
        >>> tf_ps.ops.fill_cvm(pulled, "sum", cvm=True).deep.shape
        TensorShape([2, 6])
    """
    with on_cpu():
        deep, wide = fill_lines(pulled, combiner, cvm, weights)
        pooled = combiner is not None
        return Filled(
            arrange(pulled.index, deep, pooled),
            arrange(pulled.index, wide, pooled) if pulled.table.wide else None,
        )


def fill_lines(
    pulled: Pulled,
    combiner: str | None,
    cvm: bool,
    weights: Ids | None = None,
    slots: int = 1,
    extra: tf.Tensor | None = None,
) -> tuple[tf.Tensor, tf.Tensor]:
    """Lines of `slots` bags side by side and then `extra`'s columns; and each line's wide sum."""
    check_combiner(combiner)
    if cvm and not pulled.has_counts:
        raise ValueError("`cvm=True` needs the counts. Pull with `counts=True`.")
    index, table = pulled.index, pulled.table
    check_poolable(index, combiner, weights)
    op = frozen.fill_cvm if frozen.is_frozen(table) else native_ops.tf_ps_fill_cvm
    deep, wide = op(
        pulled.rows,
        values_of(index),
        pooling_splits(index) if combiner else no_splits(),
        tf.zeros([0]) if weights is None else weights_like(index, weights),
        tf.zeros([0, 0]) if extra is None else extra,
        combiner=combiner or "none",
        weighted=weights is not None,
        has_counts=pulled.has_counts,
        cvm=cvm,
        has_wide=table.wide,
        dim=table.dim,
        slots=slots,
    )
    deep.set_shape([None, slots * (2 * cvm + table.dim) + (0 if extra is None else extra.shape[1])])
    wide.set_shape([None, int(table.wide)])
    return deep, wide


def weights_gradient(inputs: list[tf.Tensor], **attributes: Any) -> tf.Tensor:
    """`inputs` are those of FillCvm, and the gradients of its outputs."""
    return native_ops.tf_ps_fill_cvm_weights_grad(*inputs, **{**attributes, "weighted": True})


@tf.RegisterGradient("TfPsFillCvm")
def _gradient(op: tf.Operation, d_deep: tf.Tensor, d_wide: tf.Tensor) -> list[tf.Tensor | None]:
    attributes = {name: op.get_attr(name) for name in _ATTRIBUTES}
    # Gradients do not inherit the forward op's device.
    with on_cpu():
        given = [*op.inputs, tf.convert_to_tensor(d_deep), tf.convert_to_tensor(d_wide)]
        d_rows = native_ops.tf_ps_fill_cvm_grad(*given, **attributes)
        d_weights = d_extra = None
        if attributes["weighted"]:
            d_weights = weights_gradient(given, **attributes)
        if extra_width := op.inputs[4].shape[1]:
            d_extra = given[-2][:, -extra_width:]
    return [d_rows, None, None, d_weights, d_extra]
