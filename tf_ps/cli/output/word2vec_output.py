"""The progress bar and the profile of a word2vec run."""

import time
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf
from rich import progress
from rich.console import Console

from tf_ps.word2vec.run import Status

_SECONDS_BETWEEN_LINES = 10


def follow(statuses: Iterable[Status], epochs: int, quiet: bool) -> Status | None:
    """A bar on a terminal, and a line now and then in a log. Returns the last status."""
    console = Console(stderr=True, highlight=False, quiet=quiet, soft_wrap=True)
    bar = progress.Progress(
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        console=console,
        disable=quiet or not console.is_terminal,
    )
    task, status = bar.add_task("Starting", total=epochs), None
    start = last_line = time.monotonic()
    with bar:
        for status in statuses:
            now = time.monotonic()
            speed = status.words / (now - start)
            text = f"Pass {status.epoch + 1}/{epochs}: loss {status.loss:.4f}, {speed:,.0f} words/s"
            bar.update(task, description=text, completed=status.epoch + status.done)
            if status.ends_pass or (bar.disable and now > last_line + _SECONDS_BETWEEN_LINES):
                console.print(text if status.ends_pass else f"{text}, {status.done:.0%} done")
                last_line = now
    return status


def profiled(
    statuses: Iterator[Status], steps: int, first: int, last: int, folder: str
) -> Iterator[Status]:
    """The same statuses, which follow step number `steps`, with a profile of `first` to `last`."""
    profiler: Any = tf.profiler.experimental
    running = False
    try:
        while steps < last:
            if not running and steps + 1 >= first:
                profiler.start(folder)
                running = True
            with profiler.Trace("train", step_num=steps + 1, _r=1):
                status = next(statuses, None)
            if status is None:
                break
            steps = status.steps
            yield status
    finally:
        if running:
            profiler.stop()
    outcome = f"is in {folder}" if running else f"is not taken, since the run is at step {steps}"
    Console(stderr=True).out(f"The profile of steps {first} to {last} {outcome}.", highlight=False)
    yield from statuses
