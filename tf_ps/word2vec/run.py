"""The passes of `tf-ps word2vec`: its steps, falling learning rate, saves and resumption."""

import hashlib
import itertools
import json
import math
import warnings
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import astuple
from typing import Any, NamedTuple, TypeVar

import tensorflow as tf

from tf_ps.errors import TableError
from tf_ps.jobs.job import Job
from tf_ps.ops.step.step_context import step
from tf_ps.word2vec.checkpoint import Checkpoint, Position
from tf_ps.word2vec.layers.sampled_output import SampledOutput
from tf_ps.word2vec.skip_gram import SkipGram
from tf_ps.word2vec.skip_grams import Batch, SkipGrams
from tf_ps.word2vec.vocabulary import vocabulary_text

T = TypeVar("T")

_BATCHES_AHEAD = 32
_LAST_RATE = 1e-4  # of the first, as in word2vec


class Status(NamedTuple):
    steps: int  # those before a resumption included
    epoch: int
    done: float  # the share of this pass
    words: int  # known words, before subsampling; within a pass, as if all were as fast as this one
    loss: float  # the mean over this pass
    ends_pass: bool


class Word2VecRun:
    """One worker's part. Workers step without waiting, and wait at a barrier after each pass.

    `settings` are those of the user's choices that a resumed run must repeat.
    """

    def __init__(
        self,
        model: SkipGram,
        corpus: SkipGrams,
        settings: dict[str, Any],
        checkpoint: Checkpoint | None,
        job: Job,
    ) -> None:
        self._model, self._corpus, self._checkpoint, self._job = model, corpus, checkpoint, job
        self._tables = {layer.name: layer.table for layer in (model.embedding, *model.heads)}
        self._recipe = {
            **settings,
            "workers": job.workers,
            "batch_size": corpus.batch_size,
            "subsample": corpus.subsample,
            "corpus_bytes": corpus.stored_bytes,
            "vocabulary": hashlib.sha256(vocabulary_text(corpus.vocabulary)).hexdigest()[:16],
        }
        self.position = Position()

    def begin(self, resume: bool) -> None:
        if self._job.is_chief:
            self._restore(resume)
        mine = json.dumps(astuple(self.position)).encode()
        self.position = Position(*json.loads(self._job.broadcast("begin", mine, timeout=math.inf)))

    def _restore(self, resume: bool) -> None:
        saved = self._checkpoint.read() if self._checkpoint else None
        if self._checkpoint is None or saved is None:
            self._require_empty_tables()
            return self._save()  # which also shows now whether the folder can be written
        if not resume:
            raise ValueError(
                f"{self._checkpoint.path} holds an earlier run. Go on with it by --resume, or "
                "choose another --checkpoint."
            )
        if changed := [key for key, now in self._recipe.items() if saved.recipe.get(key) != now]:
            each = (f"{key} {saved.recipe.get(key)}, not {self._recipe[key]}" for key in changed)
            raise ValueError(
                f"The run in {self._checkpoint.path} had {'; '.join(each).replace('_', ' ')}. "
                "Resume it with the same corpus and flags."
            )
        self._checkpoint.load(saved, self._tables)
        self.position = saved.position

    def _require_empty_tables(self) -> None:
        if used := [table.name for table in self._tables.values() if len(table)]:
            raise TableError(
                f"The servers have rows in {', '.join(used)}, whose keys may be other words. "
                "Choose another --table, or remove them with `tf-ps tables drop`."
            )

    def train(
        self, epochs: int, rate: float, decays: bool, save_every: int | None
    ) -> Iterator[Status]:
        """Takes a step for each status, up to the end of pass number `epochs`."""
        train_step, (first, skipped, steps) = self._step(), astuple(self.position)
        self._seek_samplers(steps)
        earlier_words, untrained_loss = 0, math.inf
        with closing(_ahead(self._batches(first, epochs))) as batches:
            for epoch in range(first, epochs):
                read, done, words, examples, loss_sum = 0, 0.0, 0, 0, 0.0
                for number, batch in enumerate(iter(batches.__next__, None), 1):
                    left = max(_LAST_RATE, 1 - (epoch + done) / epochs) if decays else 1
                    newly_read, read, done = batch.read - read, batch.read, batch.done
                    if epoch == first and number <= skipped:
                        continue
                    for table in self._tables.values():
                        table.learning_rate = rate * left
                    loss = float(train_step(batch.words, batch.contexts))
                    untrained_loss = untrained_loss if steps else loss
                    loss_sum += loss * len(batch.words)
                    examples += len(batch.words)
                    steps, words = steps + 1, words + newly_read
                    self.position = Position(epoch, number, steps)
                    if save_every and steps % save_every == 0:
                        self._save()
                    estimate = earlier_words + words * self._job.workers
                    yield Status(steps, epoch, done, estimate, loss_sum / examples, False)
                words, examples, loss_sum = self._end_pass(epoch, words, examples, loss_sum)
                earlier_words += int(words)
                if examples:
                    _check_loss(loss_sum / examples, untrained_loss)
                    yield Status(steps, epoch, 1.0, earlier_words, loss_sum / examples, True)

    def _seek_samplers(self, steps: int) -> None:
        """So that a resumed run draws the negatives that it would have."""
        for head in self._model.heads:
            if isinstance(head, SampledOutput):
                state = head.seed_generator.state
                state.assign([state.numpy()[0], steps % 2**31])

    def _batches(self, first: int, epochs: int) -> Iterator[Batch | None]:
        """None ends a pass."""
        for epoch in range(first, epochs):
            yield from self._corpus._batches(epoch, self._corpus.batch_size)
            yield None

    def _step(self) -> Any:
        """Without `fit`, which would add an optimiser for dense weights that there are none of."""
        model = self._model

        def train_step(words: tf.Tensor, contexts: tf.Tensor) -> tf.Tensor:
            with step():
                with tf.GradientTape() as tape:
                    loss = model.compute_loss(words, contexts, model(words, training=True))
                tape.gradient(loss, model.trainable_variables)
            return loss

        specs = tf.TensorSpec([None], tf.int64), tf.TensorSpec([None, None], tf.int32)
        return tf.function(train_step, input_signature=specs, autograph=False)

    def _end_pass(self, epoch: int, *mine: float) -> Any:
        """Returns the sums of `mine` over all workers."""
        for table in self._tables.values():
            table.flush()
        sums = self._job.sum("pass", [*map(float, mine)], timeout=math.inf)
        if not len(self._model.embedding.table):
            raise ValueError(
                "There is nothing to train on: no line has two words of the vocabulary that "
                "subsampling kept. Put a sentence or more on each line, or try --subsample 0."
            )
        self.position = Position(epoch + 1, 0, self.position.steps)
        self._save()
        self._job.barrier("saved", timeout=math.inf)
        return sums.tolist()

    def _save(self) -> None:
        if self._checkpoint and self._job.is_chief:
            vocabulary = self._corpus.vocabulary
            self._checkpoint.save(self.position, self._recipe, vocabulary, self._tables)


def _check_loss(loss: float, untrained: float) -> None:
    if loss > 1.1 * untrained:
        warnings.warn(
            f"The loss has risen from {untrained:.3g} to {loss:.3g}. Lower --learning-rate or "
            "--batch-size.",
            stacklevel=1,
        )


def _ahead(items: Iterator[T]) -> Generator[T | None, None, None]:
    """`items`, made in a thread, and then None for ever."""
    pool = ThreadPoolExecutor(1, "tf_ps_corpus")
    try:
        coming = (pool.submit(next, items, None) for _ in itertools.count())
        waiting = deque(itertools.islice(coming, _BATCHES_AHEAD))
        for future in coming:
            waiting.append(future)
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
