"""tf_ps.WordVectors."""

import difflib
import functools
import os
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from tf_ps.config.checks import integer
from tf_ps.storage.files import StorageOptions
from tf_ps.storage.filesystem import resolve
from tf_ps.storage.replacing import replacing
from tf_ps.word2vec import formats
from tf_ps.word2vec.formats import Matrix

Path = str | os.PathLike[str]


class WordVectors:
    """Words and their vectors, compared by cosine.

    Args:
        words: The words, in order.
        vectors: Of shape `[words, dim]`.

    Raises:
        ValueError: There is not one finite vector for each word.

    Examples:
        >>> vectors = tf_ps.WordVectors(["cat", "lion", "car"], [[1, 0], [4, 3], [0, 1]])
        >>> [(word, round(cosine, 2)) for word, cosine in vectors.nearest("cat")]
        [('lion', 0.8), ('car', 0.0)]
    """

    def __init__(self, words: Iterable[str], vectors: ArrayLike) -> None:
        self.words = tuple(words)
        self.vectors: Matrix = np.asarray(vectors, np.float32)
        if self.vectors.ndim != 2 or len(self.vectors) != len(self) or not self.vectors.size:
            raise ValueError(
                f"`vectors` must have a row for each of one or more words, but has shape "
                f"{self.vectors.shape} for {len(self):,} words."
            )
        if len(bad := np.flatnonzero(~np.isfinite(self.vectors).all(1))):
            raise ValueError(f"The vector of {self.words[bad[0]]!r} is not finite.")
        # Published files do repeat words. The first is the more frequent.
        self._numbers = dict(zip(self.words[::-1], range(len(self))[::-1], strict=True))

    @classmethod
    def load(cls, path: Path, *, storage_options: StorageOptions = None) -> "WordVectors":
        """Reads word2vec's text or binary format, which may be compressed.

        Args:
            path: A file or a URL.
            storage_options: Arguments for pyarrow's file system, when a path is an object store's
                URL.

        Returns:
            The file's words and vectors.

        Raises:
            ValueError: The file is in neither format.
        """
        data = read_whole(path, storage_options)
        try:
            return cls(*formats.parse(data, os.fspath(path)))
        except ValueError as error:
            problem = str(error).rstrip(".")
            raise ValueError(f"{os.fspath(path)} is not in word2vec's format: {problem}.") from None

    def save(
        self, path: Path, *, binary: bool | None = None, storage_options: StorageOptions = None
    ) -> None:
        """Writes one of word2vec's formats.

        Args:
            path: A file or a URL.
            binary: By default True for a name that ends in .bin or .bin.gz.
            storage_options: Arguments for pyarrow's file system, when a path is an object store's
                URL.

        Raises:
            ValueError: A word is empty or holds white space.
        """
        if bad := [word for word in self.words if not formats.WORD.fullmatch(word.encode())]:
            raise ValueError(f"word2vec's formats cannot hold the word {bad[0]!r}.")
        if binary is None:
            binary = os.fspath(path).endswith((".bin", ".bin.gz"))
        with replacing(path, storage_options) as file:
            formats.write(file, self.words, self.vectors, binary)

    def __len__(self) -> int:
        return len(self.words)

    def __contains__(self, word: str) -> bool:
        return word in self._numbers

    def similarity(self, first: str, second: str) -> float:
        """Compares two words.

        Args:
            first: A word.
            second: Another.

        Returns:
            The cosine of their vectors.

        Raises:
            ValueError: A word is unknown.
        """
        return float(self._units[self._number(first)] @ self._units[self._number(second)])

    def nearest(self, word: str, count: int = 10) -> list[tuple[str, float]]:
        """Finds the words that are most like one.

        Args:
            word: It is itself left out.
            count: How many to find.

        Returns:
            Pairs of a word and its cosine, the highest first.

        Raises:
            ValueError: The word is unknown.
        """
        return self._ranked([word], [1], count)

    def analogy(self, a: str, b: str, c: str, count: int = 10) -> list[tuple[str, float]]:
        """Finds the words that are to `c` as `b` is to `a`: those nearest to `b - a + c`.

        Args:
            a: Such as "man".
            b: Such as "king".
            c: Such as "woman".
            count: How many to find.

        Returns:
            Pairs of a word and its cosine, the highest first, without the three that were given.

        Raises:
            ValueError: A word is unknown.
        """
        return self._ranked([a, b, c], [-1, 1, 1], count)

    @functools.cached_property
    def _units(self) -> Matrix:
        return _unit_length(self.vectors)

    def _ranked(
        self, words: Sequence[str], signs: Sequence[int], count: int
    ) -> list[tuple[str, float]]:
        given = [self._number(word) for word in words]
        cosines = self._units @ _unit_length(np.array(signs, np.float32) @ self._units[given])
        order = np.argsort(-cosines, kind="stable")
        best = order[~np.isin(order, given)][: integer("count", count, 1, 2**63 - 1)]
        return [(self.words[number], float(cosines[number])) for number in best]

    def _number(self, word: str) -> int:
        # A keyboard and a corpus may write an accent in different ways.
        for spelling in (word, *(unicodedata.normalize(form, word) for form in ("NFC", "NFD"))):
            if spelling in self:
                return self._numbers[spelling]
        close = [word.lower()] if word.lower() in self else self._spelled_like(word)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise ValueError(f"{word!r} is not among the {len(self):,} words.{hint}")

    def _spelled_like(self, word: str) -> list[str]:
        return difflib.get_close_matches(word, self.words[:100_000], 1, 0.8)


def _unit_length(vectors: Matrix) -> Matrix:
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return np.divide(vectors, lengths, out=np.zeros_like(vectors), where=lengths > 0)


def read_whole(path: Path, options: StorageOptions) -> bytes:
    """Decompressed, if its name says that it is compressed."""
    filesystem, inside = resolve(path, options)
    try:
        with filesystem.open_input_stream(inside) as stream:
            return stream.read()
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else error
        raise OSError(f"Cannot read {os.fspath(path)}: {reason}") from None
