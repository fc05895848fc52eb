"""Ready-made models."""

from tf_ps.models.wide_deep import WideDeep

__all__ = ["WideDeep"]
