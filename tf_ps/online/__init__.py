"""Training without end on logs as they land, and a serving copy that follows it.

Names load on first use, so a follower needs no TensorFlow.
"""

from typing import TYPE_CHECKING

from tf_ps import _lazy

if TYPE_CHECKING:
    from tf_ps.online.building import run
    from tf_ps.online.config.publishing_settings import LiveRows, Publishing
    from tf_ps.online.hooks import Hooks
    from tf_ps.online.input.sources import Source
    from tf_ps.online.networks import Parts
    from tf_ps.online.phase import Phase
    from tf_ps.online.trainer import Trainer
    from tf_ps.releases.schedule import Late, Pass, Schedule
    from tf_ps.serving.follower import Follower
    from tf_ps.serving.serving_model import ServingModel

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
    "Follower": "tf_ps.serving.follower",
    "Hooks": "tf_ps.online.hooks",
    "Late": "tf_ps.releases.schedule",
    "LiveRows": "tf_ps.online.config.publishing_settings",
    "Parts": "tf_ps.online.networks",
    "Pass": "tf_ps.releases.schedule",
    "Phase": "tf_ps.online.phase",
    "Publishing": "tf_ps.online.config.publishing_settings",
    "Schedule": "tf_ps.releases.schedule",
    "ServingModel": "tf_ps.serving.serving_model",
    "Source": "tf_ps.online.input.sources",
    "Trainer": "tf_ps.online.trainer",
    "run": "tf_ps.online.building",
}

__getattr__, __dir__ = _lazy.loaders(__name__, __all__, _HOMES)
