"""Runs first in the processes that tests start, and shortens their start."""

import gc
import sys

# Keras imports these two wherever they are installed, which takes a quarter of the time.
sys.modules["scipy"] = sys.modules["matplotlib"] = None
gc.set_threshold(50_000)
