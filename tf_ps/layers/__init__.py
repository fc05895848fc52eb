"""Keras layers over tables."""

from typing import TYPE_CHECKING

from tf_ps import _lazy
from tf_ps.layers.data_norm import DataNorm
from tf_ps.layers.embedding_collection import EmbeddingCollection
from tf_ps.layers.feature_keys import FeatureKeys
from tf_ps.layers.sparse_embedding import SparseEmbedding

if TYPE_CHECKING:
    from tf_ps.word2vec.layers.hierarchical_sigmoid import HierarchicalSigmoid
    from tf_ps.word2vec.layers.negative_sampling import NegativeSampling
    from tf_ps.word2vec.layers.noise_contrastive import NoiseContrastive

__all__ = [
    "DataNorm",
    "EmbeddingCollection",
    "FeatureKeys",
    "HierarchicalSigmoid",
    "NegativeSampling",
    "NoiseContrastive",
    "SparseEmbedding",
]

# word2vec builds on this package.
_HOMES = {
    "HierarchicalSigmoid": "tf_ps.word2vec.layers.hierarchical_sigmoid",
    "NegativeSampling": "tf_ps.word2vec.layers.negative_sampling",
    "NoiseContrastive": "tf_ps.word2vec.layers.noise_contrastive",
}

__getattr__, __dir__ = _lazy.loaders(__name__, __all__, _HOMES)
