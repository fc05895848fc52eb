"""A user's own Python code, named in a job file or on a command line."""

import functools
import importlib
import importlib.util
import os
import sys
from types import ModuleType


@functools.cache
def module_named(name: str) -> ModuleType:
    """`name` is a module's, or a path that ends in .py."""
    if not name.endswith(".py"):
        return importlib.import_module(name)
    if not os.path.isfile(name):
        raise ValueError(f"{name} does not exist.")
    spec = importlib.util.spec_from_file_location(f"tf_ps_job_{len(sys.modules)}", name)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
