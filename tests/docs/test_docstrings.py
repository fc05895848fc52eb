"""Every public name says what it takes, returns and raises, and has an example that holds."""

import ast
import datetime
import doctest
import inspect
import pathlib
import re
import shutil
import textwrap

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_ps
from tests.public_surface import members

MODULES = [
    tf_ps,
    *(each for name in tf_ps.__all__ if inspect.ismodule(each := getattr(tf_ps, name))),
]
PUBLIC = {
    f"{module.__name__}.{name}": value
    for module in MODULES
    for name in module.__all__
    if not inspect.ismodule(value := getattr(module, name))
}
# What the API reference tells its reader to import.
IMPORTED = dict(datetime=datetime, pathlib=pathlib, keras=keras, np=np, tf=tf, tf_ps=tf_ps)


def gaps_in(value):
    """Of a function, or of a class and its constructor."""
    text = value.__doc__ or ""
    (node,) = ast.parse(textwrap.dedent(inspect.getsource(value))).body
    own = getattr(node, "body", []) if inspect.isclass(value) else [node]
    functions = [n for n in own if n is node or getattr(n, "name", "").endswith("init__")]
    fields = [n.target.id for n in own if isinstance(n, ast.AnnAssign)]
    arguments = [a.arg for f in functions for a in (*f.args.args, *f.args.kwonlyargs)]
    if not text:
        yield "a docstring"
    for name in arguments or fields:
        if not re.fullmatch(r"self|cls|_.*", name) and not re.search(rf"^ +{name}: ", text, re.M):
            yield name
    if node in functions and ast.unparse(node.returns) != "None" and "Returns:" not in text:
        yield "Returns"
    raises = [n for f in functions for n in ast.walk(f) if isinstance(n, ast.Raise) and n.exc]
    if raises and "Raises:" not in text:
        yield "Raises"


def methods_of(value):
    """Its own, but for those that only override Keras'. The class `Hooks` explains all of its."""
    has_methods = inspect.isclass(value) and value is not tf_ps.online.Hooks
    for name, member in members(value) if has_methods else ():
        function = getattr(member, "__func__", member)
        if inspect.isfunction(function) and name != "__init__" and name in vars(value):
            yield name, function


def test_every_public_name_is_documented():
    gaps = {}
    for path, value in PUBLIC.items():
        gaps[path] = [*gaps_in(inspect.unwrap(value)), *["Examples"] * (">>>" not in value.__doc__)]
        gaps |= {f"{path}.{name}": list(gaps_in(method)) for name, method in methods_of(value)}
    assert len(gaps) > 150
    assert {path: missing for path, missing in gaps.items() if missing} == {}


def test_the_api_reference_has_every_public_name():
    pages = "".join(
        page.read_text() for page in pathlib.Path(__file__).parents[2].glob("docs/api/*")
    )
    assert set(PUBLIC) - set(re.findall(r"^::: (\S+)", pages, re.M)) == set()


@pytest.fixture(scope="module")
def finished_job(tmp_path_factory):
    """The `logs` and the `output` that the examples of `tf_ps.online` assume."""
    folder = tmp_path_factory.mktemp("job")
    (day := folder / "logs/20240501").mkdir(parents=True)
    (day / "part.csv").write_text("click,user,item\n" + "1,a,x\n0,b,y\n" * 20)
    (day / "_SUCCESS").touch()
    (folder / "job.yaml").write_text("""
        output: output
        schedule: {start: 2024-05-01, end: 2024-05-01, split_minutes: 1440}
        data: {root: logs, template: "%Y%m%d"}
        tables: {features: {dim: 4}}
        phases: [{name: ranker, network: {tower: [8]}}]
    """)
    tf_ps.online.run(folder / "job.yaml")
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_the_examples_hold(module, tmp_path, monkeypatch, request):
    runner = doctest.DocTestRunner()
    for name in module.__all__:
        if (value := PUBLIC.get(f"{module.__name__}.{name}")) is None:
            continue
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        if module is tf_ps.online:
            shutil.copytree(request.getfixturevalue("finished_job"), ".", dirs_exist_ok=True)
        for text in (value.__doc__, *(method.__doc__ for _, method in methods_of(value))):
            runner.run(doctest.DocTestParser().get_doctest(text, IMPORTED, name, name, 0))
    assert runner.failures == 0 < runner.tries
