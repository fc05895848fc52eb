"""Scores word vectors on the usual test sets. Case is ignored, as those sets expect."""

import csv
import math
import os
import unicodedata
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tf_ps.storage.files import StorageOptions
from tf_ps.word2vec.word_vectors import Path, WordVectors, read_whole

_COSINES_AT_ONCE = 1 << 24


class Score(NamedTuple):
    """`value` is over the `used` items, whose words are all known, out of `total`."""

    value: float
    used: int
    total: int


def score_pairs(vectors: WordVectors, path: Path, options: StorageOptions = None) -> Score:
    """Spearman's correlation of the cosines with the scores in lines of `word word score`."""
    lines, pairs = list(_lines(path, options, comment="#")), []
    for number, line in lines:
        separator = next((each for each in "\t;," if line.count(each) >= 2), None)
        fields = next(csv.reader([line], delimiter=separator)) if separator else line.split()
        fields = [field.strip() for field in fields if field.strip()]
        score = _number(fields[2]) if len(fields) == 3 else None
        if score is not None:
            pairs.append((fields[0], fields[1], score))
        elif fields and (number != lines[0][0] or len(fields) != 3):  # a first line may be a header
            raise _bad_line(path, number, line, "two words and a score")
    numbers = _by_folded_word(vectors, len(vectors))
    known = [(numbers[a], numbers[b], s) for a, b, s in pairs if a in numbers and b in numbers]
    cosines = [vectors._units[a] @ vectors._units[b] for a, b, _ in known]
    ranks = [_ranks(cosines), _ranks([score for _, _, score in known])]
    if len(known) < 2 or not np.std(ranks, axis=1).all():
        raise ValueError(
            f"{len(known)} of the {len(pairs)} pairs in {os.fspath(path)} have known words. A "
            "correlation needs two or more, whose scores differ."
        )
    return Score(float(np.corrcoef(ranks)[0, 1]), len(known), len(pairs))


def score_analogies(
    vectors: WordVectors, path: Path, words: int, options: StorageOptions = None
) -> Score:
    """The share of lines `a b c d` where d is nearest to b - a + c, among the first `words`."""
    numbers, known, total = _by_folded_word(vectors, words), [], 0
    for number, line in _lines(path, options, comment=(":", "#")):
        if len(question := line.split()) != 4:
            raise _bad_line(path, number, line, "four words")
        total += 1
        if all(word in numbers for word in question):
            known.append([numbers[word] for word in question])
    if not known:
        raise ValueError(f"None of the {total} questions in {os.fspath(path)} has known words.")
    # A word in another case is neither a candidate nor a wrong answer of its own.
    candidates = np.array(sorted(numbers.values()))
    units, questions = vectors._units[candidates], np.searchsorted(candidates, known)
    right, step = 0, max(1, _COSINES_AT_ONCE // len(units))
    for begin in range(0, len(questions), step):
        a, b, c, d = (block := questions[begin : begin + step]).T
        cosines = (units[b] - units[a] + units[c]) @ units.T
        np.put_along_axis(cosines, block[:, :3], -np.inf, axis=1)
        right += int(np.count_nonzero(cosines.argmax(1) == d))
    return Score(right / len(known), len(known), total)


def _lines(
    path: Path, options: StorageOptions, comment: str | tuple[str, ...]
) -> Iterator[tuple[int, str]]:
    try:
        text = read_whole(path, options).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{os.fspath(path)} is not UTF-8, at byte {error.start + 1:,}.") from None
    for number, line in enumerate(_folded(text).splitlines(), 1):
        if line.strip() and not line.startswith(comment):
            yield number, line.strip()


def _bad_line(path: Path, number: int, line: str, expected: str) -> ValueError:
    return ValueError(
        f"{os.fspath(path)}, line {number:,}: expected {expected}, but found {line[:60]!r}."
    )


def _number(text: str) -> float | None:
    try:
        return value if math.isfinite(value := float(text)) else None
    except ValueError:
        return None


def _folded(text: str) -> str:
    return unicodedata.normalize("NFC", text.casefold())


def _by_folded_word(vectors: WordVectors, limit: int) -> dict[str, int]:
    """The first spelling wins, which is the most frequent."""
    return {_folded(word): i for i, word in reversed(list(enumerate(vectors.words[:limit])))}


def _ranks(values: Any) -> Any:
    """Equal values share the mean of their ranks."""
    ordered = np.sort(values)
    return (np.searchsorted(ordered, values) + np.searchsorted(ordered, values, "right")) / 2
