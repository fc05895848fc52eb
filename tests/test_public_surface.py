import inspect
import json
from pathlib import Path

import pytest

import tf_ps
from tests import public_surface
from tests.public_surface import still_works
from tf_ps.cli.main import commands


def test_what_was_released_still_works_and_what_is_new_is_recorded():
    recorded, now = json.loads(public_surface.RECORD.read_text()), public_surface.surface()
    assert public_surface.breaks(recorded, now) == []
    assert now == recorded, "Whatever is public is a promise. Run python -m tests.public_surface."


@pytest.mark.parametrize(
    ("new", "works"),
    [
        (["a", "b=1", "c=2", "*k=3", "*more=4"], True),
        (["a=0", "b=1", "k=3"], True),
        (["a", "*k=3"], False),
        (["b=1", "a=0", "*k=3"], False),
        (["a", "b=2", "*k=3"], False),
        (["a", "*b=1", "*k=3"], False),
        (["a", "b=1", "*k=3", "*needed"], False),
        (["a", "b=1", "*renamed=3"], False),
    ],
)
def test_only_additions_count_as_working(new, works):
    assert still_works(["a", "b=1", "*k=3"], new) is works


def test_the_reference_lists_every_public_name_and_command():
    page = (Path(__file__).parents[1] / "docs" / "reference.md").read_text()
    modules = [value for name in tf_ps.__all__ if inspect.ismodule(value := getattr(tf_ps, name))]
    names = {name for module in (tf_ps, *modules) for name in module.__all__} | {*commands.commands}
    assert {
        name for name in names if f"`{name}`" not in page and f"`tf_ps.{name}`" not in page
    } == set()
