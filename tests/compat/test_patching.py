from types import SimpleNamespace

import pytest

from tf_ps.compat.patching import patched


def test_nested_and_repeated_patches_are_undone_after_an_error():
    target = SimpleNamespace(own=1)
    with patched([(target, "new", 2)]):
        patches = [(target, "own", 3), (target, "new", 4), (target, "own", 5)]
        with pytest.raises(KeyError), patched(patches):
            assert vars(target) == {"own": 5, "new": 4}
            raise KeyError
        assert vars(target) == {"own": 1, "new": 2}
    assert vars(target) == {"own": 1}
