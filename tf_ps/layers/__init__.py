"""Keras layers over tables."""

from tf_ps.layers.data_norm import DataNorm
from tf_ps.layers.embedding_collection import EmbeddingCollection
from tf_ps.layers.feature_keys import FeatureKeys
from tf_ps.layers.hierarchical_sigmoid import HierarchicalSigmoid
from tf_ps.layers.negative_sampling import NegativeSampling
from tf_ps.layers.noise_contrastive import NoiseContrastive
from tf_ps.layers.sparse_embedding import SparseEmbedding

__all__ = [
    "DataNorm",
    "EmbeddingCollection",
    "FeatureKeys",
    "HierarchicalSigmoid",
    "NegativeSampling",
    "NoiseContrastive",
    "SparseEmbedding",
]
