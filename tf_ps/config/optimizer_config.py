"""Optimisers from Keras' objects and names, and to and from plain dictionaries."""

import dataclasses
import sys
from typing import TYPE_CHECKING, Any, TypeAlias

from tf_ps.config.optimizers import (
    SGD,
    Adagrad,
    Adam,
    AdamD2Sum,
    DecayedSum,
    Ftrl,
    Optimizer,
    ShowAdagrad,
)

if TYPE_CHECKING:
    import keras

OptimizerLike: TypeAlias = "Optimizer | keras.optimizers.Optimizer | str"

_TYPES: dict[str, type[Optimizer]] = {
    kind.__name__.lower(): kind
    for kind in (SGD, Adagrad, Adam, AdamD2Sum, DecayedSum, Ftrl, ShowAdagrad)
}
_CHOICES = "Use SGD, Adagrad, Adam, AdamD2Sum, Ftrl or ShowAdagrad from tf_ps.optimizers."
_WITHOUT_EFFECT = ("name", "ema_momentum", "ema_overwrite_frequency")


def get(optimizer: OptimizerLike) -> Optimizer:
    if isinstance(optimizer, Optimizer) and type(optimizer) in _TYPES.values():
        return optimizer
    if isinstance(optimizer, str) and optimizer.lower() == "adamw":
        return Adam(weight_decay=0.004)
    if isinstance(optimizer, str):
        return from_json({"type": optimizer})
    if type(optimizer).__module__.startswith("keras.") and hasattr(optimizer, "get_config"):
        return _from_keras(optimizer)
    raise TypeError(f"A table cannot run the optimiser {optimizer!r}. {_CHOICES}")


def type_named(name: str) -> type[Optimizer]:
    if name.lower() not in _TYPES:
        raise ValueError(f"A table cannot run the optimiser {name!r}. {_CHOICES}")
    return _TYPES[name.lower()]


def _from_keras(optimizer: "keras.optimizers.Optimizer") -> Optimizer:
    name, config = type(optimizer).__name__, optimizer.get_config()
    kind = type_named("Adam" if name == "AdamW" else name)
    known = {field.name for field in dataclasses.fields(kind)}
    for option, value in config.items():
        if value and option not in known and option not in _WITHOUT_EFFECT:
            raise ValueError(f"A table cannot honour {name}({option}={value!r}). Leave it out.")
    if isinstance(config["learning_rate"], dict):
        try:
            # Keras is loaded, since the caller holds one of its objects.
            schedules = sys.modules["keras"].optimizers.schedules
            config["learning_rate"] = schedules.deserialize(config["learning_rate"])
        except (TypeError, ValueError):
            raise ValueError(
                "This learning rate cannot be copied out of a Keras optimiser. Pass it to "
                f"tf_ps.optimizers.{kind.__name__} instead."
            ) from None
    return kind(**{option: value for option, value in config.items() if option in known})


def to_json(optimizer: Optimizer) -> dict[str, Any]:
    """A schedule is code, so its first rate stands in for it."""
    fields = {field.name: getattr(optimizer, field.name) for field in dataclasses.fields(optimizer)}
    fields["learning_rate"] = vars(optimizer)["_first_rate"]
    if not optimizer.dense_decay:  # servers and readers from before it then still understand
        del fields["dense_decay"]
    return {"type": type(optimizer).__name__, **fields}


def from_json(fields: dict[str, Any]) -> Optimizer:
    arguments = dict(fields)
    return type_named(arguments.pop("type"))(**arguments)


def to_native(optimizer: Optimizer) -> dict[str, Any]:
    low, high = optimizer.bounds or (None, None)
    return {**vars(optimizer), "kind": optimizer._KIND, "lower_bound": low, "upper_bound": high}


def schema(optimizer: Optimizer) -> str:
    """What decides the state that a row stores."""
    variant = optimizer._variant()
    return type(optimizer).__name__ + (f" with {variant}" if variant else "")
