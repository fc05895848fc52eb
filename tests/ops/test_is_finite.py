import numpy as np
import pytest
import tensorflow as tf

from tf_ps.ops.pushing import is_finite


@pytest.mark.parametrize("rows", [1, 5, 40_000])
def test_one_bad_value_is_found_wherever_it_is(rows):
    for check in (is_finite, tf.function(is_finite, autograph=False)):
        assert check(tf.zeros([0, 7])) and check(tf.fill([rows, 7], -1e18))
        for bad in (np.nan, np.inf, -np.inf, 2e18, -2e18):
            for place in (0, rows * 7 // 2, -1):
                gradients = np.ones((rows, 7), np.float32)
                gradients.flat[place] = bad
                assert not check(gradients)
