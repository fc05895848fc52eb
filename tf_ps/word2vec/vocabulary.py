"""The words of a corpus, and how often each occurs."""

import codecs
import functools
import os
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tf_ps import _native
from tf_ps.config.checks import integer
from tf_ps.data.io.files import Path, Paths, list_files
from tf_ps.data.progress import Progress, quote
from tf_ps.storage.files import StorageOptions
from tf_ps.storage.replacing import replacing
from tf_ps.word2vec.corpus import raw_pieces, text_pieces
from tf_ps.word2vec.formats import decode_words

LINE_END = -1


class Vocabulary:
    """Words, numbered from 0 in their order, with their counts.

    A word is whatever lies between white space. Case, punctuation and accents are kept.

    Args:
        words: Distinct words without white space.
        counts: How often each occurs.

    Raises:
        ValueError: There are fewer than two words, a word is repeated, or a count is missing or
            negative.

    Examples:
        >>> tf_ps.data.Vocabulary(["the", "café"], [7, 2]).encode("the grand café").tolist()
        [0, 1]
    """

    def __init__(self, words: Iterable[str], counts: ArrayLike) -> None:
        self.words = tuple(words)
        self.counts: NDArray[np.int64] = np.array(counts, np.int64)
        if self.counts.shape != (len(self.words),) or (self.counts < 0).any():
            raise ValueError(f"Each of the {len(self.words):,} words needs a count of 0 or more.")
        if len(self) < 2:
            raise ValueError(f"A vocabulary needs at least 2 words, but has {len(self)}.")
        found = self._index.words(np.arange(len(self._index)))
        if tuple(found) != self.words:
            word = next(a for a, b in zip(self.words, [*found, None], strict=False) if a != b)
            raise ValueError(f"The word {quote(word)} is repeated, empty or holds white space.")

    @functools.cached_property
    def _index(self) -> _native.WordIndex:
        index = _native.WordIndex()
        index.count("\n".join(self.words).encode())
        return index

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.words, self.counts)

    @classmethod
    def count(
        cls, files: Paths, min_count: int = 5, *, storage_options: StorageOptions = None
    ) -> "Vocabulary":
        """Counts the words of a corpus.

        Args:
            files: Plain or compressed UTF-8 text: files, folders, globs or URLs.
            min_count: Rarer words are left out.
            storage_options: Arguments for pyarrow's file system, when a path is an object store's
                URL.

        Returns:
            The vocabulary. The most frequent word comes first, and of equally frequent ones the
            first in the text.

        Raises:
            ValueError: Fewer than two words are frequent enough.
        """
        min_count = integer("min_count", min_count, 1, 2**63 - 1)
        sources, index = list_files(files, storage_options), _native.WordIndex()
        for source in sources:
            for piece in text_pieces(source, Progress()):
                index.count(piece)
        counts = np.frombuffer(index.counts(), np.int64)
        kept = np.flatnonzero(counts >= min_count)
        corpus = sources[0].name + (" and the other files" if len(sources) > 1 else "")
        if not len(counts):
            raise ValueError(f"The corpus is empty: there are no words in {corpus}.")
        if len(kept) < 2:
            raise ValueError(
                f"The vocabulary is too small to train: of the {len(counts):,} different words in "
                f"{corpus}, {len(kept)} reach the minimum count of {min_count}, and 2 must. Lower "
                "the minimum count, or add text with spaces between its words."
            )
        kept = kept[np.argsort(-counts[kept], kind="stable")]
        return cls(index.words(kept), counts[kept])

    @classmethod
    def load(cls, path: Path, *, storage_options: StorageOptions = None) -> "Vocabulary":
        """Reads lines of `word count`, as PaddlePaddle and word2vec write them.

        Args:
            path: A file or a URL.
            storage_options: Arguments for pyarrow's file system, when a path is an object store's
                URL.

        Returns:
            The vocabulary, in the file's order.

        Raises:
            ValueError: A line is bad, or the path names several files.
        """
        source, *others = list_files(path, storage_options)
        if others:
            raise ValueError(f"A vocabulary is one file, but {os.fspath(path)} is several.")
        return cls._from_text(b"".join(raw_pieces(source, Progress())), source.name)

    @classmethod
    def _from_text(cls, text: bytes, name: str) -> "Vocabulary":
        words, counts = [], []
        try:
            lines = decode_words(text.removeprefix(codecs.BOM_UTF8).splitlines(), name)
        except ValueError as error:
            raise ValueError(f"{name}: {error}.") from None
        for number, line in enumerate(lines, 1):
            if not (fields := line.split()):
                continue
            if len(fields) != 2 or not fields[1].isdecimal() or len(fields[1]) > 18:
                raise ValueError(
                    f"{name}, line {number:,}: expected a word and its count, but found "
                    f"{quote(line)}."
                )
            words.append(fields[0])
            counts.append(int(fields[1]))
        try:
            return cls(words, counts)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None

    def save(self, path: Path, *, storage_options: StorageOptions = None) -> None:
        """Writes lines of `word count`.

        Args:
            path: A file or a URL.
            storage_options: Arguments for pyarrow's file system, when a path is an object store's
                URL.
        """
        with replacing(path, storage_options) as file:
            file.write(vocabulary_text(self))

    def encode(self, text: str | bytes) -> NDArray[np.int32]:
        """Turns text into word numbers.

        Args:
            text: A string, or UTF-8.

        Returns:
            int32 `[n]`: the numbers of the known words, and -1 for each line break.
        """
        text = text.encode() if isinstance(text, str) else text
        numbers = np.empty(len(text), np.int32)
        return numbers[: self._index.encode(text, numbers)].copy()

    def __len__(self) -> int:
        return len(self.words)


def vocabulary_from_text(text: bytes, name: str) -> Vocabulary:
    return Vocabulary._from_text(text, name)


def vocabulary_text(vocabulary: Vocabulary) -> bytes:
    pairs = zip(vocabulary.words, vocabulary.counts.tolist(), strict=True)
    return "".join(f"{word} {count}\n" for word, count in pairs).encode()
