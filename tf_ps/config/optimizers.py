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
    """Gradient descent.

    It also takes the [arguments of every optimiser][tf_ps.config.optimizers.Optimizer].

    Args:
        learning_rate: A number, or a Keras schedule.
        momentum: From 0 to 1. A row's velocity moves only in the steps that touch the row.
        nesterov: Uses Nesterov's momentum.

    Raises:
        ValueError: A number is out of range.

    Examples:
        >>> table = tf_ps.Table("ads", 1, optimizer=tf_ps.optimizers.SGD(0.5), initializer="zeros")
        >>> table.push([7], [[2]])
        >>> table.lookup([7]).tolist()
        [[-1.0]]
    """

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
    """Adagrad, with one accumulator for each weight.

    Keras' defaults barely move a rare key at a large batch size. Lower `initial_accumulator_value`,
    or use `ShowAdagrad`. It also takes the [arguments of every
    optimiser][tf_ps.config.optimizers.Optimizer].

    Args:
        learning_rate: A number, or a Keras schedule.
        initial_accumulator_value: Where a new row's sums of squared gradients start.
        epsilon: Added to the accumulator under the square root.

    Raises:
        ValueError: A number is out of range, or the last two are both 0.

    Examples:
        >>> adagrad = tf_ps.optimizers.Adagrad(0.5, initial_accumulator_value=0)
        >>> table = tf_ps.Table("ads", 1, optimizer=adagrad, initializer="zeros")
        >>> table.push([7], [[100]])
        >>> round(table.lookup([7]).item(), 3)
        -0.5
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
    """Adam, with a count of steps for each row: a new row gets a first step's bias correction.

    It also takes the [arguments of every optimiser][tf_ps.config.optimizers.Optimizer].

    Args:
        learning_rate: A number, or a Keras schedule.
        beta_1: The decay of the first moment.
        beta_2: The decay of the second moment.
        epsilon: Added to the square root of the second moment.
        amsgrad: Uses the largest second moment so far.

    Raises:
        ValueError: A number is out of range.

    Examples:
        >>> table = tf_ps.Table("ads", 1, optimizer=tf_ps.optimizers.Adam(0.5), initializer="zeros")
        >>> table.push([7], [[100]])
        >>> round(table.lookup([7]).item(), 3)
        -0.5
    """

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
    """Follow the regularised leader, the usual choice for a wide weight.

    Its arguments mean what those of Keras' `Ftrl` do. It also takes the [arguments of every
    optimiser][tf_ps.config.optimizers.Optimizer].

    Args:
        learning_rate: A number, or a Keras schedule.
        learning_rate_power: How the rate falls with the accumulator. 0 keeps it constant.
        initial_accumulator_value: Where a new row's sums of squared gradients start.
        l1_regularization_strength: Keeps weights with little evidence at exactly zero.
        l2_regularization_strength: A penalty that stabilises the weights.
        l2_shrinkage_regularization_strength: A penalty on the size of the step's weights.
        beta: The paper's smoothing of the first steps.

    Raises:
        ValueError: A number is out of range, or `dense_decay` is given.

    Examples:
        >>> ftrl = tf_ps.optimizers.Ftrl(0.1, l1_regularization_strength=1)
        >>> table = tf_ps.Table("ads", dim=4, wide=True, wide_optimizer=ftrl)
        >>> table.push([7, 8], [[0.5] * 5, [5] * 5])
        >>> (table.lookup([7, 8])[:, 0] == 0).tolist()
        [True, False]
    """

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

    It also takes the [arguments of every optimiser][tf_ps.config.optimizers.Optimizer].

    Args:
        learning_rate: A number, or a Keras schedule.
        initial_g2sum: The larger it is, the later the steps shrink.
        per_weight: Keeps a G for each weight. Otherwise the row has one, which takes the mean of h
            * h.
        per_show: Divides the gradient by the key's shows in the step.

    Raises:
        ValueError: A number is out of range.

    Examples:
        >>> adagrad = tf_ps.optimizers.ShowAdagrad(0.5)
        >>> table = tf_ps.Table("ads", dim=1, optimizer=adagrad, initializer="zeros")
        >>> table.push([7], [[8]], show=4)
        >>> table.lookup([7]).tolist()
        [[-1.0]]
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

    m has no bias correction, so the first steps are small. It also takes the [arguments of every
    optimiser][tf_ps.config.optimizers.Optimizer].

    Args:
        learning_rate: A number, or a Keras schedule.
        beta_1: The decay of the first moment, m.
        beta_2: The decay of the sum of squares, G, and of its count, d.
        epsilon: Keeps the divisor above zero.

    Raises:
        ValueError: A number is out of range.

    Examples:
        >>> tower = tf_ps.DenseTable("tower", [()], optimizer=tf_ps.optimizers.AdamD2Sum(1.0))
        >>> tower.assign([0])
        >>> tower.push([100])
        >>> round(tower.read()[0].item(), 3)
        -0.01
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

    A push with a show of 0 adds without decaying.

    Args:
        learning_rate: Multiplies what is pushed.
        decay: From 0 to 1.

    Raises:
        ValueError: A number is out of range, or `dense_decay` is given.

    Examples:
        >>> sums = tf_ps.DenseTable("sums", [()], optimizer=tf_ps.optimizers.DecayedSum(0.5))
        >>> sums.assign([8])
        >>> sums.push([1])
        >>> sums.read()[0].item()
        5.0
    """

    learning_rate: LearningRate = dataclasses.field(default=1.0, kw_only=True)
    decay: float = 0.999999

    _KIND = 6

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("decay", low=0, high=1)
        if self.dense_decay:
            raise ValueError("DecayedSum keeps sums, which take no `dense_decay`. Use `decay`.")
