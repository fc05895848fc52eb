"""Synchronous training under a tf.distribute strategy."""
