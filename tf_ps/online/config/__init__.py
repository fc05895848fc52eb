"""The job file: its keys, and what is wrong with it. This needs no TensorFlow."""
