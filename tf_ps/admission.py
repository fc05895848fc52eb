"""Policies for when a key earns its weights."""

from tf_ps.config.admission import Count, Probability, ScoreThreshold

__all__ = ["Count", "Probability", "ScoreThreshold"]
