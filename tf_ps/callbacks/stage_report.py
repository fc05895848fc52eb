"""tf_ps.callbacks.StageReport."""

import os
import time
from collections import defaultdict
from typing import Any

import tensorflow as tf
from rich import filesize
from rich.console import Console
from rich.table import Column, Table

from tf_ps.callbacks.stage_times import summarise
from tf_ps.callbacks.step_callback import StepCallback
from tf_ps.config.checks import integer
from tf_ps.graph.replicas import is_coordinated
from tf_ps.jobs.job import current_job
from tf_ps.ops import meters
from tf_ps.training.executors.driver import Driver
from tf_ps.training.model import has_strategy, split_of

_WARM_UP_STEPS = 2  # each function's first run optimises its graph


class StageReport(StepCallback):
    """Says after each epoch where a step's time went, and which stage holds the others up.

    Args:
        log_dir: Also writes the figures there, for TensorBoard.
        every: Also reports at intervals of this many steps.
        trace: `(first, last)`: these steps of the fit, counted from 1, are traced into `log_dir`
            with TensorFlow's profiler.
        verbose: Prints each report on standard error.

    Attributes:
        reports: The figures of each report, as dicts.

    Raises:
        ValueError: `trace` is given without `log_dir`.

    Examples:
        >>> table = tf_ps.Table("ads", dim=4, wide=True)
        >>> model = tf_ps.models.WideDeep(table, tower=[8])
        >>> model.compile("adam", "binary_crossentropy")
        >>> ids, labels = np.array([[7, 9], [8, 9]]), np.array([[1], [0]])
        >>> report = tf_ps.callbacks.StageReport(verbose=False)
        >>> x, y = np.tile(ids, (320, 1)), np.tile(labels, (320, 1))
        >>> history = model.fit(x, y, verbose=0, callbacks=[report])
        >>> "bottleneck" in report.reports[0]
        True
    """

    _times_steps = True

    def __init__(
        self,
        log_dir: str | os.PathLike[str] | None = None,
        *,
        every: int | None = None,
        trace: tuple[int, int] | None = None,
        verbose: bool = True,
    ) -> None:
        super().__init__()
        self.log_dir = None if log_dir is None else os.fspath(log_dir)
        self.every = None if every is None else integer("every", every, 1, 2**63)
        self.trace, self.verbose = trace and _checked_range(trace), verbose
        if trace and self.log_dir is None:
            raise ValueError("`trace` needs a `log_dir` to write to.")
        self.reports: list[dict[str, Any]] = []
        self._is_tracing = False
        self._start: dict[str, float] | None = None
        self._steps = 0  # over all fits, so that a chart goes on

    def on_train_begin(self, logs: dict[str, float] | None = None) -> None:
        strategy = self.model.distribute_strategy
        is_plain = not has_strategy(self.model)
        if is_coordinated(strategy) or (is_plain and strategy.num_replicas_in_sync > 1):
            raise ValueError(
                "StageReport cannot time steps that run in other processes, or the replicas of a "
                "plain keras.Model. Profile a tf_ps.Model under a mirrored strategy, or one worker."
            )
        self._trace(False)  # of a fit that failed
        function = self.model.train_function
        self._driver = function if isinstance(function, Driver) else None
        self._start, self._each = None, self.model.steps_per_execution
        self._first_step = self._reported = self._steps
        self._sums: defaultdict[str, float] = defaultdict(float)

    def on_train_batch_begin(self, batch: int, logs: dict[str, float] | None = None) -> None:
        done, each = self._steps - self._first_step, self._each
        if self.every and self._steps - self._reported >= self.every:
            self._end_stretch()
            self._report()
        if (
            self.trace
            and (done < self.trace[1] and done + each >= self.trace[0]) != self._is_tracing
        ):
            self._end_stretch()
            self._trace(not self._is_tracing)
        self._steps += each
        super().on_train_batch_begin(batch, logs)
        if self._start is None and done >= _WARM_UP_STEPS:
            self._start = self._read()

    def on_test_begin(self, logs: dict[str, float] | None = None) -> None:
        self._end_stretch()

    def on_epoch_end(self, epoch: int, logs: dict[str, float] | None = None) -> None:
        self._end_stretch()
        self._report()

    def on_train_end(self, logs: dict[str, float] | None = None) -> None:
        self._trace(False)

    def _read(self) -> dict[str, float]:
        stages = dict(self._driver.clock.sums) if self._driver else {}
        own = {f"stage.{name}": value for name, value in stages.items()}
        return {**meters.read(), **own, "seconds": time.perf_counter()}

    def _end_stretch(self) -> None:
        start, self._start = self._start, None
        if start is not None:
            for name, value in self._read().items():
                self._sums[name] += value - start.get(name, 0)

    def _on_trace(self) -> None:
        self._end_stretch()  # tracing is no part of a step

    def _report(self) -> None:
        sums, self._sums, self._reported = self._sums, defaultdict(float), self._steps
        if not sums["batches"] or (self._driver and not sums["stage.steps"]):
            if self.verbose and not self.reports:
                Console(stderr=True).out("Too few steps for a stage report.", highlight=False)
            return
        split = split_of(self.model)
        mode = "remote" if self._driver and self._driver.executor.is_remote else "staged"
        report = summarise(
            sums, mode if self._driver else "graph", split.device if split else "CPU"
        )
        self.reports.append(report)
        if self.verbose:
            _print(report)
        if self.log_dir is not None:
            _write(report, self._folder(), self._steps)

    def _folder(self) -> str:
        job = current_job()
        return os.path.join(self.log_dir or "", "stages" + f"-{job.index}" * (job.workers > 1))

    def _trace(self, wanted: bool) -> None:
        if wanted and not self._is_tracing:
            tf.profiler.experimental.start(self._folder())
        elif self._is_tracing and not wanted:
            tf.profiler.experimental.stop()
        self._is_tracing = wanted


def _checked_range(steps: Any) -> tuple[int, int]:
    if not isinstance(steps, tuple | list) or len(steps) != 2:
        raise TypeError(f"`trace` must be (first step, last step), but is {steps!r}.")
    first = integer("trace[0]", steps[0], 1, 2**63)
    return first, integer("trace[1]", steps[1], first, 2**63)


def _print(report: dict[str, Any]) -> None:
    numbers = (Column(title, justify="right") for title in ("ms a step", "Share"))
    table = Table("Stage", *numbers, "", box=None, pad_edge=False)
    for name, stage in report["stages"].items():
        table.add_row(name, f"{stage['ms']:.2f}", f"{stage['share']:.0%}", stage["source"])
    pulled, pushed, activations = (
        filesize.decimal(round(report[f"{what}_bytes_per_step"]))
        for what in ("pulled", "pushed", "activation")
    )
    console = Console(stderr=True, highlight=False, soft_wrap=True)
    console.print(table)
    console.out(
        f"{report['step_ms']:.2f} ms a step over {report['steps']:,} steps, "
        f"{report['examples_per_s']:,.0f} examples/s\n"
        f"Each step: {report['keys_per_step']:,.0f} distinct keys, {pulled} pulled, {pushed} "
        f"pushed, {activations} of activations\n{report['verdict']}",
        highlight=False,
    )


def _write(report: dict[str, Any], folder: str, step: int) -> None:
    """Without tf.summary.scalar, which needs TensorBoard itself to be installed."""
    scalars = {f"step/{k}": v for k, v in report.items() if isinstance(v, float)}
    for name, stage in report["stages"].items():
        scalars |= {f"stage_{unit}/{name}": stage[unit] for unit in ("ms", "share")}
    writer = tf.summary.create_file_writer(folder)
    with writer.as_default(), tf.summary.record_if(True):
        for tag, value in (*scalars.items(), ("bottleneck", report["verdict"])):
            metadata = tf.compat.v1.SummaryMetadata()
            metadata.plugin_data.plugin_name = "text" if isinstance(value, str) else "scalars"
            tf.summary.write(tag, tf.constant(value), step, metadata)
    writer.close()
