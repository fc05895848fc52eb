"""A table's settings from its keys in a job file."""

import dataclasses
from typing import Any

from tf_ps.config import admission, initializer, optimizer_config
from tf_ps.config.optimizers import Optimizer
from tf_ps.config.retention import Retention, Score
from tf_ps.config.table_settings import TableSettings
from tf_ps.config.tiering import Tiering

_ADMISSIONS = {
    kind.__name__.lower(): kind
    for kind in (admission.Count, admission.Probability, admission.ScoreThreshold)
}


def table_settings(keys: dict[str, Any]) -> TableSettings:
    readers: dict[str, Any] = {
        "optimizer": _optimizer,
        "wide_optimizer": _optimizer,
        "initializer": _initializer,
        "wide_initializer": _initializer,
        "admission": _admission,
        "retention": lambda given: _made(Retention, given),
        "score": lambda given: _made(Score, given),
        "tiering": lambda given: _made(Tiering, given),
    }
    arguments = {name: value for name, value in keys.items() if name not in readers}
    for name, read in readers.items():
        try:
            if keys[name] is not None:
                arguments[name] = read(keys[name])
        except (TypeError, ValueError) as error:
            raise ValueError(f"in `{name}`, {error}") from None
    return TableSettings(**arguments)


def typed(given: Any) -> tuple[str, dict[str, Any]]:
    """From `adam`, or from `{type: adam, beta_1: 0.8}`."""
    arguments = {"type": given} if isinstance(given, str) else dict(given)
    if not isinstance(kind := arguments.pop("type", None), str):
        raise ValueError("`type` is missing. Add it.")
    return kind, arguments


def _made(kind: Any, arguments: dict[str, Any]) -> Any:
    fields = dataclasses.fields(kind)
    known = [field.name for field in fields]
    if unknown := [name for name in arguments if name not in known]:
        raise ValueError(f"`{unknown[0]}` is not a key. Use one of: {', '.join(known)}.")
    for field in fields:
        if field.default is dataclasses.MISSING and field.name not in arguments:
            raise ValueError(f"`{field.name}` is missing. Add it.")
    return kind(**arguments)


def _optimizer(given: object) -> Optimizer:
    kind, arguments = typed(given)
    return _made(optimizer_config.type_named(kind), arguments)


def _admission(given: object) -> Any:
    kind, arguments = typed(given)
    if kind.lower() not in _ADMISSIONS:
        raise ValueError(f"`type` must be Count, Probability or ScoreThreshold, but is {kind!r}.")
    return _made(_ADMISSIONS[kind.lower()], arguments)


def _initializer(given: object) -> initializer.Initializer:
    kind, arguments = typed(given)
    defaults = initializer.get(kind).to_json()
    if unknown := [name for name in arguments if name not in defaults]:
        raise ValueError(f"`{unknown[0]}` is not a key. Use one of: {', '.join(defaults)}.")
    return initializer.Initializer.from_json(defaults | arguments)
