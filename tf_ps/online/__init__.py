"""Training without end on logs as they land, and a serving copy that follows it.

Names load on first use, so a follower needs no TensorFlow.
"""

from typing import TYPE_CHECKING

from tf_ps import _lazy

if TYPE_CHECKING:
    from tf_ps.online.building import run
    from tf_ps.online.follower import Follower
    from tf_ps.online.hooks import Hooks
    from tf_ps.online.networks import Parts
    from tf_ps.online.phase import Phase
    from tf_ps.online.publishing_settings import LiveRows, Publishing
    from tf_ps.online.schedule import Late, Pass, Schedule
    from tf_ps.online.serving import ServingModel
    from tf_ps.online.sources import Source
    from tf_ps.online.trainer import Trainer

__all__ = [
    "Follower",
    "Hooks",
    "Late",
    "LiveRows",
    "Parts",
    "Pass",
    "Phase",
    "Publishing",
    "Schedule",
    "ServingModel",
    "Source",
    "Trainer",
    "run",
]

_HOMES = {
    "Follower": "follower",
    "Hooks": "hooks",
    "Late": "schedule",
    "LiveRows": "publishing_settings",
    "Parts": "networks",
    "Pass": "schedule",
    "Phase": "phase",
    "Publishing": "publishing_settings",
    "Schedule": "schedule",
    "ServingModel": "serving",
    "Source": "sources",
    "Trainer": "trainer",
    "run": "building",
}

__getattr__, __dir__ = _lazy.loaders(__name__, __all__, _HOMES)
