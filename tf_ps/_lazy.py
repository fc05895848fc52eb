"""Names that a package loads on first use, so that importing it never waits for TensorFlow."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any


def loaders(
    package: str, names: Sequence[str], homes: Mapping[str, str]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """The package's `__getattr__` and `__dir__`. A name without a home is itself a module."""

    def load(name: str) -> Any:
        if name not in names:
            raise AttributeError(f"module '{package}' has no attribute '{name}'")
        module = importlib.import_module(homes.get(name, f"{package}.{name}"))
        return getattr(module, name) if name in homes else module

    return load, lambda: list(names)
