"""Words with their contexts, streamed from a corpus."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tf_ps import _native
from tf_ps.config.checks import integer, number
from tf_ps.data.batches import to_dataset
from tf_ps.data.examples import Examples
from tf_ps.data.io.files import Paths, list_files, share_files
from tf_ps.data.progress import Progress
from tf_ps.storage.files import StorageOptions
from tf_ps.word2vec.corpus import text_pieces
from tf_ps.word2vec.vocabulary import LINE_END, Vocabulary

Numbers = NDArray[np.int32]


class Batch(NamedTuple):
    words: NDArray[np.int64]
    contexts: Numbers
    read: int  # the known words of the pass up to here, before subsampling
    done: float  # the share of the pass up to here


class _Block(NamedTuple):
    """Subsampled text, of which the words from `begin` to `end` are this block's centres."""

    text: Numbers
    begin: int
    end: int
    read: int
    done: float


class SkipGrams:
    r"""Batches of words `[batch]` and their contexts `[batch, 2 * window]`, padded with -1.

    Unknown words are dropped, and frequent ones thinned out. Then each word gets a radius from 1 to
    `window`, and its context is the words within that radius on its line.

    Args:
        files: Plain or compressed UTF-8 text: files, folders, globs or URLs.
        vocabulary: The words to keep, and their counts.
        batch_size: By default the largest power of two, from 16 to 16,384, that leaves a pass 100
            steps, going by the vocabulary's counts.
        window: The largest radius.
        subsample: A word with the share f of the corpus is kept with probability sqrt(subsample /
            f) + subsample / f. 0 keeps all. By default 1e-4, or one over the size of the vocabulary
            if that is more, so that no word of average frequency is thinned.
        shuffle_buffer: How many kept words to shuffle at a time, at some 30 bytes each. 0 keeps
            their order.
        seed: For the thinning, the radii and the order.
        worker: Which share of the corpus to read, from 0.
        workers: Into how many shares it is divided.
        storage_options: Arguments for pyarrow's file system, when a path is an object store's URL.

    Raises:
        ValueError: A number is out of range.

    Examples:
        >>> _ = pathlib.Path("corpus.txt").write_text("the cat sat on the mat\n" * 100)
        >>> vocabulary = tf_ps.data.Vocabulary.count("corpus.txt")
        >>> pairs = tf_ps.data.SkipGrams("corpus.txt", vocabulary, batch_size=16, window=2)
        >>> words, contexts = next(iter(pairs.dataset()))
        >>> words.shape, contexts.shape
        (TensorShape([16]), TensorShape([16, 4]))
    """

    def __init__(
        self,
        files: Paths,
        vocabulary: Vocabulary,
        *,
        batch_size: int | None = None,
        window: int = 5,
        subsample: float | None = None,
        shuffle_buffer: int = 10_000_000,
        seed: int = 0,
        worker: int = 0,
        workers: int = 1,
        storage_options: StorageOptions = None,
    ) -> None:
        self.vocabulary = vocabulary
        self.window = integer("window", window, 1, 1000)
        self._buffer = integer("shuffle_buffer", shuffle_buffer, 0, 2**40)
        self._seed = integer("seed", seed, 0, 2**64 - 1), worker
        sources = list_files(files, storage_options)
        self.stored_bytes = sum(source.size for source in sources)
        self._sources = share_files(sources, worker, workers)
        # The last entry is LINE_END's.
        self._keep = np.ones(len(vocabulary) + 1, np.float32)
        if subsample is None:
            subsample = max(1e-4, 1 / len(vocabulary))
        self.subsample = number("subsample", subsample, 0)
        if subsample:
            counts = np.maximum(vocabulary.counts, 1)
            ratio = subsample * counts.sum(dtype=np.float64) / counts
            self._keep[:-1] = np.minimum(np.sqrt(ratio) + ratio, 1)
        if batch_size is None:
            kept = float(vocabulary.counts @ self._keep[:-1]) / workers
            batch_size = int(np.clip(2 ** np.floor(np.log2(max(1, kept / 100))), 16, 16384))
        self.batch_size = integer("batch_size", batch_size, 1, 2**24)

    def dataset(self) -> tf.data.Dataset:
        """Makes the dataset for `fit`. Each pass over it draws and shuffles anew.

        Returns:
            Batches of `(words, contexts)`.
        """
        epochs = itertools.count()

        def one_pass() -> Iterator[Examples]:
            for batch in self._batches(next(epochs), max(self.batch_size, 1 << 14)):
                yield Examples({"ids": batch.words, "label": batch.contexts})

        spec = {
            "ids": tf.TensorSpec([None], tf.int64),
            "label": tf.TensorSpec([None, 2 * self.window], tf.int32),
        }
        unpack = tf.autograph.experimental.do_not_convert(lambda x, y: (x["ids"], y))
        return to_dataset(one_pass, spec, self.batch_size).map(unpack)

    def _batches(self, epoch: int, size: int) -> Iterator[Batch]:
        """One pass, which is the same whenever it is asked for."""
        random = np.random.default_rng([*self._seed, epoch])
        read, done = 0, 0.0
        for block in self._blocks(random):
            places = _centres(block)
            if self._buffer:
                random.shuffle(places)
            radii = random.integers(1, self.window + 1, len(places), np.int32)
            for begin in range(0, len(places), size):
                some = places[begin : begin + size]
                contexts = np.empty((len(some), 2 * self.window), np.int32)
                _native.fill_contexts(
                    block.text, some, radii[begin : begin + size], self.window, contexts
                )
                share = (begin + len(some)) / len(places)
                yield Batch(
                    block.text[some].astype(np.int64),
                    contexts,
                    round(read + share * (block.read - read)),
                    done + share * (block.done - done),
                )
            read, done = block.read, block.done

    def _blocks(self, random: np.random.Generator) -> Iterator[_Block]:
        progress = Progress(total_bytes=max(1, sum(source.size for source in self._sources)))
        order = list(range(len(self._sources)))
        if self._buffer:
            random.shuffle(order)
        waiting: list[Numbers] = []
        begin = held = read = 0
        for piece in (p for i in order for p in text_pieces(self._sources[i], progress)):
            numbers = self.vocabulary.encode(piece)
            read += int(np.count_nonzero(numbers != LINE_END))
            kept = random.random(len(numbers), np.float32) < self._keep.take(numbers)
            waiting.append(numbers.compress(kept))
            held += len(waiting[-1])
            if held > max(self._buffer, 2 * self.window):
                # The last words wait for their right context, and take their left one along.
                text, end = np.concatenate(waiting), held - self.window
                waiting = [text[end - self.window :].copy()]
                yield _Block(text, begin, end, read, progress.bytes_read / progress.total_bytes)
                begin, held = self.window, 2 * self.window
        yield _Block(np.concatenate(waiting), begin, held, read, 1.0)


def _centres(block: _Block) -> NDArray[np.int64]:
    """The places of the block's words, but for those that are alone on their line."""
    is_word = np.pad(block.text != LINE_END, 1)
    has_context = is_word[1:-1] & (is_word[:-2] | is_word[2:])
    has_context[: block.begin] = has_context[block.end :] = False
    return np.flatnonzero(has_context)
