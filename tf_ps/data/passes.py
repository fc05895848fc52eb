"""A pass over a worker's files."""

import contextlib
import logging
from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from tf_ps.data.detection.detect import detect
from tf_ps.data.examples import Examples
from tf_ps.data.formats.file_reader import FileReader
from tf_ps.data.io.files import Source, share_files
from tf_ps.data.io.tables import Data, list_sources
from tf_ps.data.layout import Layout, listing
from tf_ps.data.named import by_column
from tf_ps.data.progress import Progress

FILES_AT_ONCE = 4

_logger = logging.getLogger("tf_ps")


class Passes:
    """Takes the arguments of `read`, and reads the files as often as it is asked to."""

    def __init__(
        self,
        files: Data,
        layout: Layout | None = None,
        *,
        seed: int = 0,
        labels: bool = True,
        text: Sequence[str] = (),
        negative_rate: float = 1.0,
        worker: int = 0,
        workers: int = 1,
        pipe_command: str | None = None,
        files_at_once: int = FILES_AT_ONCE,
        skip_bad_lines: bool = False,
        storage_options: Mapping[str, Any] | None = None,
        progress: Progress | None = None,
        named: bool = False,
        may_be_empty: bool = False,
    ) -> None:
        if not 0 < negative_rate <= 1:
            raise ValueError(f"`negative_rate` must be above 0 and at most 1, not {negative_rate}.")
        if negative_rate < 1 and not labels:
            raise ValueError("`negative_rate` needs the labels, but `labels` is False.")
        if files_at_once < 1:
            raise ValueError(f"`files_at_once` must be at least 1, but is {files_at_once}.")
        sources = list_sources(files, storage_options)
        self._sources = share_files(sources, worker, workers)
        if layout is None:
            found = [each.name if each.table is None else each.table for each in sources]
            layout = detect(found, pipe_command=pipe_command, storage_options=storage_options)
        self.layout = layout
        self.progress = Progress() if progress is None else progress
        self.progress.total_bytes = sum(source.size for source in self._sources)
        self._reader = FileReader(layout, labels, text, pipe_command, skip_bad_lines)
        tasks = layout.tasks.items() if labels else ()
        self._binary = {name: i for i, (name, task) in enumerate(tasks) if task == "binary"}
        if negative_rate < 1 and not self._binary:
            raise ValueError("--negative-rate needs a binary label. A regression has no negatives.")
        self.arrange = partial(by_column, layout, self._reader.text) if named else None
        self._seed, self._worker = seed, worker
        self._may_be_empty = may_be_empty or workers > 1
        self._negative_rate, self._files_at_once = negative_rate, files_at_once
        self._draws = 0

    def spec(self) -> dict[str, tf.TypeSpec]:
        return _spec(self._reader, self._negative_rate)

    def next_random(self) -> np.random.Generator:
        self._draws += 1
        return np.random.default_rng([self._seed % 2**64, self._worker, self._draws])

    def read(self, random: np.random.Generator, mix: bool) -> Generator[Examples, None, None]:
        """With `mix`, the files come in a random order, and several take turns."""
        progress, sources = self.progress, self._sources
        vars(progress).update(vars(Progress(total_bytes=sum(source.size for source in sources))))
        if mix:
            sources = [sources[i] for i in random.permutation(len(sources))]
        found_any = False
        with contextlib.closing(self._read_files(sources, mix)) as pieces:
            for examples in pieces:
                found_any = True
                if self._negative_rate < 1:
                    binary = [*self._binary.values()]
                    examples = _downsampled(examples, binary, self._negative_rate, random)
                self._count(examples)
                yield examples
        skipped = "\n  ".join(
            [f"Skipped {progress.skipped_lines:,} bad lines:", *progress.problems]
        )
        if not found_any and not self._may_be_empty:
            names = listing([source.name for source in self._sources], most=4)
            raise ValueError(f"No examples in {names}. {skipped if progress.problems else ''}")
        if progress.problems:
            _logger.warning("%s", skipped)

    def _count(self, examples: Examples) -> None:
        progress, before = self.progress, self.progress.positives_by_label or {}
        progress.examples += len(examples)
        progress.positives_by_label = {
            name: before.get(name, 0) + int(np.count_nonzero(examples.parts["label"][:, place]))
            for name, place in self._binary.items()
        }
        progress.positives = next(iter(progress.positives_by_label.values()), 0)

    def _read_files(self, sources: Sequence[Source], mix: bool) -> Generator[Examples, None, None]:
        waiting = deque(sources)
        opened: deque[tuple[contextlib.ExitStack, Iterator[Examples]]] = deque()
        try:
            while waiting or opened:
                while waiting and len(opened) < self._files_at_once:
                    stack = contextlib.ExitStack()
                    file = self._reader.open(waiting.popleft(), self.progress)
                    opened.append((stack, stack.enter_context(file)))
                examples = next(opened[0][1], None)
                if examples is None:
                    opened.popleft()[0].close()
                    continue
                yield examples
                opened.rotate(-1 if mix else 0)
        finally:
            for stack, _ in opened:
                stack.close()


def batch_spec(
    layout: Layout, text: Sequence[str] = (), negative_rate: float = 1.0, **_: object
) -> dict[str, tf.TypeSpec]:
    """What `Passes.spec` will be for these options, before there are any files."""
    return _spec(FileReader(layout, True, text, None, False), negative_rate)


def _spec(reader: FileReader, negative_rate: float) -> dict[str, tf.TypeSpec]:
    weight = {"weight": tf.TensorSpec([None], tf.float32)} if negative_rate < 1 else {}
    return reader.spec() | weight


def _downsampled(
    examples: Examples, binary: list[int], rate: float, random: np.random.Generator
) -> Examples:
    """Each negative that stays weighs for those that went, so predictions need no correction."""
    positive = examples.parts["label"][:, binary].any(axis=1)
    weights = examples.parts.get("weight", 1) * np.where(positive, 1, 1 / rate).astype(np.float32)
    kept = np.flatnonzero(positive | (random.random(len(examples)) < rate))
    return Examples({**examples.parts, "weight": weights})[kept]
