"""Changes attributes of Keras' objects for a while."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

Patch = tuple[object, str, Any]  # an object, the name of an attribute, and its value

_ABSENT = object()


@contextmanager
def patched(patches: Iterable[Patch]) -> Iterator[None]:
    """Of these objects alone, and past Keras' tracking. What they had before comes back."""
    before = []
    try:
        for target, name, value in patches:
            own: Any = vars(target)
            before.append((own, name, own.get(name, _ABSENT)))
            own[name] = value
        yield
    finally:
        for own, name, value in reversed(before):
            if value is _ABSENT:
                del own[name]
            else:
                own[name] = value
