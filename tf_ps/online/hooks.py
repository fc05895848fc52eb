"""What a user's code can do at each stage of an online job."""

from collections.abc import Mapping
from datetime import date
from typing import TYPE_CHECKING, Any

from tf_ps.releases.schedule import Pass

if TYPE_CHECKING:
    from tf_ps.data.in_memory import InMemoryDataset
    from tf_ps.online.phase import Phase
    from tf_ps.online.trainer import Trainer


class Hooks:
    """Code of your own that runs at the stages of an online job. Override any of the methods.

    They are listed in the order in which they are called. They run on every worker, except
    `on_published` and `on_checkpoint`, which run on the chief. After a restart, the passes since
    the last checkpoint come again. `at` is the pass, or the point in the job.

    Attributes:
        trainer: The `Trainer` that calls them.

    Examples:
        >>> class Announce(tf_ps.online.Hooks):
        ...     def on_published(self, at, kind, path):
        ...         print(at.day_name, kind)
        >>> Announce().on_published(tf_ps.online.Pass(datetime.date(2024, 5, 1), 6), "delta", "...")
        20240501 delta
    """

    trainer: "Trainer"

    def on_start(self, at: Pass) -> None:
        """The models are restored to the point `at`, or new."""

    def on_pass_begin(self, at: Pass, data: Mapping[str, "InMemoryDataset"]) -> None:
        """`data` has this worker's examples, for each source that has files."""

    def on_scored(self, at: Pass, phase: "Phase", metrics: dict[str, Any]) -> None:
        """No phase has trained on the pass yet."""

    def on_phase_begin(self, at: Pass, phase: "Phase") -> None:
        """The phase is about to train on the pass."""

    def on_phase_end(self, at: Pass, phase: "Phase", metrics: dict[str, Any]) -> None:
        """The phase has trained on the pass. `metrics` are those that it was compiled with."""

    def on_published(self, at: Pass, kind: str, path: str) -> None:
        """A "base" or a "delta" is recorded."""

    def on_pass_end(self, at: Pass, record: dict[str, Any]) -> None:
        """`record` is about to become the pass's line in metrics.jsonl, and can be added to."""

    def on_checkpoint(self, at: Pass, path: str) -> None:
        """A checkpoint at `path` is recorded."""

    def on_day_end(self, day: date) -> None:
        """The tables are shrunk. The base and the day's checkpoint follow."""

    def on_end(self, at: Pass) -> None:
        """The schedule has ended or the job was stopped, and `at` is checkpointed."""
