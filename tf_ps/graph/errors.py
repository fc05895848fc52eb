"""The cause within what TensorFlow raises."""

import re

import tensorflow as tf


def last_message(error: tf.errors.OpError) -> str:
    # Before it comes the stack of the op's definition, and after it the op's name.
    last = re.search(r"([^\n]+)\n\s*\[\[", error.message)
    return (last[1] if last else error.message).strip()
