"""Gathers a pass's figures while it runs."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime, timezone
from typing import Any

from tf_ps.online.phase import Phase
from tf_ps.releases.schedule import Pass
from tf_ps.table.table import Table, placed_of

_HEADLINE = ("examples", "auc", "log_loss", "copc", "rows", "examples_per_s")


class Tally:
    def __init__(
        self, at: Pass, phases: Sequence[Phase], examples: Sequence[int], seconds: dict[str, float]
    ) -> None:
        self._at, self._seconds = at, seconds
        self.phases: dict[str, Any] = {
            phase.name: {"examples": count, "before": {}, "training": {}}
            for phase, count in zip(phases, examples, strict=True)
        }
        self._served = self.phases[next((p for p in phases if p.publish), phases[0]).name]

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        start = time.monotonic()
        yield
        self._seconds[stage] = self._seconds.get(stage, 0) + time.monotonic() - start

    def record(self, tables: Mapping[str, Table], missing: list[str]) -> dict[str, Any]:
        """The pass's line in metrics.jsonl."""
        served, seconds = self._served, self._seconds
        infos = {name: placed_of(table).describe() for name, table in tables.items()}
        rows = {name: sum(info.rows for info in each) for name, each in infos.items()}
        speed = served["examples"] / seconds["train"] if "train" in seconds else None
        return {
            "day": self._at.day_name,
            "pass": self._at.number,
            "examples": served["examples"],
            "auc": None,
            **served["before"],
            "rows": sum(rows.values()),
            "allocated_bytes": sum(
                info.allocated_bytes for each in infos.values() for info in each
            ),
            "examples_per_s": speed and round(speed),
            "missing": missing,
            "time": datetime.now(timezone.utc).isoformat(timespec="seconds"),
            "seconds": {stage: round(value, 3) for stage, value in seconds.items()},
            "tables": rows,
            "phases": self.phases,
        }


def headline(record: Mapping[str, Any]) -> dict[str, Any]:
    """Of a binary label its AUC, and of a regression its RMSE."""
    shown = {name: record.get(name) for name in _HEADLINE}
    for label, scores in record.get("labels", {"": record}).items():
        name = "auc" if "copc" in scores else "rmse"
        shown[f"{name} of {label}" if label else name] = scores.get(name)
    return shown


def figures(values: Mapping[str, Any]) -> str:
    """The numbers among `values`, for the log."""
    shown = {name: value for name, value in values.items() if isinstance(value, int | float)}
    return ", ".join(
        f"{name} {v:,}" if isinstance(v, int) else f"{name} {v:.4f}" for name, v in shown.items()
    )
