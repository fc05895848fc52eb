"""The optimisers that run where the rows are.

SGD, Adagrad, Adam and Ftrl have Keras' arguments, defaults and arithmetic, but touch only the rows
of the step.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

from tf_ps.config.checks import number, store

LearningRate = float | Callable[[Any], Any]


@dataclass(frozen=True)
class Optimizer:
    """What every optimiser takes.

    Args:
        learning_rate: A number, or a Keras schedule over the table's count of updates.
        weight_decay: Each step first takes `weight * weight_decay * learning_rate` off its rows.
        dense_decay: Each step first multiplies every row of the table by
            `1 - learning_rate * dense_decay`, as Keras' `weight_decay` does a dense `Embedding`.
            A row catches up when it is next read or updated, so a step costs no more for it.
        clipvalue: Limits each value of a key's summed gradient.
        clipnorm: Limits the norm of the step's whole gradient, as Keras does for a variable.
        bounds: `(low, high)` for the weights after each step.
    """

    learning_rate: LearningRate
    _: KW_ONLY
    weight_decay: float | None = None
    dense_decay: float = 0
    clipvalue: float | None = None
    clipnorm: float | None = None
    bounds: tuple[float, float] | None = None

    _KIND: ClassVar[int]

    def __post_init__(self) -> None:
        if not callable(self.learning_rate):
            self._check("learning_rate", low=0)
        # Now, because a schedule that is called while a step is traced gives no number.
        rate = self.learning_rate
        store(self, _first_rate=float(rate(0) if callable(rate) else rate))
        if self.weight_decay is not None:
            self._check("weight_decay", low=0)
        if self.clipvalue is not None and self.clipnorm is not None:
            raise ValueError("Give `clipvalue` or `clipnorm`, not both.")
        for name in ("clipvalue", "clipnorm"):
            if getattr(self, name) is not None:
                self._check(name, low=0, open_="(")
        if self.bounds is not None:
            if not isinstance(self.bounds, tuple | list) or len(self.bounds) != 2:
                raise ValueError(f"`bounds` must be (low, high), but is {self.bounds!r}.")
            low = number("bounds[0]", self.bounds[0])
            store(self, bounds=(low, number("bounds[1]", self.bounds[1], low)))
        self._check_dense_decay()
        for field in dataclasses.fields(self):
            if field.type is bool:
                store(self, **{field.name: bool(getattr(self, field.name))})

    def _check(self, *names: str, **limits: Any) -> None:
        store(self, **{name: number(name, getattr(self, name), **limits) for name in names})

    def _check_dense_decay(self) -> None:
        self._check("dense_decay", low=0)
        if (rate := vars(self)["_first_rate"]) * self.dense_decay >= 1:
            raise ValueError(
                f"With a learning rate of {rate:g}, a `dense_decay` of {self.dense_decay:g} would "
                "take all of every weight at each step. Keep their product below 1."
            )
        if self.dense_decay and self.bounds and not self.bounds[0] <= 0 <= self.bounds[1]:
            raise ValueError(
                f"`dense_decay` takes weights towards 0, which is outside `bounds` {self.bounds}. "
                "Use `weight_decay`, or wider bounds."
            )

    def _variant(self) -> str:
        """The option, if any, that changes what a row stores."""
        return ""

    def _state_width(self, weights: int) -> int:
        """The floats of state that so many weights need."""
        return weights


@dataclass(frozen=True)
class SGD(Optimizer):
    """Gradient descent. With momentum, a row's velocity moves only in the steps that touch it."""

    learning_rate: LearningRate = 0.01
    momentum: float = 0.0
    nesterov: bool = False

    _KIND = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("momentum", low=0, high=1)

    def _variant(self) -> str:
        return "momentum" if self.momentum else ""

    def _state_width(self, weights: int) -> int:
        return weights if self.momentum else 0


@dataclass(frozen=True)
class Adagrad(Optimizer):
    """One accumulator for each weight.

    Keras' defaults barely move a rare key at a large batch size. Lower `initial_accumulator_value`,
    or use ShowAdagrad.
    """

    learning_rate: LearningRate = 0.001
    initial_accumulator_value: float = 0.1
    epsilon: float = 1e-7

    _KIND = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("initial_accumulator_value", "epsilon", low=0)
        if self.initial_accumulator_value + self.epsilon < 1e-37:
            raise ValueError("`initial_accumulator_value` and `epsilon` cannot both be 0.")


@dataclass(frozen=True)
class Adam(Optimizer):
    """Adam, with a count of steps for each row: a new row gets a first step's bias correction."""

    learning_rate: LearningRate = 0.001
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-7
    amsgrad: bool = False

    _KIND = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("beta_1", "beta_2", low=0, high=1, open_=")")
        self._check("epsilon", low=1e-37)

    def _variant(self) -> str:
        return "amsgrad" if self.amsgrad else ""

    def _state_width(self, weights: int) -> int:
        return weights * (3 if self.amsgrad else 2)


@dataclass(frozen=True)
class Ftrl(Optimizer):
    """Follow the regularised leader, the usual choice for a wide weight."""

    learning_rate: LearningRate = 0.001
    learning_rate_power: float = -0.5
    initial_accumulator_value: float = 0.1
    l1_regularization_strength: float = 0.0
    l2_regularization_strength: float = 0.0
    l2_shrinkage_regularization_strength: float = 0.0
    beta: float = 0.0

    _KIND = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("learning_rate_power", high=0)
        strengths = (f"{kind}_regularization_strength" for kind in ("l1", "l2", "l2_shrinkage"))
        self._check("initial_accumulator_value", "beta", *strengths, low=0)
        if self.dense_decay:
            raise ValueError(
                "Ftrl computes a weight anew at each update, which would undo `dense_decay`. Use "
                "`l2_regularization_strength`."
            )

    def _state_width(self, weights: int) -> int:
        return 2 * weights


@dataclass(frozen=True)
class ShowAdagrad(Optimizer):
    """PaddlePaddle's Adagrad, whose steps do not depend on the batch size.

    With h the sum of a key's per-example gradients, divided by its shows if `per_show`:

        weight -= learning_rate * h * sqrt(initial_g2sum / (initial_g2sum + G));  G += h * h

    G is one number for the row, which takes the mean of h * h, or one for each weight if
    `per_weight`.
    """

    learning_rate: LearningRate = 0.05
    initial_g2sum: float = 3.0
    per_weight: bool = False
    per_show: bool = True

    _KIND = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("initial_g2sum", low=1e-37)

    def _variant(self) -> str:
        return "per_weight" if self.per_weight else ""

    def _state_width(self, weights: int) -> int:
        return weights if self.per_weight else min(weights, 1)


@dataclass(frozen=True)
class AdamD2Sum(Optimizer):
    """PaddlePaddle's `adam_d2sum`, its usual optimiser for a tower that many workers update.

        d = beta_2 * d + 1;  G = beta_2 * G + g * g;  m = beta_1 * m + (1 - beta_1) * g
        weight -= learning_rate * m * sqrt(d * (1 + epsilon) / (G + d * epsilon))

    m has no bias correction, so the first steps are small.
    """

    learning_rate: LearningRate = 0.001
    beta_1: float = 0.99
    beta_2: float = 0.9999
    epsilon: float = 1e-8

    _KIND = 5

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("beta_1", "beta_2", low=0, high=1)
        self._check("epsilon", low=1e-37)

    def _state_width(self, weights: int) -> int:
        return 3 * weights


@dataclass(frozen=True)
class DecayedSum(Optimizer):
    """For running statistics: `value = decay * value + what is pushed`, kept to about 48 bits.

    A push with a show of 0 adds without decaying. `learning_rate` multiplies what is pushed.
    """

    learning_rate: LearningRate = dataclasses.field(default=1.0, kw_only=True)
    decay: float = 0.999999

    _KIND = 6

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("decay", low=0, high=1)
        if self.dense_decay:
            raise ValueError("DecayedSum keeps sums, which take no `dense_decay`. Use `decay`.")
