"""The progress bar and the closing summary of a training run."""

import time
from collections.abc import Callable
from typing import Any

import keras
from rich import filesize, progress
from rich.console import Console
from rich.table import Table

from tf_ps.data import Progress

_SECONDS_BETWEEN_LINES = 10


class ProgressBar(keras.callbacks.Callback):
    """A bar on a terminal, and a line now and then in a log. It also counts the examples."""

    def __init__(self, reading: Progress) -> None:
        super().__init__()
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


_SCORES = {
    "auc": "AUC",
    "group_auc": "AUC within groups",
    "weighted_group_auc": "AUC within groups, by their size",
    "groups": "groups with both classes",
    "log_loss": "log loss",
    "accuracy": "accuracy",
    "actual_ctr": "actual rate",
    "predicted_ctr": "predicted rate",
    "calibration_error": "calibration error",
    "rmse": "RMSE",
    "mae": "mean absolute error",
    "actual_mean": "actual mean",
    "predicted_mean": "predicted mean",
}
_TOTALS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "examples": ("Examples", "{:,}".format),
    "epochs": ("Epochs", str),
    "examples_per_s": ("Speed", "{:,} examples/s".format),
    "rows": ("Rows", "{:,}".format),
    "row_bytes": ("Memory of the rows", filesize.decimal),
}


def print_summary(result: dict[str, Any]) -> None:
    summary = Table.grid(padding=(0, 2))
    for label, scores in result.get("labels", {None: result}).items():
        for name, title in _SCORES.items():
            if (value := scores.get(name)) is not None:
                text = f"{value:,}" if isinstance(value, int) else f"{value:#.4g}"
                summary.add_row(f"Validation {title}" + (f" of {label}" if label else ""), text)
    for name, (title, as_text) in _TOTALS.items():
        if name in result:
            summary.add_row(title, as_text(result[name]))
    Console(markup=False, emoji=False, highlight=False).print(summary)
