"""A row's first values."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from tf_ps.config.checks import integer, number, store

if TYPE_CHECKING:
    import keras

_ARGUMENTS = {
    "constant": ("value",),
    "uniform": ("minval", "maxval"),
    "normal": ("mean", "stddev"),
    "truncatednormal": ("mean", "stddev"),
}
_NATIVE_KINDS = {"constant": 0, "uniform": 0, "normal": 1, "truncatednormal": 2}


@dataclass(frozen=True)
class Initializer:
    """A constant `a`, uniform on [a, b), or (truncated) normal with mean `a` and deviation `b`."""

    kind: str
    a: float
    b: float = 0.0
    seed: int = 0

    def __post_init__(self) -> None:
        names = _ARGUMENTS[self.kind]
        a = number(names[0], self.a)
        b = number(names[-1], self.b, a if self.kind == "uniform" else 0)
        store(self, a=a, b=b, seed=integer("seed", self.seed, 0, 2**64 - 1))

    def to_json(self) -> dict[str, Any]:
        values = dict(zip(_ARGUMENTS[self.kind], (self.a, self.b), strict=False))
        return {"type": self.kind, **values, "seed": self.seed}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Initializer":
        values = [fields[name] for name in _ARGUMENTS[fields["type"]]]
        a, b = [*values, 0.0][:2]
        return cls(fields["type"], a, b, fields.get("seed") or 0)

    def to_native(self) -> dict[str, Any]:
        scale = self.b - self.a if self.kind == "uniform" else self.b
        return {
            "kind": _NATIVE_KINDS[self.kind],
            "offset": self.a,
            "scale": scale,
            "seed": self.seed,
        }


ZEROS = Initializer("constant", 0.0)

# Keras' names, with its defaults.
_NAMED = {
    "zeros": ZEROS,
    "constant": ZEROS,
    "ones": Initializer("constant", 1.0),
    "uniform": Initializer("uniform", -0.05, 0.05),
    "normal": Initializer("normal", 0.0, 0.05),
    "truncatednormal": Initializer("truncatednormal", 0.0, 0.05),
}


InitializerLike: TypeAlias = "Initializer | keras.Initializer | str"


def get(initializer: InitializerLike) -> Initializer:
    """From a Keras initialiser or its name."""
    if isinstance(initializer, Initializer):
        return initializer
    is_keras = type(initializer).__module__.startswith("keras.")
    given = type(initializer).__name__ if is_keras else initializer
    name = given.lower().replace("_", "").removeprefix("random") if isinstance(given, str) else ""
    if name not in _NAMED:
        raise ValueError(
            f"A table cannot use the initialiser {given!r}: rows are made one at a time, and there "
            "is no fan-in. Use Keras' Zeros, Ones, Constant, RandomUniform, RandomNormal or "
            "TruncatedNormal, or the name of one."
        )
    if not isinstance(initializer, str) and name in _ARGUMENTS:
        return Initializer.from_json({"type": name, **initializer.get_config()})
    return _NAMED[name]
