"""Keras callbacks, for any `fit`."""

from tf_ps.callbacks.copy_tables import CopyTables
from tf_ps.callbacks.dump import Dump
from tf_ps.callbacks.freeze import Freeze
from tf_ps.callbacks.rare_items import WeighRareItems
from tf_ps.callbacks.stage_report import StageReport
from tf_ps.callbacks.watching import Fetch, StopOnNaN

__all__ = ["CopyTables", "Dump", "Fetch", "Freeze", "StageReport", "StopOnNaN", "WeighRareItems"]
