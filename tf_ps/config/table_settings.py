"""All that defines a table, apart from its name and its rows."""

import logging
import re
from dataclasses import asdict, astuple, dataclass, field, replace
from typing import Any

from tf_ps.config import optimizer_config
from tf_ps.config.admission import Admission, Count, Probability, ScoreThreshold
from tf_ps.config.checks import integer, store
from tf_ps.config.initializer import ZEROS, Initializer
from tf_ps.config.optimizers import Optimizer, ShowAdagrad
from tf_ps.config.retention import Retention, Score
from tf_ps.config.tiering import Tiering

MAX_DIM = 16384
DEFAULT_OPTIMIZER = ShowAdagrad(0.1, initial_g2sum=0.3)
DEFAULT_INITIALIZER = Initializer("uniform", -0.01, 0.01)

# In the order of the native enumerations.
_PRECISIONS = ("float32", "float16", "bfloat16", "int8")
_ADMISSIONS = (type(None), Count, Probability, ScoreThreshold)


def check_name(name: object) -> str:
    """Names go into paths, logs and metrics, so they are plain."""
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]{0,127}", name):
        raise ValueError(
            "A table's name must be up to 128 letters, digits, '_', '.' or '-', and not start with "
            f"'.' or '-', but is {name!r}."
        )
    return name


@dataclass(frozen=True)
class TableSettings:
    dim: int
    wide: bool = False
    precision: str = "float32"
    seed: int = 0
    padding_id: int | None = 0
    initializer: Initializer = DEFAULT_INITIALIZER
    wide_initializer: Initializer = ZEROS
    optimizer: Optimizer = DEFAULT_OPTIMIZER
    wide_optimizer: Optimizer | None = None  # None: as `optimizer`
    admission: Admission | None = None
    retention: Retention = field(default_factory=Retention)
    score: Score = field(default_factory=Score)
    counts: bool = True
    tiering: Tiering | None = None

    def __post_init__(self) -> None:
        store(self, dim=integer("dim", self.dim, 1, MAX_DIM), wide=bool(self.wide))
        store(self, seed=integer("seed", self.seed, 0, 2**64 - 1))
        if self.padding_id is not None:
            padding_id = integer("padding_id", self.padding_id, -(2**63), 2**64 - 1)
            store(self, padding_id=padding_id % 2**64)
        if self.precision not in _PRECISIONS:
            raise ValueError(f"`precision` must be one of {_PRECISIONS}, not {self.precision!r}.")
        if not self.wide and (self.wide_optimizer or self.wide_initializer != ZEROS):
            raise ValueError("`wide_optimizer` and `wide_initializer` need `wide=True`.")
        for name, kinds, wanted in (
            ("admission", _ADMISSIONS, "tf_ps.admission.Count, Probability or ScoreThreshold"),
            ("retention", (Retention,), "tf_ps.Retention"),
            ("score", (Score,), "tf_ps.Score"),
            ("tiering", (Tiering, type(None)), "tf_ps.Tiering"),
        ):
            if type(value := getattr(self, name)) not in kinds:
                raise TypeError(f"`{name}` must be a {wanted}, but is {value!r}.")
        store(self, counts=bool(self.counts))
        for what, is_used in (
            ("This `admission`", isinstance(self.admission, Count | ScoreThreshold)),
            ("A retention's `min_score`", self.retention.min_score is not None),
            ("A retention's `decay`", self.retention.decay != 1),
        ):
            if is_used:
                self.check_counts(what)

    def check_counts(self, what: str) -> None:
        if not self.counts:
            raise ValueError(
                f"{what} needs each key's shows and clicks, which a table with counts=False does "
                "not keep."
            )

    def portable(self) -> "TableSettings":
        """Without what is of this machine."""
        return replace(self, tiering=self.tiering and Tiering(self.tiering.memory_bytes))

    @property
    def width(self) -> int:
        return self.wide + self.dim

    @property
    def effective_wide_optimizer(self) -> Optimizer:
        return self.wide_optimizer or self.optimizer

    @property
    def state_width(self) -> int:
        return self.effective_wide_optimizer._state_width(self.wide) + self.optimizer._state_width(
            self.dim
        )

    @property
    def has_dense_decay(self) -> bool:
        return bool(self.optimizer.dense_decay or self.effective_wide_optimizer.dense_decay)

    @property
    def needs_clicks(self) -> bool:
        """Whether a threshold on the score decides what is kept."""
        by_score = isinstance(self.admission, ScoreThreshold) or bool(self.retention.min_score)
        return by_score and self.score.click != self.score.nonclick

    def with_rates_of(self, other: "TableSettings") -> "TableSettings":
        deep = replace(self.optimizer, learning_rate=other.optimizer.learning_rate)
        if self.wide_optimizer is None or other.wide_optimizer is None:
            return replace(self, optimizer=deep)
        wide = replace(self.wide_optimizer, learning_rate=other.wide_optimizer.learning_rate)
        return replace(self, optimizer=deep, wide_optimizer=wide)

    def schema(self) -> dict[str, Any]:
        """The settings that are fixed for a table's life."""
        return {
            "dim": self.dim,
            "wide": self.wide,
            "precision": self.precision,
            "counts": self.counts,
            "seed": self.seed,
            "padding_id": self.padding_id,
            "initializer": self.initializer.to_json(),
            "wide_initializer": self.wide_initializer.to_json(),
            "optimizer": optimizer_config.schema(self.optimizer),
            "wide_optimizer": optimizer_config.schema(self.effective_wide_optimizer)
            if self.wide
            else None,
        }

    def schema_difference(self, other: "TableSettings", only: tuple[str, ...] = ()) -> str:
        """Such as "dim is 16, not 8", with this one's value first. Empty if there is none."""
        theirs = other.schema()
        return "; ".join(
            f"{name} is {value}, not {theirs[name]}"
            for name, value in self.schema().items()
            if value != theirs[name] and name in (only or theirs)
        )

    def warn_if_hiding(self, source: "TableSettings", name: str) -> None:
        """For table `name`, which has these settings and is about to take rows from `source`."""
        if self.padding_id not in (None, source.padding_id):
            logging.getLogger("tf_ps").warning(
                "Key %d is the padding of table '%s', but a key like any other where these rows "
                "come from. If it has a row, that now reads as zeros. Give both one `padding_id`.",
                self.padding_id,
                name,
            )

    def to_json(self) -> dict[str, Any]:
        admission, wide_optimizer = self.admission, self.wide_optimizer
        fields = {
            **self.schema(),
            "optimizer": optimizer_config.to_json(self.optimizer),
            "wide_optimizer": wide_optimizer and optimizer_config.to_json(wide_optimizer),
            "admission": admission and {"type": type(admission).__name__, **asdict(admission)},
            "retention": asdict(self.retention),
            "score": asdict(self.score),
        }
        # Only where they are used, so that older servers and readers understand the rest.
        if self.counts:
            del fields["counts"]
        return fields | ({"tiering": asdict(self.tiering)} if self.tiering else {})

    @classmethod
    def from_json(cls, fields: Any) -> "TableSettings":
        readers: dict[str, Any] = {
            "initializer": Initializer.from_json,
            "wide_initializer": Initializer.from_json,
            "optimizer": optimizer_config.from_json,
            "wide_optimizer": optimizer_config.from_json,
            "admission": _admission_from_json,
            "retention": lambda values: Retention(**values),
            "score": lambda values: Score(**values),
            "tiering": lambda values: Tiering(**values),
        }
        try:
            arguments = dict(fields)
            for name, read in readers.items():
                if (values := arguments.pop(name, None)) is not None:
                    arguments[name] = read(values)
            return cls(**arguments)
        except (AttributeError, KeyError, OverflowError, TypeError) as error:
            raise ValueError(f"These table settings are not understood: {error!r}.") from None

    def to_native(self, servers: int = 1) -> dict[str, Any]:
        budget = self.retention.max_bytes
        return {
            **self.schema(),
            "precision": _PRECISIONS.index(self.precision),
            "initializer": self.initializer.to_native(),
            "wide_initializer": self.wide_initializer.to_native(),
            "optimizer": optimizer_config.to_native(self.optimizer),
            "wide_optimizer": optimizer_config.to_native(self.effective_wide_optimizer),
            "admission": {
                "kind": _ADMISSIONS.index(type(self.admission)),
                "threshold": self.admission and astuple(self.admission)[0],
            },
            "retention": {**asdict(self.retention), "max_bytes": budget and budget // servers},
            "score": asdict(self.score),
        }


def _admission_from_json(fields: dict[str, Any]) -> Admission:
    arguments = dict(fields)
    kinds = {kind.__name__: kind for kind in _ADMISSIONS[1:]}
    return kinds[arguments.pop("type")](**arguments)
