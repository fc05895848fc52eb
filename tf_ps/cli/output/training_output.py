"""The progress bar and the closing summary of a training run."""

import time
from typing import Any

import keras
from rich import filesize, progress
from rich.console import Console
from rich.table import Table

from tf_ps.client.job import Job
from tf_ps.data import Progress

_SECONDS_BETWEEN_LINES = 10


class ProgressBar(keras.callbacks.Callback):
    """A bar on a terminal, and a line now and then in a log. It also counts the examples."""

    def __init__(self, reading: Progress, job: Job) -> None:
        super().__init__()
        self._is_alone = job.workers == 1
        self._reading, self._console = reading, Console(stderr=True, highlight=False)
        self.bar = progress.Progress(
            progress.TextColumn("{task.description}"),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TextColumn("{task.fields[status]}"),
            progress.TimeRemainingColumn(),
            console=self._console,
            disable=not self._console.is_terminal,
        )
        self.examples = 0
        self._last_line = time.monotonic()

    def on_epoch_begin(self, epoch: int, logs: dict[str, float] | None = None) -> None:
        self._title = f"Epoch {epoch + 1}/{self.params['epochs']}"
        self._task = self.bar.add_task(self._title, total=None, status="")

    def on_train_batch_end(self, batch: int, logs: dict[str, float] | None = None) -> None:
        self._show(logs, time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES)

    def on_epoch_end(self, epoch: int, logs: dict[str, float] | None = None) -> None:
        self.examples += self._reading.examples
        if self._is_alone:  # a worker's share may well be of one class
            self._reading.require_both_classes()
        self._show(logs, True)

    def _show(self, logs: Any, as_line: bool) -> None:
        reading = self._reading
        status = f"{reading.examples:,} examples, loss {logs.get('loss', float('nan')):.4f}"
        self.bar.update(
            self._task, completed=reading.bytes_read, total=reading.total_bytes, status=status
        )
        if as_line and not self._console.is_terminal:
            self._console.print(f"{self._title}: {status}")
            self._last_line = time.monotonic()


def report_skipped(reading: Progress) -> None:
    if reading.skipped_lines:
        lines = [f"Skipped {reading.skipped_lines:,} bad lines. The first:", *reading.problems]
        Console(stderr=True).out("\n  ".join(lines), highlight=False)


def print_summary(result: dict[str, Any]) -> None:
    summary = Table.grid(padding=(0, 2))
    for title, name in (("AUC", "auc"), ("log loss", "log_loss"), ("accuracy", "accuracy")):
        if result[name] is not None:
            summary.add_row(f"Validation {title}", f"{result[name]:.4f}")
    summary.add_row("Examples", f"{result['examples']:,}")
    summary.add_row("Speed", f"{result['examples_per_s']:,} examples/s")
    summary.add_row("Rows", f"{result['rows']:,}")
    summary.add_row("Memory of the rows", filesize.decimal(result["row_bytes"]))
    Console(highlight=False).print(summary)
