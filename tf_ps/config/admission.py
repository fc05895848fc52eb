"""When a key earns its weights. Until then they read as zeros, in training too."""

from dataclasses import dataclass

from tf_ps.config.checks import integer, number, store


@dataclass(frozen=True)
class Count:
    """A key is admitted by the push that brings its shows to `shows`. Until then it is counted."""

    shows: int

    def __post_init__(self) -> None:
        store(self, shows=integer("shows", self.shows, 0, 2**53))


@dataclass(frozen=True)
class Probability:
    """Each show admits its key with probability `p`. Until then it takes no memory at all."""

    p: float

    def __post_init__(self) -> None:
        store(self, p=number("p", self.p, 0, 1))


@dataclass(frozen=True)
class ScoreThreshold:
    """PaddlePaddle's rule: the wide weight learns at once, and the vector from a score of `score`.

    The push that reaches the score only initialises the vector.
    """

    score: float

    def __post_init__(self) -> None:
        store(self, score=number("score", self.score, 0))


Admission = Count | Probability | ScoreThreshold
