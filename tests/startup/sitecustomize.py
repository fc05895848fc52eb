"""Runs first in the processes that tests start.

Keras imports these two wherever they are installed, which takes a quarter of a process's start.
"""

import sys

sys.modules["scipy"] = sys.modules["matplotlib"] = None
