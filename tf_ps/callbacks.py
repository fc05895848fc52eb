"""Keras callbacks, for any `fit`."""

from tf_ps.training.copying import CopyTables
from tf_ps.training.dumping import Dump
from tf_ps.training.freezing import Freeze
from tf_ps.training.rare_items import WeighRareItems
from tf_ps.training.stage_report import StageReport
from tf_ps.training.watching import Fetch, StopOnNaN

__all__ = ["CopyTables", "Dump", "Fetch", "Freeze", "StageReport", "StopOnNaN", "WeighRareItems"]
