"""Keras layers over tables."""

from tf_ps.layers.feature_keys import FeatureKeys
from tf_ps.layers.sparse_embedding import SparseEmbedding

__all__ = ["FeatureKeys", "SparseEmbedding"]
