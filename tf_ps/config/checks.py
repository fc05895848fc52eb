"""Range checks for settings, with messages that name the setting."""

import math
import numbers
from typing import Any


def number(
    name: str, value: object, low: float = -math.inf, high: float = math.inf, *, open_: str = ""
) -> float:
    """`value` as a finite float in [low, high]; `open_` holds "(" or ")" to leave an end out."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"`{name}` must be a number, but is {value!r}.")
    result = float(value)
    above = result > low if "(" in open_ else result >= low
    below = result < high if ")" in open_ else result <= high
    if not (above and below and abs(result) < 3e38):
        limits = [
            f"{'above' if '(' in open_ else 'at least'} {low:g}" * (low > -math.inf),
            f"{'below' if ')' in open_ else 'at most'} {high:g}" * (high < math.inf),
        ]
        wanted = " and ".join(["finite", *filter(None, limits)])
        raise ValueError(f"`{name}` must be {wanted}, but is {value!r}.")
    return result


def integer(name: str, value: object, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"`{name}` must be an integer, but is {value!r}.")
    if not low <= int(value) <= high:
        raise ValueError(f"`{name}` must be from {low} to {high}, but is {value!r}.")
    return int(value)


def store(settings: object, **values: Any) -> None:
    """Keeps the checked values in a frozen dataclass, as the plain types that JSON takes."""
    for name, value in values.items():
        object.__setattr__(settings, name, value)
