"""When a key earns its weights. Until then they read as zeros, in training too."""

from dataclasses import dataclass

from tf_ps.config.checks import integer, number, store


@dataclass(frozen=True)
class Count:
    """Admits a key once it has been shown often enough. Until then it is only counted.

    Args:
        shows: The push that brings the key's shows to this number admits it.

    Raises:
        ValueError: `shows` is negative.

    Examples:
        >>> table = tf_ps.Table("ads", dim=4, admission=tf_ps.admission.Count(2))
        >>> table.push([7, 7, 8], np.ones((3, 4)))
        >>> len(table), table.stats()["full_rows"]
        (2, 1)
    """

    shows: int

    def __post_init__(self) -> None:
        store(self, shows=integer("shows", self.shows, 0, 2**53))


@dataclass(frozen=True)
class Probability:
    """Admits keys at random. Until then a key takes no memory at all.

    Args:
        p: The probability with which each show admits its key.

    Raises:
        ValueError: `p` is not from 0 to 1.

    Examples:
        >>> table = tf_ps.Table("ads", dim=4, admission=tf_ps.admission.Probability(0.1))
        >>> table.push(np.arange(1, 10_001), np.ones((10_000, 4)))
        >>> 900 < len(table) < 1100
        True
    """

    p: float

    def __post_init__(self) -> None:
        store(self, p=number("p", self.p, 0, 1))


@dataclass(frozen=True)
class ScoreThreshold:
    """PaddlePaddle's rule: the wide weight learns at once, and the vector from a certain score.

    Args:
        score: The push that reaches this `tf_ps.Score` initialises the vector, and later ones train
            it.

    Raises:
        ValueError: `score` is negative.

    Examples:
        >>> table = tf_ps.Table("ads", 4, wide=True, admission=tf_ps.admission.ScoreThreshold(1))
        >>> table.push([7, 8], np.ones((2, 5)), click=[1, 0])
        >>> len(table), table.stats()["full_rows"]
        (2, 1)
    """

    score: float

    def __post_init__(self) -> None:
        store(self, score=number("score", self.score, 0))


Admission = Count | Probability | ScoreThreshold
