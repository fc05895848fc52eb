"""Ready-made models."""

from tf_ps.models.skip_gram import SkipGram
from tf_ps.models.wide_deep import WideDeep

__all__ = ["SkipGram", "WideDeep"]
