"""The optimisers of tables."""

from tf_ps.config.optimizers import SGD, Adagrad, Adam, AdamD2Sum, DecayedSum, Ftrl, ShowAdagrad

__all__ = ["SGD", "Adagrad", "Adam", "AdamD2Sum", "DecayedSum", "Ftrl", "ShowAdagrad"]
