"""The table's TensorFlow ops, for hand-written training loops.

pulled = tf_ps.ops.pull(table, ids)
with tf.GradientTape() as tape:
    tape.watch(pulled.rows)
    loss = loss_of(tf_ps.ops.fill_cvm(pulled, "sum").deep)
tf_ps.ops.push(pulled, tape.gradient(loss, pulled.rows), click=labels)
"""

from tf_ps.ops.filling import Filled, fill_cvm
from tf_ps.ops.pulling import Pulled, pull
from tf_ps.ops.pushing import push

__all__ = ["Filled", "Pulled", "fill_cvm", "pull", "push"]
