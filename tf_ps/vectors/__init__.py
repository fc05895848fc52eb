"""Trained word vectors: their files, and what can be asked of them. Needs no TensorFlow."""
