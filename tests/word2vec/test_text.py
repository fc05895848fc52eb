import collections
import copy
import gzip
import sys

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from tf_ps.data import SkipGrams, Vocabulary, error_message
from tf_ps.data.io import byte_stream
from tf_ps.word2vec import corpus

SPACES = [chr(code) for code in range(sys.maxunicode) if chr(code).isspace()]


@pytest.fixture
def write(tmp_path):
    def write(text, name="corpus.txt"):
        data = text.encode() if isinstance(text, str) else text
        (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
        return tmp_path / name

    return write


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(byte_stream, "CHUNK_BYTES", 37)


def numbered(count):
    return Vocabulary([f"é{i}" for i in range(count)], np.ones(count))


def numbered_lines(lengths, end="\n"):
    lines = np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
    return end.join(" ".join(f"é{i}" for i in line) for line in lines), lines


def examples(text, epoch=0):
    return [
        (int(word), context[context >= 0].tolist())
        for batch in text._batches(epoch, text.batch_size)
        for word, context in zip(batch.words, batch.contexts, strict=True)
    ]


@settings(max_examples=40)
@given(
    st.lists(
        st.sampled_from(
            [*SPACES, "a", "abcdefgh", "é", "e\u0301", "猫", "🐈", "\u200b", "à", "\1"]
        ),
        max_size=200,
    )
)
def test_words_are_counted_as_python_splits_them(tmp_path, small_chunks, pieces):
    text = "".join(pieces) + " x y"
    (tmp_path / "text").write_bytes(text.encode())
    vocabulary = Vocabulary.count(tmp_path / "text", 1)
    counted = list(zip(vocabulary.words, vocabulary.counts, strict=True))
    assert counted == collections.Counter(text.split()).most_common()


def test_the_minimum_count_is_over_all_files_and_no_word_spans_two(write):
    many = " ".join(f"word-number-{i}" for i in range(5000))
    files = [write(f"\ufeff{many} b a", "1.txt"), write(f"a c a {many}\r\nb\x1a", "2.gz")]
    vocabulary = Vocabulary.count(files, 2)
    assert vocabulary.words == ("a", *many.split(), "b")
    assert vocabulary.counts.tolist() == [3] + [2] * 5001
    assert copy.deepcopy(vocabulary).encode("b c\na").tolist() == [5001, -1, 0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "The corpus is empty"),
        ("\ufeff \n\n", "The corpus is empty"),
        ("a a a a a b c", "too small to train: of the 3 different words in .* 1 reach the minimum"),
        (b"one two\n" * 20 + b"caf\xe9 au lait", r"line 21 \(byte 164\): 0xe9 is not UTF-8"),
        ("one 猫".encode()[:-1], r"line 1 \(byte 5\): 0xe7 is not UTF-8"),
        (b"PK\x03\x04\x14\0 text8", "is a zip or xz archive"),
        ("one two".encode("utf-16"), "iconv -f utf-16"),
        ("one two".encode("utf-16-le"), "a NUL byte"),
        (gzip.compress(b"one two " * 99, mtime=0)[:-9], "Cannot read .*corpus.txt"),
    ],
)
def test_a_bad_corpus_gets_a_clear_message(write, small_chunks, text, message):
    with pytest.raises((ValueError, OSError), match=message):
        Vocabulary.count(write(text))


def test_text_without_spaces_is_refused_before_it_fills_memory(write, small_chunks, monkeypatch):
    monkeypatch.setattr(corpus, "MAX_WORD_BYTES", 100)
    with pytest.raises(ValueError, match="without a space"):
        Vocabulary.count(write("猫" * 100))


def test_paddles_dictionary_keeps_its_order_both_ways(write, tmp_path):
    vocabulary = Vocabulary.load(write("\ufeffrare 6\r\ncafé\t90 \r\n\r\n<UNK> 0"))
    assert (vocabulary.words, vocabulary.counts.tolist()) == (("rare", "café", "<UNK>"), [6, 90, 0])
    vocabulary.save(tmp_path / "new" / "dict")
    assert (tmp_path / "new" / "dict").read_bytes() == "rare 6\ncafé 90\n<UNK> 0\n".encode()


def test_a_word_that_word2vec_cut_does_not_refuse_its_dictionary(write, caplog):
    vocabulary = Vocabulary.load(write(b"</s> 9\n%s 5\nb 2\n" % ("猫" * 33).encode()[:98]))
    assert vocabulary.words == ("</s>", "猫" * 32 + r"\xe7\x8c", "b")
    assert vocabulary.counts.tolist() == [9, 5, 2] and "1 of its words" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("é 1\nà 2\n".encode("cp1252"), "is not UTF-8"),
        ("a 1\nb\n", "line 2: expected a word and its count, but found 'b'"),
        ("a 1\nb -2\n", "line 2: expected"),
        ("a 1\nnew york 2\n", "line 2: expected"),
        ("a 1\nb 2\na 3\n", "'a' is repeated"),
        ("", "needs at least 2 words"),
    ],
)
def test_a_bad_dictionary_is_refused(write, text, message):
    with pytest.raises(ValueError, match=message):
        Vocabulary.load(write(text))


@pytest.mark.parametrize("buffer", [0, 1, 50, 10**6])
@pytest.mark.parametrize(
    ("lengths", "name", "end"),
    [([3000], "text8.gz", ""), ([1, 2, 0, 30, 1, 7] * 73, "lines.txt", "\r\n")],
    ids=["one line", "lines"],
)
def test_each_word_comes_once_with_a_window_of_its_line(
    write, small_chunks, buffer, lengths, name, end
):
    text, lines = numbered_lines(lengths, end)
    path = write(text.replace(" ", " unknown ", 99), name)
    found = examples(SkipGrams(path, numbered(3000), window=3, subsample=0, shuffle_buffer=buffer))
    line_of = {word: line.tolist() for line in lines if len(line) > 1 for word in line}
    order = [word for word, _ in found]
    assert sorted(order) == list(line_of) and (order == sorted(order)) == (buffer == 0)
    radii = collections.Counter()
    for word, context in found:
        radius = max(abs(other - word) for other in context)
        near = range(
            max(word - radius, line_of[word][0]), min(word + radius, line_of[word][-1]) + 1
        )
        assert context == [other for other in near if other != word]
        radii[radius] += len(line_of[word]) > 6
    assert set(radii) == {1, 2, 3} and min(radii.values()) > 0.29 * radii.total()


def test_subsampling_follows_word2vecs_formula_and_widens_the_window(write):
    path = write(" ".join(["rare", *["the"] * 90, *["mid"] * 9] * 1000))
    found = examples(SkipGrams(path, Vocabulary.count(path), subsample=0.01, window=1))
    kept = collections.Counter(word for word, _ in found)
    for word, share in enumerate([0.9, 0.09]):
        expected = 100_000 * share * ((0.01 / share) ** 0.5 + 0.01 / share)
        assert abs(kept[word] - expected) < 4 * expected**0.5
    assert kept[2] == 1000
    assert sum(len(context) for _, context in found) == 2 * len(found) - 2


def test_a_pass_follows_from_its_seed_and_number_and_reports_its_progress(write, small_chunks):
    path = write(numbered_lines([10] * 50)[0])
    first, twin, other = (
        SkipGrams(path, numbered(500), seed=seed, shuffle_buffer=120) for seed in (1, 1, 2)
    )
    assert examples(first, 3) == examples(twin, 3) != examples(other, 3)
    assert examples(first, 3) != examples(first, 4)
    read, done = np.array([batch[2:] for batch in first._batches(0, 16)]).T
    assert (read[-1], done[-1]) == (500, 1) and (np.diff(done) > 0).all()
    np.testing.assert_allclose(done, read / 500, atol=0.07)


@pytest.mark.parametrize("lengths", [[3000], [10] * 300], ids=["one line", "lines"])
@pytest.mark.parametrize("files", [1, 4])
def test_workers_share_the_words_out(write, lengths, files):
    words = numbered_lines(lengths)[0].split(" ")
    parts = [" ".join(part) for part in np.array_split(words, files)]
    paths = [write(part, f"{i}.gz") for i, part in enumerate(parts)]

    def read(**share):
        return [w for w, _ in examples(SkipGrams(paths, numbered(3000), subsample=0, **share))]

    shares = [read(worker=i, workers=3) for i in range(3)]
    assert sorted(word for share in shares for word in share) == sorted(read())
    assert min(map(len, shares)) > 900


def test_the_dataset_has_even_batches_and_draws_anew_for_each_pass(write):
    text = SkipGrams(write(numbered_lines([10] * 25)[0]), numbered(250), batch_size=100, window=2)
    dataset = text.dataset()
    first, second = (list(dataset.as_numpy_iterator()) for _ in range(2))
    assert [contexts.shape for _, contexts in first] == [(100, 4), (100, 4), (50, 4)]
    assert np.concatenate([words for words, _ in first]).tolist() == [w for w, _ in examples(text)]
    assert (first[0][0] != second[0][0]).any()
    with pytest.raises(tf.errors.InvalidArgumentError) as raised:
        list(SkipGrams(write(b"\xff"), numbered(2)).dataset())
    assert "0xff is not UTF-8" in error_message(raised.value)


def test_defaults_suit_the_size_of_the_corpus(write):
    def defaults(words, count, **options):
        vocabulary = Vocabulary(map(str, range(words)), np.full(words, count))
        text = SkipGrams(write(""), vocabulary, **options)
        return text.subsample, text.batch_size

    assert defaults(10, 5) == (0.1, 16)
    assert defaults(100, 600) == (0.01, 512)
    assert defaults(100, 600, workers=2) == (0.01, 256)
    assert defaults(20_000, 10**6) == (1e-4, 16384)
