"""The loop over days and passes."""

import json
import logging
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from tf_ps.config.checks import integer, number
from tf_ps.jobs.job import current_job
from tf_ps.online import heterogeneous
from tf_ps.online.config.overlap import check_apart
from tf_ps.online.config.publishing_settings import Publishing
from tf_ps.online.hooks import Hooks
from tf_ps.online.input.feed import Feed, Loaded
from tf_ps.online.input.sources import Source
from tf_ps.online.output import checkpoints, restoring
from tf_ps.online.output.lock import owning
from tf_ps.online.output.publishing import Publisher, delete_oldest
from tf_ps.online.output.report import Report
from tf_ps.online.output.tally import Tally, figures, headline
from tf_ps.online.phase import Phase, daily_shifts
from tf_ps.online.running_phase import SCORING_BATCH, RunningPhase, check_together
from tf_ps.online.stopping import on_sigterm
from tf_ps.releases.artefact import Artefact
from tf_ps.releases.donefiles import Donefiles, Entry
from tf_ps.releases.schedule import (
    DEFAULT_SOURCE,
    Late,
    Pass,
    Schedule,
    check_template,
    numbering_of,
)
from tf_ps.releases.store import Store
from tf_ps.storage.files import StorageOptions
from tf_ps.table.table import Table

logger = logging.getLogger("tf_ps")

Path = str | os.PathLike[str]


class Trainer:
    """Trains on logs as they land, publishes for serving, and resumes from its last checkpoint.

    In a job of several workers each makes one and calls `run`. The manual's page on online training
    has the rules.

    Args:
        output: A folder or URL, which one trainer at a time may write to.
        phases: They train on each pass in this order.
        data: One source, or several by the names that phases give.
        schedule: Which days there are, and what a pass is.
        publishing: When bases and deltas are written.
        checkpoint_every: In passes. There is also one at the end of each day, and on a stop.
        keep_checkpoints: None keeps all.
        late: What to do about data that has not landed. By default it waits for ever.
        statistics_decay: By which each DataNorm with a `slot_dim` is shifted after a shrink. By
            default the decay of its phase's tables.
        start_from: A checkpoint or base of another job, for when `output` has no checkpoint.
        start_tables: Which tables to load from there. By default all that it has.
        tables: Others than the phases', to shrink and checkpoint too.
        seed: With the day and the pass, it decides the order of the examples.
        hooks: Code of your own, for the stages of the job.
        storage_options: Arguments for pyarrow's file system, when a path is an object store's URL.

    Raises:
        ValueError: There is no phase, or the phases and the data do not fit each other.

    Examples:
        >>> from tf_ps import online
        >>> model = tf_ps.models.WideDeep(tf_ps.Table("ads", dim=4, wide=True), tower=[8])
        >>> model.compile("adam", "binary_crossentropy")
        >>> logs = online.Source("logs", tf_ps.data.detect("logs/20240501"), template="%Y%m%d")
        >>> one_day = online.Schedule(20240501, 20240501, split_minutes=1440)
        >>> online.Trainer("trained", [online.Phase("ranker", model)], logs, one_day).run().day_name
        '20240502'
    """

    def __init__(
        self,
        output: Path,
        phases: Sequence[Phase],
        data: Source | Mapping[str, Source],
        schedule: Schedule,
        *,
        publishing: Publishing | None = None,
        checkpoint_every: int | None = 6,
        keep_checkpoints: int | None = 3,
        late: Late | None = None,
        statistics_decay: float | None = None,
        start_from: Path | None = None,
        start_tables: Sequence[str] | None = None,
        tables: Sequence[Table] = (),
        seed: int = 0,
        hooks: Sequence[Hooks] = (),
        storage_options: StorageOptions = None,
    ) -> None:
        self.phases, self.schedule, self.hooks = list(phases), schedule, list(hooks)
        if not self.phases:
            raise ValueError("`phases` is empty. Give at least one.")
        given = {DEFAULT_SOURCE: data} if isinstance(data, Source) else dict(data)
        self._source_names = [_source_of(phase, given) for phase in self.phases]
        self._sources = {name: given[name] for name in self._source_names}
        for source in self._sources.values():
            check_template(schedule, source.template)
        for name, value in (
            ("checkpoint_every", checkpoint_every),
            ("keep_checkpoints", keep_checkpoints),
        ):
            if value is not None:
                integer(name, value, 1, 2**31)
        if statistics_decay is not None:
            number("statistics_decay", statistics_decay, 0, 1, open_="(")
        self._output, self._publishing = Store(output, storage_options), publishing or Publishing()
        for source in self._sources.values():
            check_apart(self._output.root, os.fspath(source.root), source.template, schedule)
        self._checkpoint_every, self._keep = checkpoint_every, keep_checkpoints
        self._late, self._statistics_decay = late or Late(), statistics_decay
        self._start_from, self._start_tables = start_from, start_tables
        self._other_tables, self._seed = list(tables), integer("seed", seed, 0, 2**64 - 1)
        self._stopping = threading.Event()

    def stop(self) -> None:
        """What SIGTERM does, from any thread: `run` finishes the pass, checkpoints and returns."""
        self._stopping.set()

    def run(self) -> Pass:
        """Trains until the schedule ends or the job is stopped.

        Returns:
            The point that is checkpointed.

        Raises:
            TableError: Another trainer has the output, or a worker or a server is lost.
        """
        with owning(self._output, current_job()) as done:
            return self._run(done)

    def _run(self, done: Donefiles) -> Pass:
        self._job, self._done, self._output = current_job(), done, done.output
        if self._job.role == "heter":
            return heterogeneous.serve(self._job, self.phases)
        self._feed = Feed(
            self._sources, self.schedule, self._late, self._seed, self._job, self._stopping
        )
        for hooks in self.hooks:
            hooks.trainer = self
        try:
            with on_sigterm(self._stopping):
                self._set_up()
                self._start()
                self._loop()
                self._checkpoint()
                is_over = next(self.schedule.after(self._at), None) is None
                self._say("%s at %s.", "The schedule has ended" if is_over else "Stopped", self._at)
                self._call("on_end", self._at)
                heterogeneous.order_end(self._job, self._at)
        finally:
            self._stopping.set()  # ends the feed's wait
            self._stopping = threading.Event()
        return self._at

    def _set_up(self) -> None:
        self._running = [
            RunningPhase(
                phase,
                name,
                self._sources[name].layout,
                self._feed.batches(name, phase.batch_size),
                self._feed.batches(name, max(phase.batch_size, SCORING_BATCH)),
                self._job,
            )
            for phase, name in zip(self.phases, self._source_names, strict=True)
        ]
        check_together(self._running)
        self._tables: dict[str, Table] = {}
        for table in (*(t for phase in self.phases for t in phase.tables), *self._other_tables):
            if self._tables.setdefault(table.name, table) is not table:
                raise ValueError(f"Two tables are named '{table.name}'. Share one Table object.")
        self._tables = dict(sorted(self._tables.items()))
        if unknown := {*self._publishing.rows, *(self._start_tables or ())} - set(self._tables):
            raise ValueError(f"The job has no table '{min(unknown)}', but {list(self._tables)}.")
        self._shifts = daily_shifts(self.phases, self._statistics_decay)
        self._optimizers = {r.phase.name: checkpoints.describe_optimizer(r) for r in self._running}

    def _start(self) -> None:
        entries = self._done.entries("checkpoint")
        self._at = Pass(self.schedule.start, 0)
        self._saved_at: Pass | None = None
        self._passes, self._trained_today = 0, False
        saved = None
        if entries:
            saved = Artefact(self._output.within(entries[-1].folder))
            self._resume_at(entries[-1].at, saved)
        elif self._start_from is not None:
            saved = Artefact(Store(self._start_from, self._output.options))
        with self._timed(f"Loaded {saved.path}" if saved else "Started cold"):
            tables = restoring.Tables(self._tables, self._start_tables, is_own=bool(entries))
            restoring.restore(saved, self._running, tables, self._optimizers, self._job)
        if self._job.is_chief:
            self._report = Report(self._output, self._at)
            self._publisher = Publisher(
                self._output, self._done, self._publishing, self.schedule, self.phases
            )
        self._call("on_start", self._at)
        self._publish(Publisher.at_start)
        # Also when cold: servers outlive a killed trainer, and must have something to go back to.
        self._checkpoint()

    def _resume_at(self, at: Pass, saved: Artefact) -> None:
        restoring.check_numbering(saved, at, self.schedule, self._done)
        self._passes, self._trained_today = saved.fields["passes"], saved.fields["trained_today"]
        if at < self._at:
            logger.warning("The last checkpoint is of %s. Going on from `start`, %s.", at, self._at)
        else:
            self._at = self._saved_at = at

    def _loop(self) -> None:
        passes = self.schedule.after(self._at)
        if at := next(passes, None):
            self._feed.prepare(at)
        while at and not self._all_stop():
            start = time.monotonic()
            if (data := self._feed.take()) is None:
                break
            if following := next(passes, None):
                self._feed.prepare(following)
            self._pass(at, data, time.monotonic() - start)
            if at.number == self.schedule.passes_per_day:
                self._end_day()
            elif self._checkpoint_every and at.number % self._checkpoint_every == 0:
                self._checkpoint()
            at = following
        self._stopping.set()
        self._feed.give_up()

    def _all_stop(self) -> bool:
        return bool(self._job.sum("online stop", self._stopping.is_set(), timeout=math.inf))

    def _pass(self, at: Pass, data: Loaded, waited: float) -> None:
        self._call("on_pass_begin", at, data.datasets)
        sizes = [len(data.datasets.get(each.source, ())) for each in self._running]
        examples = self._job.sum("online examples", sizes, timeout=math.inf).tolist()
        tally = Tally(at, self.phases, examples, {"wait": waited, "load": data.seconds})
        busy = [each for each, count in zip(self._running, examples, strict=True) if count]
        with tally.timing("score"):
            for running in busy:
                before = tally.phases[running.phase.name]["before"] = running.score()
                self._call("on_scored", at, running.phase, before)
        for running in busy:
            self._call("on_phase_begin", at, running.phase)
            with tally.timing("train"):
                training = tally.phases[running.phase.name]["training"] = running.train()
            self._say("%s, %s: %s", at, running.phase.name, figures(training))
            self._call("on_phase_end", at, running.phase, training)
        data.release()
        self._at, self._passes = at, self._passes + 1
        self._trained_today |= bool(busy)
        with tally.timing("publish"):
            self._publish(Publisher.after_pass)
        record = tally.record(self._tables, data.missing)
        self._call("on_pass_end", at, record)
        if self._job.is_chief:
            self._report.add(record, self._passes)
        self._say("%s: %s", at, figures(headline(record)))

    def _end_day(self) -> None:
        day = self._at
        # A day without data says nothing about which keys have gone out of use.
        if self._trained_today:
            for table in self._tables.values() if self._job.is_chief else ():
                if not table.read_only:
                    start, evicted = time.monotonic(), table.shrink()
                    took = time.monotonic() - start
                    self._say("Shrank '%s' by %d rows in %.2f s.", table.name, evicted, took)
            for layer, decay in self._shifts:
                layer.shift(decay)
        self._barrier()
        self._at, self._trained_today = day.next_day(), False
        self._call("on_day_end", day.day)
        self._publish(Publisher.after_day)
        self._checkpoint()

    def _publish(self, stage: Callable[[Publisher, Pass], Entry | None]) -> None:
        self._barrier()  # a hook may have pushed
        start = time.monotonic()
        if self._job.is_chief and (entry := stage(self._publisher, self._at)):
            path = self._output.path(entry.folder)
            self._say("Published %s in %.2f s.", path, time.monotonic() - start)
            self._call("on_published", self._at, entry.kind, path)
        self._barrier()

    def _checkpoint(self) -> None:
        if self._saved_at == self._at:
            return
        entry, self._saved_at = Entry(self._at, "checkpoint"), self._at
        self._barrier()
        if self._job.is_chief:
            with self._timed(f"Saved {self._output.path(entry.folder)}"):
                shared = [table for each in self._running for table in each.shared_tables()]
                state = self._state()
                checkpoints.save(self._output, entry, self._tables, self.phases, shared, **state)
                self._done.record(entry)
            if self._keep:
                delete_oldest(self._output, self._done.entries("checkpoint")[: -self._keep])
            self._publisher.prune(self._at)
            self._call("on_checkpoint", self._at, self._output.path(entry.folder))
        self._barrier()

    def _state(self) -> dict[str, Any]:
        return {
            "passes": self._passes,
            "trained_today": self._trained_today,
            "numbering": numbering_of(self.schedule),
            "optimizers": self._optimizers,
            "sources": {
                name: {
                    "layout": json.loads(each.layout.to_json()),
                    "detected_with": each._detected_with,
                }
                for name, each in self._sources.items()
            },
        }

    def _barrier(self) -> None:
        self._job.barrier("online", timeout=math.inf)

    def _call(self, stage: str, *arguments: Any) -> None:
        for hooks in self.hooks:
            getattr(hooks, stage)(*arguments)

    def _say(self, *message: Any) -> None:
        if self._job.is_chief:
            logger.info(*message)

    @contextmanager
    def _timed(self, what: str) -> Iterator[None]:
        start = time.monotonic()
        yield
        self._say("%s in %.2f s.", what, time.monotonic() - start)


def _source_of(phase: Phase, sources: Mapping[str, Source]) -> str:
    if phase.data is None and len(sources) == 1:
        return next(iter(sources))
    if phase.data is None or phase.data not in sources:
        raise ValueError(f"The `data` of the phase '{phase.name}' must be one of {list(sources)}.")
    return phase.data
