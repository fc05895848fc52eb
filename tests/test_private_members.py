"""Underscored members stay within their package, and those of Keras and TensorFlow within compat.

Python has no types to ask here, so a member is known by its name.
"""

import ast
from collections import defaultdict
from pathlib import Path

import pytest

import tf_ps

ROOT = Path(tf_ps.__file__).parent
PUBLIC_IN_PYTHON = {"_asdict", "_exit", "_fields", "_replace"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in PUBLIC_IN_PYTHON


def is_own(node):
    return ast.unparse(node) in ("self", "cls", "super()")


def definitions(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            if is_own(node.value):
                yield node.attr
        elif isinstance(node, ast.ClassDef):
            for member in node.body:
                if isinstance(member, ast.FunctionDef | ast.AsyncFunctionDef):
                    yield member.name
                elif isinstance(member, ast.AnnAssign):
                    yield ast.unparse(member.target)
                elif isinstance(member, ast.Assign):
                    yield from map(ast.unparse, member.targets)


def uses(tree):
    """Gives the line, the member, and whether the object is the method's own."""
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(owner, name):
                yield node.lineno, name, is_own(owner)
            case ast.Call(
                ast.Name("getattr" | "hasattr" | "setattr"), [owner, ast.Constant(name), *_]
            ):
                yield node.lineno, name, is_own(owner)
            case ast.ImportFrom(module, names) if module != "tf_ps":
                yield from ((node.lineno, alias.name, False) for alias in names)


def reaches(sources):
    """A subclass may use what it inherits from another package of tf_ps, but not from Keras."""
    trees = {Path(path): ast.parse(text) for path, text in sources.items()}
    owners = defaultdict(set)
    for path, tree in trees.items():
        for name in definitions(tree):
            owners[name].add(path.parts[0])
    found = []
    for path, tree in trees.items():
        package = path.parts[0]
        for line, name, on_self in uses(tree):
            if not is_private(name) or package in owners[name] or package == "compat":
                continue
            if not (on_self and owners[name]):
                found.append(f"{path}:{line}: {name}")
    return found


def test_no_package_reaches_into_private_members():
    paths = [path for path in ROOT.rglob("*.py") if path.parent.name != "protos"]
    assert len(paths) > 100
    assert reaches({path.relative_to(ROOT): path.read_text() for path in paths}) == []


@pytest.mark.parametrize(
    ("code", "member"),
    [
        ("table._handle", "_handle"),
        ("getattr(table, '_handle', None)", "_handle"),
        ("from tf_ps.table.table import _SUMMED", "_SUMMED"),
        ("tensor._keras_mask = None", "_keras_mask"),
        ("self._flatten_layers()", "_flatten_layers"),
    ],
)
def test_a_reach_is_found(code, member):
    sources = {
        "table/table.py": "class Table:\n  def __init__(self): self._handle = None",
        "table/saving.py": "table._handle",
        "compat/private_api.py": "model._flatten_layers()",
        "layers/layer.py": code,
    }
    assert reaches(sources) == [f"layers/layer.py:1: {member}"]
